// Formatting of numbers, names and styles.

const UNITS = ["B", "kB", "MB", "GB", "TB"];
const COLOURS = 6;

export const rounded = (value) => String(value >= 100 ? Math.round(value) : Number(value.toPrecision(3)));

export function bytes(count) {
  const power = Math.min(Math.floor(Math.log10(Math.max(count / 0.9995, 1)) / 3), UNITS.length - 1);
  return `${rounded(count / 1000 ** power)} ${UNITS[power]}`;
}

export function milliseconds(ms) {
  if (ms >= 1000) return `${rounded(ms / 1000)} s`;
  return `${ms.toFixed(ms < 1 ? 2 : ms < 10 ? 1 : 0)} ms`;
}

export function timeLeft(seconds) {
  if (seconds == null) return null;
  if (seconds < 90) return `${Math.ceil(seconds)} s left`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min left` : `${(seconds / 3600).toFixed(1)} h left`;
}

/** A Unix time as the time of day, with the date unless that is today's. */
export function clockTime(seconds) {
  const then = new Date(1000 * seconds);
  const today = then.toDateString() === new Date().toDateString();
  return today ? then.toLocaleTimeString() : then.toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
}

/** How much of a request's prompt has been read, or else what it waits for, if anything. */
export function requestActivity({ detail, prompt_progress: progress }) {
  if (!progress) return detail;
  const { processed, total, cache, seconds_left } = progress;
  return dotted(
    `read ${processed.toLocaleString("en")} of ${total.toLocaleString("en")} tokens`,
    cache && `${cache.toLocaleString("en")} cached`,
    timeLeft(seconds_left),
  );
}

export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const dotted = (...parts) => parts.flat().filter(Boolean).join(" · ");
export const sum = (values) => values.reduce((a, b) => a + b, 0);
export const width = (part, whole) => `width: ${whole ? Math.max(0, (100 * part) / whole) : 0}%`;
export const nameOf = (cluster, id) => cluster.nodes.find((node) => node.id === id)?.name ?? "a lost node";

/** A model's id without its owner, unless one of the ids in `among` would then read the same. */
export function shortName(model, among = []) {
  const short = (id) => id.replace(/^[\w.-]+\//, "");
  return among.some((other) => other !== model && short(other) === short(model)) ? model : short(model);
}

export const loadedModels = (cluster) => [...new Set(cluster.placements.map(({ model }) => model))].sort();

/** A range of layers, which the API gives half open, with its last layer included. */
export const layers = ([start, stop]) => (stop - start === 1 ? `layer ${start}` : `layers ${start}–${stop - 1}`);

/** The placements of a model that are not draining, with its first replica first. */
export const replicasOf = (cluster, model) =>
  cluster.placements
    .filter((placement) => placement.model === model && placement.state !== "draining")
    .toSorted((a, b) => (a.state !== "ready") - (b.state !== "ready") || a.replica - b.replica);

/** Such as "replica 2 of 3", or null for a model's only one. */
export function replicaLabel(cluster, placement) {
  const replicas = replicasOf(cluster, placement.model);
  const position = replicas.indexOf(placement) + 1;
  return position && replicas.length > 1 ? `replica ${position} of ${replicas.length}` : null;
}

/** A model's colour follows from its id. If another loaded model has that one, it takes the next. */
export function colour(cluster, { model }) {
  const taken = new Map();
  for (const id of loadedModels(cluster)) {
    let index = [...id].reduce((hash, letter) => (31 * hash + letter.codePointAt(0)) % 65521, 0) % COLOURS;
    while (taken.size < COLOURS && [...taken.values()].includes(index)) index = (index + 1) % COLOURS;
    taken.set(id, index);
  }
  return `--model: var(--model-${taken.get(model)})`;
}
