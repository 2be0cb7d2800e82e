// The geometry of the topology picture. Nothing here touches the page.

const SAMPLES = 120;
const LANE_WIDTH = 11;
const LABEL_SPOTS = [0.45, 0.4, 0.5, 0.35, 0.6, 0.25, 0.7, 0.15, 0.8]; // Along a line, best first.

function touches(box, { x, y, width = 0, height = 0 }) {
  return 2 * Math.abs(x - box.x) < box.width + width + 2 && 2 * Math.abs(y - box.y) < box.height + height + 2;
}

/** Nodes in the order of the longest ring, so that its hops join neighbours. */
export function ringOrder({ nodes, placements }) {
  const rings = placements.map(({ stages }) => stages.map((stage) => stage.node));
  const staged = rings.sort((a, b) => b.length - a.length).flat();
  const rank = (node) => (staged.includes(node.id) ? staged.indexOf(node.id) : staged.length);
  const byName = (a, b) => a.name.localeCompare(b.name, undefined, { numeric: true });
  return nodes.toSorted((a, b) => rank(a) - rank(b) || byName(a, b));
}

/** Cells clockwise round the edge of a grid. Columns count in half cards, to centre a short row. */
export function gridCells(count, maxAcross) {
  const sides = Math.max(0, Math.ceil(count / 2 - maxAcross));
  const top = count <= 2 ? count : Math.floor(count / 2) - sides;
  const bottom = count - top - 2 * sides;
  const across = Math.max(top, bottom);
  const times = (length, cell) => Array.from({ length }, (_, index) => cell(index));
  const inRow = (row, length) => times(length, (i) => ({ row, column: across - length + 2 * i }));
  const cells = [
    ...inRow(0, top),
    ...times(sides, (i) => ({ row: 1 + i, column: 2 * across - 2 })),
    ...inRow(sides + 1, bottom).reverse(),
    ...times(sides, (i) => ({ row: sides - i, column: 0 })),
  ];
  return { across, cells };
}

/** `point`, moved `distance` to the left of the way from `a` to `b`. */
function leftward(point, a, b, distance) {
  const scale = distance / (Math.hypot(b.x - a.x, b.y - a.y) || 1);
  return { x: point.x + (b.y - a.y) * scale, y: point.y - (b.x - a.x) * scale };
}

const mix = (a, b, t) => ({ x: a.x + (b.x - a.x) * t, y: a.y + (b.y - a.y) * t });

/** A Bézier curve: its SVG path, and `mark(fraction)`, a point on the part that no box hides. */
function curve(controls, boxes) {
  const at = (points, t) => {
    if (points.length > 2) return at(points.slice(1).map((next, i) => mix(points[i], next, t)), t);
    const [a, b] = points;
    return { ...mix(a, b, t), degrees: (Math.atan2(b.y - a.y, b.x - a.x) * 180) / Math.PI };
  };
  const points = Array.from({ length: SAMPLES + 1 }, (_, i) => at(controls, i / SAMPLES));
  const visible = points.filter((point) => !boxes.some((box) => touches(box, point)));
  return {
    path: `M${points.map(({ x, y }) => `${x.toFixed(1)},${y.toFixed(1)}`).join(" ")}`,
    mark: (fraction) => visible[Math.round(fraction * (visible.length - 1))] ?? at(controls, 0.5),
  };
}

/** The line between two neighbouring cards. It bows to its left, so that the way back is another line. */
export function arc(a, b, lane, boxes) {
  const byLength = Math.hypot(b.x - a.x, b.y - a.y) * (boxes.length <= 4 ? 0.17 : 0.06);
  const bow = Math.min(byLength, 0.4 * a.width) + lane * LANE_WIDTH; // Between tall cards, it must stay on the page.
  return curve([a, leftward(mix(a, b, 0.5), a, b, 2 * bow), b], boxes);
}

/** The line between two cards that are not neighbours, through the middle of the picture, where no card is. */
export function chord(a, b, lane, boxes) {
  const inward = (value, axis, margin) => {
    const all = boxes.map((box) => box[axis]);
    const [low, high] = [Math.min(...all) + margin, Math.max(...all) - margin];
    return low < high ? Math.min(Math.max(value, low), high) : (low + high) / 2;
  };
  const [p, q] = [a, b].map(({ x, y, width, height }) => {
    const inside = { x: inward(x, "x", width), y: inward(y, "y", height) };
    return leftward(inside, a, b, ((1 + lane) * LANE_WIDTH) / 2);
  });
  return curve([a, p, p, p, q, q, q, b], boxes);
}

/** A ring of one stage: a loop that leaves the top of its box and comes back. */
export function loop(box, lane) {
  const [across, up, top] = [26 + lane * 8, 22 + lane * 3, box.y - box.height / 2];
  return {
    path: `M${box.x - across} ${top}a${across} ${up} 0 0 1 ${2 * across} 0`,
    mark: () => ({ x: box.x + across, y: top, degrees: 72 }),
  };
}

/** A place on `line` where something of that size hides nothing, if there is one. */
export function freeSpotOn(line, size, obstacles) {
  const places = LABEL_SPOTS.map((spot) => ({ ...line.mark(spot), ...size }));
  return places.find((place) => !obstacles.some((box) => touches(box, place)));
}
