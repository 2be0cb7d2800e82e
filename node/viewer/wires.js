// What joins the cards: each model's ring, and the links with their round trips.

import { h } from "./dom.js";
import { colour, milliseconds, sum } from "./format.js";
import { beside, curve, loop } from "./layout.js";

const MOST_MESHED = 4; // With more nodes, only neighbours' links are drawn.
const LANE_WIDTH = 11;

/** The mean of what the two ends measured, or null until one has. */
export function roundTrip({ links }, a, b) {
  const measured = links.filter(({ from, to }) => (from === a && to === b) || (from === b && to === a));
  return measured.length ? sum(measured.map((link) => link.rtt_ms)) / measured.length : null;
}

/** `boxes` are the cards, clockwise, each with its node's id, its centre and its size. */
export function wires(cluster, boxes) {
  const count = boxes.length;
  const follows = (a, b) => boxes[(boxes.indexOf(a) + 1) % count] === b;
  const centre = { x: sum(boxes.map((box) => box.x)) / count, y: sum(boxes.map((box) => box.y)) / count };
  const labels = new Map(); // One for each pair of nodes, on the first line between them.
  const pair = (a, b) => [a.id, b.id].sort().join();

  function between(a, b, lane) {
    const length = Math.hypot(b.x - a.x, b.y - a.y);
    let line;
    if (follows(a, b) || follows(b, a)) {
      line = curve(a, b, beside(a, b, length * (count <= 4 ? 0.17 : 0.06) + lane * LANE_WIDTH), boxes);
    } else {
      // Through the middle of the picture, where no card is.
      const middle = beside(a, b, 6 + lane * LANE_WIDTH);
      const inward = (axis) => middle[axis] + (centre[axis] - (a[axis] + b[axis]) / 2) * 0.7;
      line = curve(a, b, { x: inward("x"), y: inward("y") }, boxes);
    }
    const rtt = roundTrip(cluster, a.id, b.id);
    const place = line.mark(follows(a, b) || follows(b, a) ? 0.45 : 0.25);
    if (rtt != null && !labels.has(pair(a, b))) labels.set(pair(a, b), label(pair(a, b), place, rtt));
    return line;
  }

  const rings = cluster.placements.map((placement, lane) => {
    const stops = placement.stages.map((stage) => boxes.find((box) => box.id === stage.node));
    const hops = stops.map((a, index) => {
      const b = stops[(index + 1) % stops.length];
      return a && b && hop(a === b ? loop(a, lane) : between(a, b, lane));
    });
    const state = `${placement.state} ${placement.activity?.running ? "flowing" : ""}`;
    return h("g.ring", { key: placement.id, class: state, style: colour(cluster, placement) }, hops);
  });

  const links = boxes.flatMap((a, i) =>
    boxes.map((b, j) => {
      const wanted = follows(a, b) || (count <= MOST_MESHED && i < j && !follows(b, a));
      if (!wanted || labels.has(pair(a, b)) || roundTrip(cluster, a.id, b.id) == null) return null;
      return h("path.link", { d: between(a, b, 0).path });
    }),
  );
  return [h("g", {}, links), h("g", {}, rings), h("g", {}, [...labels.values()])];
}

function hop({ path, mark }) {
  const { x, y, degrees } = mark(1);
  return h("g.hop", {},
    h("path.track", { d: path }),
    h("path.tokens", { d: path }),
    h("path.arrow", { d: "M0 0L-11 -5.5V5.5Z", transform: `translate(${x} ${y}) rotate(${degrees})` }),
  );
}

function label(key, { x, y }, rtt) {
  return h("g.rtt", { key, transform: `translate(${x} ${y})` },
    h("rect", { x: -26, y: -9, width: 52, height: 18, rx: 9 }),
    h("text", {}, milliseconds(rtt)),
  );
}
