// The picture of the cluster. The browser lays out the cards, and wires are drawn between them.

import { $, h, render } from "./dom.js";
import { bytes, clockTime, colour, dotted, layers, loadedModels, milliseconds, replicaLabel, rounded, shortName, width } from "./format.js";
import { ringOrder, gridCells } from "./layout.js";
import { roundTrip, wires } from "./wires.js";

const CELL_WIDTH = 200;
const MAX_FULL_SIZE_CARDS = 4; // With more nodes, cards are smaller.
const TROUBLES = { short_of_memory: "short of memory", stuck: "stuck", leaving: "leaving" };
const ARROWS = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 };

let cluster, chosenId;

export function showTopology(state) {
  cluster = state;
  draw();
}

function draw() {
  if (!cluster) return;
  const nodes = ringOrder(cluster);
  const chosen = nodes.find((node) => node.id === chosenId);
  const departed = cluster.departed ?? [];
  const count = nodes.length + departed.length;
  const { across, cells } = gridCells(count, Math.max(2, Math.floor($("topology").clientWidth / CELL_WIDTH)));
  $("nodes").style.setProperty("--across", across);
  $("nodes").classList.toggle("crowded", count > MAX_FULL_SIZE_CARDS);
  render($("nodes"),
    nodes.map((node, index) => card(node, cells[index], chosen)),
    departed.map((node, index) => departedCard(node, cells[nodes.length + index])),
  );

  const boxes = [...$("nodes").children].map((card, index) => ({
    id: [...nodes, ...departed][index].id,
    x: card.offsetLeft + card.offsetWidth / 2,
    y: card.offsetTop + card.offsetHeight / 2,
    width: card.offsetWidth,
    height: card.offsetHeight,
  }));
  render($("wires"), wires(cluster, boxes));
  render($("caption"), h("ul.rings", {}, cluster.placements.map(legendEntry)), chosen ? details(chosen) : hint());
}

function memoryOf({ memory }) {
  const { budget, used, weights = used, caches = 0 } = memory;
  return { budget, weights, caches, free: Math.max(0, budget - used) };
}

const gridArea = ({ row, column }) => `grid-area: ${row + 1} / ${column + 1} / auto / span 2`;

function card(node, cell, chosen) {
  const { budget, weights, caches, free } = memoryOf(node);
  const rtt = chosen && roundTrip(cluster, chosen.id, node.id);
  const attributes = {
    key: node.id,
    style: gridArea(cell),
    title: node.name,
    "aria-pressed": node === chosen,
    onclick() {
      chosenId = node === chosen ? null : node.id;
      draw();
    },
  };
  return h("button.node", attributes,
    h("span.heading", {}, h("strong.name", {}, node.name), node.id === cluster.self && h("span.tag", {}, "this")),
    node.condition in TROUBLES && h("span.tag.trouble", { key: "trouble" }, TROUBLES[node.condition]),
    rtt == null ? h("span.muted", {}, node.device.name) : h("span.distance", {}, `${milliseconds(rtt)} away`),
    h("span.bar", {}, h("i.weights", { style: width(weights, budget) }), h("i.caches", { style: width(caches, budget) })),
    h("span.muted", {}, `${bytes(free)} free`, h("span.budget", {}, ` of ${bytes(budget)}`)),
    cluster.placements.map((placement) => {
      const stage = placement.stages.find((stage) => stage.node === node.id);
      if (!stage) return null;
      const head = stage === placement.stages[0] && placement.stages.length > 1;
      const slice = placement.mode === "tensor" ? `1/${placement.stages.length} of ` : "";
      return h("span.stage", { style: colour(cluster, placement), title: placement.model },
        h("span.of", {}, shortName(placement.model, loadedModels(cluster))), " ",
        h("span.layers", {}, slice + layers(stage.layers)), head && h("span.head", {}, " head"));
    }),
  );
}

function departedCard({ id, name, time, message }, cell) {
  return h("div.departed", { key: id, style: gridArea(cell), title: message },
    h("strong", {}, name), h("span", {}, `left at ${clockTime(time)}`));
}

function legendEntry(placement) {
  const { model, state, activity } = placement;
  const doing = activity?.running && activity.tokens_per_second ? `${rounded(activity.tokens_per_second)} tokens/s` : state;
  const reused = activity?.prompt_tokens && `${Math.round(100 * activity.cached_tokens / activity.prompt_tokens)}% of prompt tokens cached`;
  const accepted = activity?.drafted_tokens && `${Math.round(100 * activity.accepted_tokens / activity.drafted_tokens)}% of draft tokens accepted`;
  return h("li.dot", { key: placement.id, style: colour(cluster, placement) },
    h("strong", {}, shortName(model, loadedModels(cluster))), " ", h("span.muted", {}, dotted(replicaLabel(cluster, placement), doing, activity?.waiting && `${activity.waiting} queued`, reused, accepted)));
}

function details(node) {
  const { budget, weights, caches, free } = memoryOf(node);
  return h("p", {}, h("strong", {}, node.name), " · ", dotted(
    `${node.device.name} (${node.device.kind})`,
    `${bytes(weights)} weights, ${bytes(caches)} caches and ${bytes(free)} free of ${bytes(budget)}`,
  ));
}

function hint() {
  if (cluster.nodes.length > 1) return h("p.muted", {}, "Choose a node for its memory and round trips.");
  if (cluster.departed?.length) return h("p.muted", {}, "A node that left joins again once it is running and reachable.");
  const code = (text) => h("code", {}, text);
  return h("p.muted", {}, "To add a machine, run ", code("node invite"), " here and ", code("node join CODE"),
    " there. If it does not appear, ", code("node doctor"), " says why.");
}

$("nodes").onkeydown = (event) => {
  if (!(event.key in ARROWS)) return;
  event.preventDefault();
  const cards = [...$("nodes").querySelectorAll("button")];
  cards.at((cards.indexOf(event.target) + ARROWS[event.key]) % cards.length).focus();
};

new ResizeObserver(() => requestAnimationFrame(draw)).observe($("topology"));
