// What each API key has used, and whose key this page has.

import { $, h, render } from "./dom.js";

const COLUMNS = {
  requests: "Requests",
  active: "Under way",
  prompt_tokens: "Tokens in",
  cached_tokens: "Cached",
  completion_tokens: "Tokens out",
};

export function showUsage({ usage = [], caller = { key: "default", admin: true } }) {
  document.body.classList.toggle("plain-key", !caller.admin); // The CSS hides what it may not do.
  $("caller").textContent = caller.admin ? "" : `The key ${caller.key} may only chat and list`;
  $("usage").hidden = usage.every((entry) => entry.key === "default");
  render($("usage-table"),
    h("thead", {}, h("tr", {}, ["Key", ...Object.values(COLUMNS)].map((title) => h("th", { scope: "col" }, title)))),
    h("tbody", {}, usage.map(row)),
  );
}

function row(entry) {
  return h("tr", { key: entry.key },
    h("th", { scope: "row" }, entry.key),
    Object.keys(COLUMNS).map((field) => h("td", {}, entry[field].toLocaleString("en"))),
  );
}
