// The geometry of the topology picture. Nothing here touches the page.

const SAMPLES = 60;

/** Nodes in the order of the longest ring, so that its hops join neighbours. */
export function ringOrder({ nodes, placements }) {
  const rings = placements.map(({ stages }) => stages.map((stage) => stage.node));
  const staged = rings.sort((a, b) => b.length - a.length).flat();
  const rank = (node) => (staged.includes(node.id) ? staged.indexOf(node.id) : staged.length);
  const byName = (a, b) => a.name.localeCompare(b.name, undefined, { numeric: true });
  return nodes.toSorted((a, b) => rank(a) - rank(b) || byName(a, b));
}

/** Seats clockwise round the edge of a grid. Columns count in half cards, to centre a short row. */
export function seating(count, mostAcross) {
  const sides = Math.max(0, Math.ceil(count / 2 - mostAcross));
  const top = count <= 2 ? count : Math.floor(count / 2) - sides;
  const bottom = count - top - 2 * sides;
  const across = Math.max(top, bottom);
  const times = (length, seat) => Array.from({ length }, (_, index) => seat(index));
  const inRow = (row, length) => times(length, (i) => ({ row, column: across - length + 2 * i }));
  const seats = [
    ...inRow(0, top),
    ...times(sides, (i) => ({ row: 1 + i, column: 2 * across - 2 })),
    ...inRow(sides + 1, bottom).reverse(),
    ...times(sides, (i) => ({ row: sides - i, column: 0 })),
  ];
  return { across, seats };
}

/** A point `distance` to the left of the way from box `a` to box `b`, halfway along it. */
export function beside(a, b, distance) {
  const length = Math.hypot(b.x - a.x, b.y - a.y) || 1;
  return {
    x: (a.x + b.x) / 2 + ((b.y - a.y) / length) * distance,
    y: (a.y + b.y) / 2 - ((b.x - a.x) / length) * distance,
  };
}

/** The curve from box `a` to box `b` by way of `via`: its path, and marks on the part that shows. */
export function curve(a, b, via, boxes) {
  const pull = { x: 2 * via.x - (a.x + b.x) / 2, y: 2 * via.y - (a.y + b.y) / 2 };
  const at = (t) => {
    const along = (axis) => (1 - t) ** 2 * a[axis] + 2 * t * (1 - t) * pull[axis] + t ** 2 * b[axis];
    const slope = (axis) => (1 - t) * (pull[axis] - a[axis]) + t * (b[axis] - pull[axis]);
    return { x: along("x"), y: along("y"), degrees: (Math.atan2(slope("y"), slope("x")) * 180) / Math.PI };
  };
  const covers = (box, { x, y }) => Math.abs(x - box.x) < box.width / 2 && Math.abs(y - box.y) < box.height / 2;
  const points = Array.from({ length: SAMPLES }, (_, i) => at(i / SAMPLES));
  const visible = points.filter((point) => !boxes.some((box) => covers(box, point)));
  return {
    path: `M${a.x} ${a.y}Q${pull.x} ${pull.y} ${b.x} ${b.y}`,
    mark: (fraction) => visible[Math.round(fraction * (visible.length - 1))] ?? at(0.5),
  };
}

/** A ring of one stage: a loop that leaves the top of its box and comes back. */
export function loop(box, lane) {
  const [radius, top] = [30 + 9 * lane, box.y - box.height / 2];
  return {
    path: `M${box.x - radius} ${top}a${radius} ${radius} 0 0 1 ${2 * radius} 0`,
    mark: () => ({ x: box.x + radius, y: top, degrees: 84 }),
  };
}
