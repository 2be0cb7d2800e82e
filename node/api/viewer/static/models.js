// The models panel: each model's state, and the actions on it.

import { explain, fetchJson } from "./api.js";
import { $, h, render } from "./dom.js";
import { bytes, colour, dotted, nameOf, replicasOf, timeLeft } from "./format.js";

const STALE_MS = 60_000; // Folders come and go without a change to the cluster.
const UNFINISHED_MS = 4000; // The node lists a model before it knows its fit.
const ACTIONS = {
  load: { label: "Load", doing: "loading", path: "v1/cluster/load" },
  tensor: {
    label: "Tensor mode",
    doing: "loading",
    path: "v1/cluster/load",
    body: { mode: "tensor" },
    title: "Divide every layer among the nodes: quicker on a fast link",
  },
  pipeline: {
    label: "Pipeline mode",
    doing: "loading",
    path: "v1/cluster/load",
    body: { mode: "pipeline" },
    title: "Give each node whole layers",
  },
  unload: { label: "Unload", doing: "unloading", path: "v1/cluster/unload" },
  force: { label: "Unload now", doing: "unloading", path: "v1/cluster/unload", body: { force: true } },
  pin: { label: "Pin", path: "v1/cluster/load", body: { pin: true }, title: "Keep it loaded, even when idle" },
  unpin: { label: "Unpin", path: "v1/cluster/load", body: { pin: false } },
  download: {
    label: "Download",
    doing: "downloading",
    path: "v1/models/pull",
    title: "Keep a whole copy on this node",
    outcome: ({ model, fetched }) => `This node ${fetched ? "now" : "already"} has all of ${model}.`,
  },
  remove: {
    label: "Remove",
    doing: "removing",
    path: "v1/models/remove",
    confirm: (model) => `Delete the downloaded files of ${model} from every node?`,
    outcome: ({ model, freed, kept }) => [`Removed ${bytes(freed)} of ${model}.`, ...kept].join(" "),
  },
};

const pending = new Map(); // The action that awaits its answer, by model.
let cluster, listing, listener;
// The last request for the listing: a digest of the cluster's state at the time, and that time.
let lastFetch = { digest: null, at: 0 };

export function onModels(callback) {
  listener = callback;
}

export function showModels(state) {
  cluster = state;
  const digest = JSON.stringify([
    cluster.nodes.map((node) => [node.id, node.transfers?.length]),
    cluster.placements.map((placement) => [placement.id, placement.state, placement.pinned]),
  ]);
  const maxAge = listing?.data.some((entry) => entry.fits === null) ? UNFINISHED_MS : STALE_MS;
  if (digest !== lastFetch.digest || Date.now() - lastFetch.at > maxAge) refresh(digest);
  draw();
}

async function refresh(digest = lastFetch.digest) {
  const thisFetch = (lastFetch = { digest, at: Date.now() });
  // A failure is not shown: the event stream reports a lost node, and its next event retries.
  const answer = await fetchJson("v1/models").catch(() => null);
  if (thisFetch !== lastFetch) return;
  if (answer) listing = answer;
  else lastFetch.digest = null;
  draw();
}

async function act(name, model) {
  const action = ACTIONS[name];
  if (pending.get(model) === action || (action.confirm && !confirm(action.confirm(model)))) return false;
  pending.set(model, action);
  $("models-error").textContent = $("models-outcome").textContent = "";
  draw();
  try {
    const answer = await fetchJson(action.path, { model, ...action.body });
    $("models-outcome").textContent = action.outcome?.(answer) ?? "";
    return true;
  } catch (error) {
    $("models-error").textContent = explain(error);
    $("models-error").scrollIntoView({ block: "nearest" });
    return false;
  } finally {
    await refresh();
    if (pending.get(model) === action) pending.delete(model);
    draw();
  }
}

/** The listed models, and those that are loading or downloading but not listed yet. */
function allModels() {
  const transfers = cluster.nodes.flatMap((node) => (node.transfers ?? []).map((transfer) => ({ ...transfer, node })));
  const listed = new Map(listing.data.map((entry) => [entry.id, entry]));
  const arriving = [...cluster.placements, ...transfers].map(({ model }) => model);
  const placementOf = (model) =>
    replicasOf(cluster, model)[0] ?? cluster.placements.find((placement) => placement.model === model);
  return [...new Set([...listed.keys(), ...arriving, ...pending.keys()])].map((id) => ({
    id,
    ...listed.get(id),
    listed: listed.has(id),
    placement: placementOf(listed.get(id)?.alias_of ?? id),
    aliases: listing.data.filter((entry) => entry.alias_of === id).map((entry) => entry.id),
    transfers: transfers.filter((transfer) => transfer.model === id),
  }));
}

