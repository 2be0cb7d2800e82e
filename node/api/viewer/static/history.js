// What has happened to the cluster's nodes and models, newest first.

import { $, h, render } from "./dom.js";
import { clockTime } from "./format.js";

export function showHistory({ events = [] }) {
  const latest = events.at(-1);
  render($("latest-event"), latest && `${clockTime(latest.time)} · ${latest.message}`);
  render($("event-list"), events.length ? events.toReversed().map(entry) : h("li.muted", {}, "Nothing has happened yet."));
}

function entry({ time, kind, message }) {
  return h("li.event", { key: `${time} ${message}` },
    h("time.muted", { datetime: new Date(1000 * time).toISOString() }, clockTime(time)),
    h("span.tag", { class: kind }, kind),
    h("span.message", {}, message),
  );
}
