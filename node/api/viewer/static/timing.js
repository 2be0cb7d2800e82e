// Each stage's share of a decode step, with the largest cost named.

import { $, h, render } from "./dom.js";
import { colour, loadedModels, milliseconds, nameOf, replicaLabel, shortName, sum, width } from "./format.js";

const PARTS = { compute: "compute_ms", network: "network_ms", waiting: "wait_ms" };

const total = (times) => sum(Object.values(PARTS).map((field) => times[field]));

export function showTiming(cluster) {
  const measured = cluster.placements.filter(({ activity }) => activity?.stages.some(total));
  const empty = h("p.muted", {}, "Send a message, and this shows which machine or link holds each token up.");
  render($("steps"), measured.length ? measured.map((placement) => chart(cluster, placement)) : empty);
}

function largestCost(stages, names) {
  const costs = stages.flatMap((times, stage) => [
    { stage, part: "compute", ms: times.compute_ms, what: `compute on ${names[stage]}` },
    { stage, part: "waiting", ms: times.wait_ms, what: `waiting for other work on ${names[stage]}` },
    { stage, part: "network", ms: times.network_ms, what: `the link from ${names[stage]} to ${names[(stage + 1) % names.length]}` },
  ]);
  const largest = costs.reduce((a, b) => (b.ms > a.ms ? b : a));
  return { ...largest, percent: Math.round((100 * largest.ms) / (sum(costs.map((cost) => cost.ms)) || 1)) };
}

function chart(cluster, placement) {
  const { stages } = placement.activity;
  const names = placement.stages.map((stage) => nameOf(cluster, stage.node));
  const largest = largestCost(stages, names);
  const scale = Math.max(...stages.map(total));
  const replica = replicaLabel(cluster, placement);
  const parts = Object.entries(PARTS);
  const rows = stages.map((times, stage) =>
    h("tr", {},
      h("th", { scope: "row" }, names[stage]),
      h("td.plot", {}, h("span.bar", {}, parts.map(([part, field]) => h(`i.${part}`, { style: width(times[field], scale) })))),
      parts.map(([part, field]) =>
        h("td", { class: stage === largest.stage && part === largest.part && "largest" }, milliseconds(times[field]))),
    ));
  return h("div.step", { key: placement.id },
    h("p.dot", { style: colour(cluster, placement) }, h("strong", {}, shortName(placement.model, loadedModels(cluster))), " ",
      replica && h("span.muted", { key: "replica" }, `${replica} `),
      h("span.muted.verdict", {}, `· The largest cost is ${largest.what}: ${largest.percent}% of a step.`)),
    h("table", {},
      h("thead", {}, h("tr", {}, h("th", {}, "stage"), h("td.plot"), parts.map(([part]) => h("th", {}, part)))),
      h("tbody", {}, rows)),
  );
}
