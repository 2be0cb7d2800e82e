// The requests under way on every node, and the last few that ended.

import { explain, fetchJson } from "./api.js";
import { $, h, render } from "./dom.js";
import { counted, dotted, milliseconds, requestActivity, shortName } from "./format.js";

const MAX_ENDED = 5;
const MIN_SECONDS = 0.05; // A shorter time is left out.

export function showRequests({ requests = [], active_requests: total = 0 }) {
  const active = requests.filter((request) => !request.ended);
  const ended = requests.filter((request) => request.ended).slice(0, MAX_ENDED);
  const hidden = total - active.length;
  render($("request-list"),
    active.map(row),
    hidden > 0 && h("li.muted", { key: "more" }, `${hidden} more under way, which `, h("code", {}, "node requests"), " lists."),
    ended.map(row),
    !requests.length && h("li.muted", { key: "none" }, "No request has come yet."),
  );
}

function row(request) {
  const { id, model, client, node, state, ended, prompt_progress: progress } = request;
  const onclick = (event) => {
    if (event.detail < 2) cancel(id); // By a second click, another row may be under the pointer.
  };
  return h("li.request", { key: id, class: ended && "ended" },
    h("div", {},
      h("p", {}, h("strong", { title: model }, shortName(model)), " ", h("span.tag", { class: state }, state), " ",
        h("span.muted.activity", {}, requestActivity(request))),
      h("p.muted", {}, dotted(id, `${client} on ${node}`, tokens(request), times(request))),
    ),
    !ended && h("button", { "aria-label": `Cancel request ${id}`, onclick }, "Cancel"),
    progress && h("progress", { max: progress.total, value: progress.processed, "aria-label": "Prompt read" }),
  );
}

function tokens({ prompt_tokens: prompt, cached_tokens: cached, completion_tokens: completion }) {
  const share = cached ? ` (${Math.round((100 * cached) / prompt)}% cached)` : "";
  return `${counted(prompt, "token")} in${share}, ${completion} out`;
}

function times({ seconds }) {
  const spent = Object.entries(seconds).filter(([, value]) => value >= MIN_SECONDS);
  return spent.map(([name, value]) => `${name} ${milliseconds(1000 * value)}`).join(", ");
}

async function cancel(id) {
  $("requests-error").textContent = "";
  try {
    await fetchJson("v1/cluster/cancel", { id });
  } catch (error) {
    $("requests-error").textContent = explain(error);
  }
}
