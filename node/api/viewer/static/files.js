// What is on the nodes' disks: each node's share of a model, and the folders that were passed over.

import { h } from "./dom.js";
import { bytes, dotted, sum } from "./format.js";

const PLACES = { "model-dir": "in a --model-dir", cache: "in the Hugging Face cache" };

/** The bytes that Remove would free. */
export const removable = (copies) => sum(copies.map((copy) => copy.removable));

function amount({ state, place, size, disk, removable }) {
  if (!disk) return null;
  const share = state !== "whole" && disk < size ? `${bytes(disk)} of ${bytes(size)}` : bytes(disk);
  if (removable === disk) return `${share}, removable`;
  return `${share} ${PLACES[place] ?? "in all"}${removable ? `, ${bytes(removable)} removable` : ""}`;
}

export function copiesView(copies) {
  return h("ul.copies.muted", { key: "copies", "aria-label": "Files" }, copies.map((copy) =>
    h("li", { key: copy.node, class: copy.error && "explained" },
      copy.name, " ", h("span.tag", { class: copy.state }, copy.state), " ", dotted(amount(copy), copy.error))));
}

export function disksView({ stores = [], skipped = [] }) {
  const used = stores.filter(({ disk }) => disk).map(({ name, disk }) => `${bytes(disk)} on ${name}`);
  return [
    used.length > 0 && h("p", { key: "used" }, `Downloads take ${used.join(", ")}.`),
    skipped.length > 0 && h("ul", { key: "skipped", "aria-label": "Passed over" }, skipped.map(({ name, path, reason }) =>
      h("li", {}, h("code", {}, path), ` on ${name} was passed over. ${reason}`))),
  ];
}
