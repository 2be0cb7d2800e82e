// The models panel: each model's state, and the actions on it.

import { ACTIONS, actionsFor, perform } from "./actions.js";
import { fetchJson } from "./api.js";
import { $, h, render } from "./dom.js";
import { copiesView, disksView } from "./files.js";
import { bytes, colour, dotted, nameOf, replicasOf, timeLeft } from "./format.js";
import { editAliases, editModel } from "./settings.js";

const STALE_MS = 60_000; // A model's fit follows the free memory, which is not in the digest.
const UNFINISHED_MS = 4000; // The node lists a model before it knows its fit.

const pending = new Map(); // The action that awaits its answer, by model.
const answers = new Map(); // By model, until the next action.
let cluster, listing, listener;
// The last request for the listing: a digest of the cluster's state at the time, and that time.
let lastFetch = { digest: null, at: 0 };
let listedAt = 0; // When `listing` was asked for.

export function onModels(callback) {
  listener = callback;
}

export function showModels(state) {
  cluster = state;
  const digest = JSON.stringify([
    cluster.nodes.map((node) => [node.id, node.models_version]),
    cluster.placements.map((placement) => [placement.id, placement.state, placement.pinned]),
  ]);
  const maxAge = listing?.data.some((entry) => entry.fits === null) ? UNFINISHED_MS : STALE_MS;
  if (digest !== lastFetch.digest || performance.now() - lastFetch.at > maxAge) refresh(digest);
  draw();
}

async function refresh(digest = lastFetch.digest) {
  const thisFetch = (lastFetch = { digest, at: performance.now() });
  // A failure is not shown: the event stream reports a lost node, and its next event retries.
  const answer = await fetchJson("v1/models").catch(() => null);
  if (!answer) thisFetch.digest = null;
  else if (thisFetch.at >= listedAt) [listing, listedAt] = [answer, thisFetch.at];
  draw();
}

async function act(action, model) {
  const { id } = model;
  if (pending.get(id) === action || (action.confirm && !confirm(action.confirm(model)))) return;
  pending.set(id, action);
  answers.clear();
  showFormAnswer({ text: "" });
  draw();
  const answer = await perform(action, id);
  await refresh();
  if (answer.text) answers.set(id, answer);
  if (pending.get(id) === action) pending.delete(id);
  draw();
  if (answer.text) revealAnswer(id);
}

/** Bring a row's answer on screen, unless the user has scrolled away from the row. */
function revealAnswer(id) {
  const row = [...$("model-list").children].find((each) => each.dataset.model === id);
  const box = row?.getBoundingClientRect();
  if (box?.bottom > 0 && box.top < innerHeight) row.querySelector(".answer").scrollIntoView({ block: "nearest" });
}

/** Every model that has a row. One that was just removed keeps its row, to show the answer. */
function allModels() {
  const { data, unlisted = [], suggestions = [] } = listing;
  const transfers = cluster.nodes.flatMap((node) => (node.transfers ?? []).map((transfer) => ({ ...transfer, node })));
  const arriving = [...cluster.placements, ...transfers].map(({ model }) => model);
  const suggested = data.length || arriving.length ? [] : suggestions;
  const known = new Map([...suggested, ...unlisted, ...data].map((entry) => [entry.id, entry]));
  const own = [...unlisted, ...data].map(({ id }) => id);
  const others = [...arriving, ...pending.keys(), ...answers.keys()].filter((id) => !known.has(id));
  const ids = new Set([...[...own, ...others].sort(), ...known.keys()]);
  return [...ids].map((id) => {
    const entry = known.get(id);
    const model = entry?.alias_of ?? id;
    const placement = replicasOf(cluster, model)[0] ?? cluster.placements.find((each) => each.model === model);
    return {
      id,
      copies: [],
      ...entry,
      known: Boolean(entry),
      placement,
      pinned: placement?.pinned ?? entry?.pinned,
      aliases: data.filter((each) => each.alias_of === id).map((each) => each.id),
      transfers: transfers.filter((transfer) => transfer.model === id),
    };
  });
}

