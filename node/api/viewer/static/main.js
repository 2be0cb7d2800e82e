// The entry point. Follows the stream of cluster states, and hands each to the panels.

import { ApiError, events, key } from "./api.js";
import { forgetChat, keepChatOf, offerModels } from "./chat.js";
import { $, h, render } from "./dom.js";
import { bytes, counted, dotted, nameOf, sum } from "./format.js";
import { showHistory } from "./history.js";
import { onModels, showModels } from "./models.js";
import { showRequests } from "./requests.js";
import "./search.js";
import { showTiming } from "./timing.js";
import { showTopology } from "./topology.js";
import { showUsage } from "./usage.js";

const RETRY_MS = 1500;
const SILENCE_MS = 15_000; // A node pushes at least every five seconds.
const LABELS = { live: "Live", lost: "Disconnected", locked: "Key required" };

let connection, timer;

/** Set the connection's state, a key of LABELS. The CSS shows or hides the panels by it. */
function setConnectionState(state) {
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
  render($("left-out"), cluster.left_out?.map(rejectedPeer));
  showTiming(cluster);
  showModels(cluster);
  showRequests(cluster);
  showHistory(cluster);
  showUsage(cluster);
}

function rejectedPeer({ who, why, fix }) {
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
    setConnectionState("lost");
    connect();
  }, ms);
}

async function connect() {
  disconnect();
  const { signal } = (connection = new AbortController());
  let apiError;
  try {
    reconnectIn(SILENCE_MS);
    for await (const cluster of events("v1/cluster/events", undefined, signal)) {
      reconnectIn(SILENCE_MS);
      keepChatOf(cluster.caller?.key ?? "default");
      setConnectionState("live");
      requestAnimationFrame(() => show(cluster));
    }
  } catch (error) {
    if (error instanceof ApiError) apiError = error;
  }
  if (signal.aborted) return;
  if (apiError?.status === 401) return askForKey();
  $("lost-reason").textContent = apiError?.message ?? "";
  setConnectionState("lost");
  reconnectIn(RETRY_MS);
}

function askForKey() {
  disconnect();
  $("key-error").textContent = key.get() ? "That key was not accepted." : "";
  key.forget();
  setConnectionState("locked");
  $("key").focus();
}

$("unlock").onsubmit = (event) => {
  event.preventDefault();
  key.set($("key").value.trim());
  $("key").value = "";
  connect();
};

$("forget-key").onclick = async () => {
  disconnect();
  key.forget();
  await forgetChat(); // The next person at this browser may have another key.
  location.reload();
};

// A browser allows six connections to a host, which tabs in the background would use up.
document.addEventListener("visibilitychange", () => (document.hidden ? disconnect() : connect()));
key.onChangeElsewhere(() => document.hidden || connect());

onModels(offerModels);
connect();
