// A conversation with one of the cluster's models.

import { events, explain } from "./api.js";
import { changesOwner, deleteImages, eraseConversation, loadConversation, loadDraft, onChangeElsewhere, saveConversation, saveDraft, storeImage } from "./conversation.js";
import { $, h, render } from "./dom.js";
import { counted, dotted, milliseconds, requestActivity, rounded, shortName } from "./format.js";
import { markdown } from "./markdown.js";

const MAX_IMAGE_BYTES = 20e6;
const NEAR_END_PX = 40;
const SAVE_MS = 1000; // Between saves of a streaming reply. Leaving the page saves it too.
const DELAYS = { loading: "loading the model", queued: "queued" }; // By the request's state.

let models = [];
let turns = [];
let images = []; // For the next message.
let chosenId;
let replying; // The AbortController of the reply being streamed, if any.
let savedAt = 0;
let restoring = 0; // How many readings of the stored conversation are under way.
let frame; // The pending animation frame, if any.
let composerOnScreen = false; // As of the last scroll or message.

function currentModel() {
  const loaded = models.find((model) => model.placement);
  return models.find((model) => model.id === chosenId) ?? loaded ?? models[0];
}

export function offerModels(offered) {
  models = offered;
  const ids = models.map(({ id }) => id);
  render($("chat-model"), ids.map((id) => h("option", { key: id, value: id }, shortName(id, ids))));
  const id = currentModel()?.id ?? "";
  if ($("chat-model").value !== id) $("chat-model").value = id;
  draw();
}

function warnUnsaved() {
  $("chat-error").textContent = "This browser cannot store the conversation, so a reload would lose some of it.";
}

function save() {
  savedAt = performance.now();
  if (restoring) return;
  try {
    saveConversation({ model: chosenId, system: $("system").value, turns }, Boolean(replying));
  } catch {
    warnUnsaved();
  }
}

function keepDraft() {
  try {
    saveDraft({ text: $("prompt").value, images });
  } catch {
    warnUnsaved();
  }
}

/** Show the stored conversation. A tab that is streaming keeps its own, and stores that when it ends. */
async function restore() {
  if (replying) return;
  restoring += 1;
  const stored = await loadConversation().finally(() => (restoring -= 1));
  [turns, chosenId, $("system").value] = [stored.turns, stored.model, stored.system];
  offerModels(models);
}

/** Restore what this tab had before a reload. A question that got no answer returns to the input box. */
async function start() {
  const draft = await loadDraft();
  $("prompt").value ||= draft.text;
  images = [...draft.images, ...images];
  await restore();
  const [question, reply] = turns.slice(-2);
  if (question?.role === "user" && reply?.ending === "interrupted" && !reply.text && !reply.reasoning) {
    restoreQuestion(question);
    save();
  }
  draw();
  $("transcript").scrollTop = $("transcript").scrollHeight;
}

/** Drop all that this tab has, so that a reply which ends later cannot store it again. */
function clearTab() {
  replying?.abort();
  [turns, images, $("system").value, $("prompt").value] = [[], [], "", ""];
  keepDraft();
  draw();
}

export function forgetChat() {
  clearTab();
  return eraseConversation();
}

/** Erase what was written under any other key than the one called `name`, such as a revoked one. */
export async function keepChatOf(name) {
  await started;
  const [isOthersChat, isOthersDraft] = [localStorage, sessionStorage].map((storage) => changesOwner(storage, name));
  if (isOthersChat) return forgetChat();
  if (!isOthersDraft) return;
  clearTab();
  await restore();
}

function asMessage({ role, text, images }) {
  const pictures = images?.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role, content: pictures?.length ? [...pictures, { type: "text", text }] : text };
}

async function send() {
  const question = { role: "user", text: $("prompt").value, images };
  if (replying || restoring || !currentModel() || !(question.text.trim() || images.length)) return;
  chosenId = currentModel().id;
  const system = $("system").value.trim() ? [{ role: "system", text: $("system").value }] : [];
  const messages = [...system, ...turns, question].map(asMessage);
  const reply = { role: "assistant", model: chosenId, text: "", reasoning: "" };
  turns.push(question, reply);
  images = [];
  $("prompt").value = $("chat-error").textContent = "";
  const { signal } = (replying = new AbortController());
  save();
  keepDraft();
  draw();
  $("transcript").scrollTop = $("transcript").scrollHeight;
  composerOnScreen = true;
  keepComposerOnScreen();
  try {
    await receive(reply, messages, signal);
  } catch (error) {
    reply.ending = signal.aborted ? "stopped" : "interrupted";
    if (!signal.aborted) $("chat-error").textContent = explain(error);
    if (turns.includes(reply) && !reply.text && !reply.reasoning) restoreQuestion(question);
  }
  replying = reply.view = null;
  save();
  draw();
}

/** In one column, a reply or a panel above it pushes the message box down as it grows. */
function keepComposerOnScreen() {
  if (composerOnScreen && turns.length) $("composer").scrollIntoView({ block: "nearest" });
}

/** Move a question that got no answer back into the input box, to be edited or sent again. */
function restoreQuestion(question) {
  turns.length -= 2;
  $("prompt").value = [question.text, $("prompt").value].filter(Boolean).join("\n");
  images = [...question.images, ...images];
  keepDraft();
}