function draw() {
  if (!listing) return render($("model-list"), h("li.muted", {}, "Looking for models…"));
  const models = allModels();
  const empty = h("li.muted", {}, h("p", {}, "No models yet. Enter a Hugging Face id above, or start a node with ",
    h("code", {}, "--model-dir"), "."));
  const rows = models.filter((model) => !model.alias_of).map(row);
  render($("model-list"), rows.length ? rows : [empty, listing.suggestions?.map(suggestion)]);
  listener(models.filter((model) => model.placement || (model.listed && !model.error)));
}

function otherModes({ placement, kind }) {
  if (placement?.mode === "tensor") return ["pipeline"];
  return kind === "text" && cluster.nodes.filter((node) => node.allows_tensor).length > 1 ? ["tensor"] : [];
}

function actionsFor(model) {
  const { placement, listed } = model;
  if (!placement) return listed ? ["load", ...otherModes(model), "download", "remove"] : [];
  if (placement.state === "draining") return ["force"];
  if (placement.state !== "ready") return ["unload"];
  return ["unload", placement.pinned ? "unpin" : "pin", ...otherModes(model), "download"];
}

function buttons(names, model) {
  return h("div.row.actions", {}, names.map((name, index) => {
    const { label, title } = ACTIONS[name];
    const attributes = {
      title,
      class: index > 0 && "quiet",
      "aria-label": `${label} ${model}`,
      "aria-disabled": pending.get(model) === ACTIONS[name], // `disabled` would drop the focus.
      onclick: () => act(name, model),
    };
    return h("button", attributes, label);
  }));
}

function placementText({ id, placement, fits, nodes, error }) {
  const where = ({ stages, mode }) =>
    `on ${stages.map((stage) => nameOf(cluster, stage.node)).join(mode === "tensor" ? " + " : " → ")}`;
  const replicas = replicasOf(cluster, id);
  if (replicas.length > 1) return `${replicas.length} replicas: ${replicas.map(where).join(", ")}`;
  if (placement) return where(placement);
  if (error) return error;
  if (fits === false) return "does not fit: add a node, or raise --memory";
  return nodes?.length && `would fit on ${nodes.join(" + ")}`;
}

function row(model) {
  const { id, kind, size, context, placement, transfers, aliases, error } = model;
  const state = placement?.state ?? pending.get(id)?.doing ?? (error && "broken");
  const why = placement?.why || placement?.why_whole;
  return h("li.model", { key: id, style: placement && colour(cluster, placement) },
    h("div.about", {},
      h("p.dot", {}, h("strong", {}, id), state && h("span.tag", { class: state }, state),
        placement?.mode === "tensor" && h("span.tag", { title: `MLX's ${placement.backend} back end` }, "tensor"),
        placement?.pinned && h("span.tag", {}, "pinned")),
      h("p.muted", {}, dotted(kind, size && bytes(size), context && `${context.toLocaleString("en")} tokens`, placementText(model))),
      aliases.length > 0 && h("p.muted", {}, `Also called ${aliases.join(", ")}`),
      why && h("p.muted.why", {}, why),
    ),
    buttons(actionsFor(model), id),
    state === "loading" && progress("Loading", placement?.progress?.fraction, placement?.progress?.seconds_left),
    transfers.map(({ node, done, total, seconds_left, waiting }) =>
      progress(dotted(`To ${node.name}: ${bytes(done)} of ${bytes(total)}`, waiting), total ? done / total : null, seconds_left)),
  );
}

function progress(what, fraction, secondsLeft) {
  return h("label.progress.muted", {},
    h("progress", { value: fraction }),
    dotted(what, fraction != null && `${Math.floor(100 * fraction)}%`, timeLeft(secondsLeft)));
}

function suggestion({ id, size, note }) {
  return h("li.model", { key: id },
    h("div.about", {}, h("p.dot", {}, h("strong", {}, id), h("span.tag", {}, "suggested")), h("p.muted", {}, dotted(bytes(size), note))),
    buttons(["load", "download"], id));
}

// Whoever comes back from a terminal may have added a model there.
addEventListener("focus", () => cluster && refresh());

$("add-model").onsubmit = async (event) => {
  event.preventDefault();
  const typed = $("model-id").value;
  const worked = await act(event.submitter.value, typed.trim());
  if (worked && $("model-id").value === typed) $("model-id").value = "";
};
