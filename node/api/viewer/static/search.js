// Searching Hugging Face. The results come at once, and each one's fit follows.

import { ACTIONS, perform } from "./actions.js";
import { events, explain } from "./api.js";
import { $, h, render } from "./dom.js";
import { bytes, counted, dotted } from "./format.js";

const answers = new Map(); // By model: what its button is doing, or what came of that.
let found; // The last event of the latest search.
let searching; // That search's AbortController, until it ends.

async function search(query) {
  searching?.abort();
  const { signal } = (searching = new AbortController());
  found = null;
  answers.clear();
  $("search-error").textContent = "";
  draw();
  try {
    if (query) for await (found of events("v1/models/search", { query, stream: true }, signal)) draw();
  } catch (error) {
    if (!signal.aborted) $("search-error").textContent = explain(error);
  }
  if (signal.aborted) return;
  searching = null;
  draw();
}

async function act(action, id) {
  if (answers.get(id)?.pending) return;
  answers.set(id, { pending: true, text: `Asked to ${action.label.toLowerCase()} it. Its progress shows under Models.` });
  draw();
  const answer = await perform(action, id);
  answers.set(id, { ...answer, text: answer.text || `${id} is loaded.` });
  const result = found?.data.find((each) => each.id === id);
  if (result && !answer.failed) Object.assign(result, { in_cluster: true, has_update: result.has_update && action !== ACTIONS.update });
  draw();
}

function fitTag({ checked, fits, error }) {
  if (!checked) return h("span.tag", {}, searching ? "checking…" : "not checked");
  if (error) return h("span.tag.broken", {}, "unavailable");
  return fits ? h("span.tag.ready", {}, "fits") : h("span.tag.partial", {}, "does not fit");
}

function contextText({ context, model_context: own }) {
  const tokens = (count) => count.toLocaleString("en");
  return context && `${tokens(context)}${context < own ? ` of its ${tokens(own)}` : ""} tokens`;
}

function row(result) {
  const { id, kind, size, downloads, nodes, fits, error, in_cluster, has_update } = result;
  const names = error ? [] : [has_update ? "update" : !in_cluster && "download", fits && "load"].filter(Boolean);
  const { text, failed, pending = false } = answers.get(id) ?? {};
  return h("li.result", { key: id, "data-result": id, tabindex: -1 },
    h("div.about", {},
      h("p", {}, h("strong", {}, id), fitTag(result), in_cluster && h("span.tag", {}, has_update ? "has an update" : "in the cluster")),
      h("p.muted", {}, dotted(kind, size && bytes(size), contextText(result), fits && `on ${nodes.join(" + ")}`,
        `${downloads.toLocaleString("en")} downloads`)),
      error && h("p.muted", {}, error)),
    h("div.row.actions", {}, names.map((name) => h("button", {
      key: name,
      class: name !== names.at(-1) && "quiet",
      "aria-label": `${ACTIONS[name].label} ${id} from Hugging Face`,
      "aria-disabled": pending,
      onclick: () => act(ACTIONS[name], id),
    }, ACTIONS[name].label))),
    h("p.answer", { class: failed ? "error" : "muted", "aria-live": "polite" }, text));
}

function summary() {
  if (!found) return searching ? "Searching…" : "";
  const { data, left_out, query } = found;
  return dotted(
    data.length ? counted(data.length, "model") : `No model that ringlet can load matches “${query}”`,
    left_out && `${left_out} left out, for a format or architecture that ringlet cannot load`,
  );
}

function draw() {
  $("search-summary").textContent = summary();
  render($("search-results"), found?.data.map(row));
}

$("search-form").onsubmit = (event) => {
  event.preventDefault();
  search($("search-words").value.trim());
};

$("search-words").oninput = ({ target }) => target.value || search("");