/** Stream into `reply`. Its timings are estimated from the chunks, until the node reports its own. */
async function receive(reply, messages, signal) {
  const body = { model: reply.model, messages, stream: true, return_progress: true, stream_options: { include_usage: true } };
  const sent = performance.now();
  let chunks = 0;
  for await (const chunk of events("v1/chat/completions", body, signal)) {
    const { choices: [choice], usage, timings, request, prompt_progress } = chunk;
    reply.delay = request && (requestActivity({ ...request, prompt_progress }) || DELAYS[request.state]);
    const { content, reasoning_content } = choice?.delta ?? {};
    if (content || reasoning_content) {
      const elapsed = performance.now() - sent;
      reply.text += content ?? "";
      reply.reasoning += reasoning_content ?? "";
      reply.firstMs ??= elapsed;
      if (elapsed > reply.firstMs + 100) reply.speed = (1000 * chunks) / (elapsed - reply.firstMs);
      chunks += 1;
    }
    if (choice?.finish_reason === "length") reply.ending = "reached the length limit";
    if (usage) reply.tokens = usage.completion_tokens;
    if (timings) [reply.firstMs, reply.speed] = [timings.first_token_ms, timings.tokens_per_second];
    reply.view = null;
    if (performance.now() > savedAt + SAVE_MS) save();
    frame ??= requestAnimationFrame(draw);
  }
}

async function attach(files) {
  $("chat-error").textContent = "";
  for (const file of files) {
    try {
      if (file.size > MAX_IMAGE_BYTES) throw new Error("An image may be 20 MB at most.");
      (await createImageBitmap(file)).close();
      const url = await dataUrl(file);
      images.push({ id: storeImage(url, warnUnsaved), name: file.name, url });
      keepDraft();
    } catch (error) {
      $("chat-error").textContent = `${file.name} was not attached. ${error.message}`;
    }
  }
  draw();
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

const picture = ({ name, url }) => h("img", { src: url, alt: name });

function questionView({ text, images }) {
  return h("article.user", { "aria-label": "You" }, images.map(picture), h("p.verbatim", {}, text));
}

function replyView(reply) {
  const { model, text, reasoning, firstMs, speed, tokens, ending, delay } = reply;
  const live = Boolean(replying) && reply === turns.at(-1);
  return h("article.assistant", { "aria-label": model, "aria-busy": live },
    reasoning && h("details", { open: live && !text ? "" : null }, h("summary", {}, "Reasoning"), h("p.verbatim", {}, reasoning.trim())),
    h("div.markdown", { key: "text" }, markdown(text)),
    h("p.stats.muted", { key: "stats" }, dotted(
      firstMs == null ? live && !delay && "Waiting for the first token…" : `first token ${milliseconds(firstMs)}`,
      (live && delay) || (speed && `${rounded(speed)} tokens/s`),
      tokens && counted(tokens, "token"),
      ending,
    )),
  );
}

function welcome(model) {
  if (!model) return h("p.welcome.muted", {}, "Add a model that can chat under Models, then talk to it here.");
  return h("p.welcome.muted", {}, model.placement ? "Ask anything." : "Ask anything. Your first message loads the model.");
}

function draw() {
  frame = null;
  const [log, model] = [$("transcript"), currentModel()];
  const following = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_END_PX;
  const views = turns.map((turn) => (turn.view ??= turn.role === "user" ? questionView(turn) : replyView(turn)));
  render(log, views.length ? views : welcome(model));
  render($("attachments"), images.map((image) => {
    const onclick = () => {
      images = images.filter((other) => other !== image);
      deleteImages([{ images: [image] }]);
      keepDraft();
      $("prompt").focus();
      draw();
    };
    return h("button", { type: "button", title: "Remove", "aria-label": `Remove ${image.name}`, onclick }, picture(image));
  }));
  if (!replying && document.activeElement === $("stop")) $("send").focus({ preventScroll: true });
  $("system-preview").textContent = $("system").value.trim().slice(0, 200);
  $("stop").hidden = !replying;
  $("send").setAttribute("aria-disabled", !model || Boolean(replying)); // `disabled` would drop the focus.
  $("chat-model").hidden = !model;
  $("attach").hidden = model?.kind !== "vision";
  if (following) log.scrollTop = log.scrollHeight;
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};

// Stop is a button of its own, so that a double click on Send cannot reach it.
$("stop").onclick = () => replying?.abort();

addEventListener("scroll", () => {
  const { top, bottom } = $("composer").getBoundingClientRect();
  composerOnScreen = bottom > 0 && top < innerHeight;
});

new ResizeObserver(keepComposerOnScreen).observe(document.body);

$("prompt").onkeydown = (event) => {
  if (event.key === "Escape") replying?.abort();
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};

$("prompt").onpaste = ({ clipboardData }) => {
  if (clipboardData.files.length && !$("attach").hidden) attach([...clipboardData.files]);
};

$("attach").onclick = () => $("images").click();

$("images").onchange = ({ target }) => {
  attach([...target.files]);
  target.value = "";
};

$("chat-model").onchange = ({ target }) => {
  chosenId = target.value;
  save();
  draw();
};

$("new-chat").onclick = () => {
  replying?.abort();
  deleteImages(turns);
  turns = [];
  $("chat-error").textContent = "";
  save();
  draw();
  $("prompt").focus();
};

$("prompt").oninput = keepDraft;

$("system").oninput = () => {
  save();
  draw();
};

addEventListener("pagehide", () => replying && save());
onChangeElsewhere((isErased) => (isErased ? clearTab() : restore()));
const started = start();