function draw() {
  if (!listing) return render($("model-list"), h("li.muted", {}, "Looking for models…"));
  const models = allModels();
  const empty = h("li.muted", { key: 0 }, h("p", {}, "No models yet. Search for one below, enter a Hugging Face id above, or start a node with ",
    h("code", {}, "--model-dir"), "."));
  render($("model-list"), models.every(isSuggestion) && empty, models.filter((model) => !model.alias_of).map(row));
  render($("disks"), disksView(listing));
  listener(models.filter(({ chat, placement, fits }) => chat && (placement || fits !== false)));
}

const isSuggestion = (model) => "note" in model;

function buttons(model) {
  const settings = h("button.quiet", { key: "settings", "aria-label": `Settings of ${model.id}`, onclick: () => editModel(model.id, model.aliases) }, "Settings");
  return h("div.row.actions", { key: "actions" }, model.known && !isSuggestion(model) && settings, actionsFor(cluster, model).map((name, index, all) => {
    const action = ACTIONS[name];
    const attributes = {
      key: name,
      title: action.title,
      class: index < all.length - 1 && "quiet",
      "aria-label": `${action.label} ${model.id}`,
      "aria-disabled": pending.get(model.id) === action, // `disabled` would drop the focus.
      onclick(event) {
        if (event.detail < 2) act(action, model); // By a second click, another button may be under the pointer.
      },
    };
    return h("button", attributes, action.label);
  }));
}

function answerView({ id, copies }) {
  const { text, failed } = answers.get(id) ?? {};
  const isNews = !copies.some((copy) => copy.error === text);
  return h("p.answer", { key: "answer", class: failed && isNews ? "error" : "muted", "aria-live": "polite" }, isNews && text);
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

function offloadText({ resident_share, hit_rate }) {
  const percent = (share) => `${Math.round(100 * share)}%`;
  return dotted(`${percent(resident_share)} of its experts in memory`, hit_rate != null && `${percent(hit_rate)} hit rate`);
}

function row(model) {
  const { id, kind, size, context, note, placement, pinned, copies, transfers, aliases, error } = model;
  const state = placement?.state ?? pending.get(id)?.doing ?? (transfers.length ? "downloading" : error && "broken");
  const why = placement?.why || placement?.why_whole;
  return h("li.model", { key: id, "data-model": id, tabindex: -1, style: placement && colour(cluster, placement) },
    h("div.about", {},
      h("p.dot", {}, h("strong", {}, id), state && h("span.tag", { class: state }, state),
        placement?.mode === "tensor" && h("span.tag", { title: `MLX's ${placement.backend} back end` }, "tensor"),
        pinned && h("span.tag", {}, "pinned"),
        isSuggestion(model) && h("span.tag", {}, "suggested")),
      h("p.muted", {}, dotted(kind, size && bytes(size), context && `${context.toLocaleString("en")} tokens`, placementText(model), note)),
      placement?.offload && h("p.muted.offload", {}, offloadText(placement.offload)),
      aliases.length > 0 && h("p.muted", {}, `Also called ${aliases.join(", ")}`),
      why && h("p.muted.why", {}, why),
      copies.length > 0 && copiesView(copies),
    ),
    buttons(model),
    answerView(model),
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

function showFormAnswer({ text, failed }) {
  $("models-error").textContent = failed ? text : "";
  $("models-outcome").textContent = failed ? "" : text;
}

// Whoever comes back from a terminal may have added a model there.
addEventListener("focus", () => cluster && refresh());

$("edit-aliases").onclick = () => editAliases(listing?.data.map(({ id }) => id) ?? []);

$("add-model").onsubmit = async (event) => {
  event.preventDefault();
  // What is typed may be a URL or an alias, so the model's row waits for the node to name it.
  const [typed, action] = [$("model-id").value, ACTIONS[event.submitter.value]];
  answers.clear();
  showFormAnswer({ text: `Asked to ${event.submitter.value} ${typed.trim()}…` });
  const answer = await perform(action, typed.trim());
  showFormAnswer(answer);
  if (answer.failed) $("models-error").scrollIntoView({ block: "nearest" });
  else if ($("model-id").value === typed) $("model-id").value = "";
};
