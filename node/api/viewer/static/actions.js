// What can be done to a model, and which of those things make sense in its present state.

import { explain, fetchJson } from "./api.js";
import { removable } from "./files.js";
import { bytes } from "./format.js";

const CANCELLED = 424; // The status of a load or download that a user has cancelled.

const LOAD = { doing: "loading", path: "v1/cluster/load" };
const UNLOAD = { doing: "unloading", path: "v1/cluster/unload" };
const PULL = {
  doing: "downloading",
  path: "v1/models/pull",
  title: "Keep a whole copy on this node",
  outcome: ({ model, fetched }) => `This node ${fetched ? "now" : "already"} has all of ${model}.`,
};

export const ACTIONS = {
  load: { ...LOAD, label: "Load" },
  tensor: { ...LOAD, label: "Tensor mode", body: { mode: "tensor" }, title: "Divide every layer among the nodes: quicker on a fast link" },
  pipeline: { ...LOAD, label: "Pipeline mode", body: { mode: "pipeline" }, title: "Give each node whole layers" },
  unload: { ...UNLOAD, label: "Unload" },
  force: {
    ...UNLOAD,
    label: "Unload now",
    body: { force: true },
    confirm: ({ id }) => `End every reply that ${id} is writing, other people's too?`,
  },
  pin: { label: "Pin", path: LOAD.path, body: { pin: true }, title: "Keep it loaded, even when idle" },
  unpin: { label: "Unpin", path: LOAD.path, body: { pin: false } },
  unpinUnloaded: { label: "Unpin", path: UNLOAD.path },
  download: { ...PULL, label: "Download" },
  complete: { ...PULL, label: "Download the rest" },
  retry: { ...PULL, label: "Retry" },
  update: {
    ...PULL,
    label: "Update",
    body: { update: true },
    title: "Move every node to the repo's newest commit, and fetch only what changed",
    outcome: ({ model, previous, commit, fetched }) =>
      previous && previous !== commit
        ? `${model} moved from ${previous.slice(0, 7)} to ${commit.slice(0, 7)}, and ${bytes(fetched)} of weights were fetched.`
        : `${model} is at its newest commit, ${commit.slice(0, 7)}.`,
  },
  cancel: {
    label: "Cancel",
    path: "v1/models/cancel",
    title: "Stop downloading, and keep what has arrived",
    outcome: ({ model, nodes }) => (nodes.length ? `The download of ${model} was cancelled.` : `${model} was not downloading.`),
  },
  dismiss: { label: "Dismiss", path: "v1/models/cancel", title: "Forget the failed download" },
  remove: {
    label: "Remove",
    doing: "removing",
    path: "v1/models/remove",
    confirm: ({ id, copies }) => `Delete the ${bytes(removable(copies))} that the nodes have downloaded of ${id}?`,
    outcome: ({ model, freed, kept }) => [`Removed ${bytes(freed)} of ${model}.`, ...kept].join(" "),
  },
};

/** Send an action to the node. The answer is a sentence, which may be empty, and whether it failed. */
export async function perform({ path, body, outcome }, model) {
  try {
    const reply = await fetchJson(path, { model, ...body });
    return { text: outcome?.(reply) ?? "", failed: false };
  } catch (error) {
    return { text: explain(error), failed: error.status !== CANCELLED };
  }
}

function otherMode(cluster, { placement, kind }) {
  if (placement?.mode === "tensor") return "pipeline";
  return kind === "text" && cluster.nodes.filter((node) => node.allows_tensor).length > 1 && "tensor";
}

function fetching(cluster, { copies, transfers, error }) {
  if (transfers.length) return "cancel";
  const state = copies.find((copy) => copy.node === cluster.self)?.state ?? "none";
  if (state === "whole") return copies.every(({ place }) => place !== "model-dir") && "update";
  return !error && { none: "download", partial: "complete", failed: "retry" }[state];
}

function clearing({ copies }) {
  if (removable(copies)) return "remove";
  return copies.some((copy) => copy.error) && "dismiss";
}

/** The names of a row's actions, with the main one last. */
export function actionsFor(cluster, model) {
  const { placement, known, pinned, transfers } = model;
  const common = [fetching(cluster, model), otherMode(cluster, model)];
  const cancel = transfers.length > 0 && "cancel";
  const byState = {
    unloaded: known ? [clearing(model), ...common, pinned && "unpinUnloaded", "load"] : [cancel],
    loading: [cancel, "unload"],
    ready: [...common, pinned ? "unpin" : "pin", "unload"],
    draining: ["force"],
  };
  return byState[placement?.state ?? "unloaded"].filter(Boolean);
}
