// Follows the cluster, and hands each state to the panels.

import { Refusal, events, key } from "./api.js";
import { offerModels } from "./chat.js";
import { $, h, render } from "./dom.js";
import { bytes, counted, dotted, nameOf, sum } from "./format.js";
import { onModels, showModels } from "./models.js";
import { showTiming } from "./timing.js";
import { showTopology } from "./topology.js";

const RETRY_MS = 1500;
const SILENCE_MS = 15_000; // A node pushes at least every five seconds.
const LABELS = { live: "Live", lost: "Disconnected", locked: "Key required" };

let connection, timer;

function enter(state) {
  if (document.body.dataset.state === state) return;
  document.body.dataset.state = state;
  $("connection").textContent = LABELS[state];
  $("forget-key").hidden = state === "locked" || !key.get();
}

function show(cluster) {
  const memory = (field) => sum(cluster.nodes.map((node) => node.memory[field]));
  document.body.classList.add("known");
  document.title = `${nameOf(cluster, cluster.self)} · ringlet`;
  $("summary").textContent = dotted(
    counted(cluster.nodes.length, "node"),
    `${bytes(memory("used"))} of ${bytes(memory("budget"))} in use`,
  );
  showTopology(cluster);
  render($("left-out"), cluster.left_out?.map(outsider));
  showTiming(cluster);
  showModels(cluster);
}

function outsider({ who, why, fix }) {
  const advice = fix.split("`").map((part, index) => (index % 2 ? h("code", {}, part) : part));
  return h("li", {}, `${who} ${why}. `, advice);
}

function disconnect() {
  clearTimeout(timer);
  connection?.abort();
}

function reconnectIn(ms) {
  clearTimeout(timer);
  timer = setTimeout(() => {
    enter("lost");
    connect();
  }, ms);
}

async function connect() {
  disconnect();
  const { signal } = (connection = new AbortController());
  let refusal;
  try {
    reconnectIn(SILENCE_MS);
    for await (const cluster of events("v1/cluster/events", undefined, signal)) {
      reconnectIn(SILENCE_MS);
      enter("live");
      requestAnimationFrame(() => show(cluster));
    }
  } catch (error) {
    if (error instanceof Refusal) refusal = error;
  }
  if (signal.aborted) return;
  if (refusal?.status === 401) return askForKey();
  $("lost-reason").textContent = refusal?.message ?? "";
  enter("lost");
  reconnectIn(RETRY_MS);
}

function askForKey() {
  disconnect();
  $("key-error").textContent = key.get() ? "That key was not accepted." : "";
  key.forget();
  enter("locked");
  $("key").focus();
}

$("unlock").onsubmit = (event) => {
  event.preventDefault();
  key.set($("key").value.trim());
  $("key").value = "";
  connect();
};

$("forget-key").onclick = () => {
  key.forget();
  location.reload();
};

// A browser allows six connections to a host, which tabs in the background would use up.
document.addEventListener("visibilitychange", () => (document.hidden ? disconnect() : connect()));

onModels(offerModels);
connect();
