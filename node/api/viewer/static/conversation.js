// The conversation as this browser keeps it. Its text is in localStorage, which can be written while
// the page unloads. Its images are too large for that, and are in IndexedDB.

const STORED = "ringlet.v1.chat";
const DRAFT = "ringlet.v1.draft"; // In sessionStorage, so that each tab has its own.
const OWNER = "ringlet.v1.owner"; // In both storages: the name of the key that the page last had.
const IMAGES = "images";
const REPLY_FIELDS = ["role", "model", "text", "reasoning", "firstMs", "speed", "tokens"];

let database;

const settled = (request) => new Promise((resolve, reject) => {
  request.onsuccess = request.oncomplete = () => resolve(request.result);
  request.onerror = request.onabort = () => reject(request.error);
});

async function imageStore(mode) {
  if (!database) {
    const opening = indexedDB.open(STORED);
    opening.onupgradeneeded = () => opening.result.createObjectStore(IMAGES);
    database = settled(opening);
  }
  return (await database).transaction(IMAGES, mode).objectStore(IMAGES);
}

function parsed(text) {
  try {
    return JSON.parse(text) ?? {};
  } catch {
    return {};
  }
}

const withoutData = (images) => images.map(({ id, name }) => ({ id, name }));
const asText = (value) => (typeof value === "string" ? value : "");
const asList = (value) => (Array.isArray(value) ? value.filter(Boolean) : []);

/** The images with their data. One that the browser has dropped is left out. */
async function withData(images) {
  const read = async (image) => ({ ...image, url: await settled((await imageStore("readonly")).get(image.id)) });
  const found = await Promise.all(asList(images).map((image) => read(image).catch(() => ({}))));
  return found.filter(({ url }) => url);
}

/** Store an image's data URL, and return its id. It is returned even if the image could not be stored. */
export function storeImage(url, onError) {
  const id = `${Date.now()}-${Math.random()}`;
  imageStore("readwrite").then((store) => settled(store.put(url, id).transaction)).catch(onError);
  return id;
}

/** Delete the stored images of `turns`. */
export async function deleteImages(turns) {
  const ids = turns.flatMap((turn) => turn.images ?? []).map(({ id }) => id);
  const store = ids.length > 0 && (await imageStore("readwrite").catch(() => null));
  if (store) for (const id of ids) store.delete(id);
}

/** Throws if the browser has no room. A reply that is `streaming` reads as interrupted after a reload. */
export function saveConversation({ model, system, turns }, streaming) {
  const stored = turns.map((turn) => {
    if (turn.role === "user") return { role: "user", text: turn.text, images: withoutData(turn.images) };
    const ending = streaming && turn === turns.at(-1) ? "interrupted" : turn.ending;
    return { ...Object.fromEntries(REPLY_FIELDS.map((field) => [field, turn[field]])), ending };
  });
  localStorage.setItem(STORED, JSON.stringify({ model, system, turns: stored }));
}

export async function loadConversation() {
  const { model, system, turns } = parsed(localStorage.getItem(STORED));
  const restore = async (turn) => turn.role === "user"
    ? { role: "user", text: asText(turn.text), images: await withData(turn.images) }
    : { ...turn, role: "assistant", text: asText(turn.text), reasoning: asText(turn.reasoning) };
  return { model, system: asText(system), turns: await Promise.all(asList(turns).map(restore)) };
}

/** Call `listener` whenever another tab has changed the conversation, with whether it erased it. */
export const onChangeElsewhere = (listener) =>
  addEventListener("storage", ({ key, newValue }) => key === STORED && listener(newValue === null));

/** Record that the page has the key called `name`. Returns whether `storage` was another key's. */
export function changesOwner(storage, name) {
  const previous = storage.getItem(OWNER);
  try {
    if (previous !== name) storage.setItem(OWNER, name);
  } catch {
    storage.removeItem(OWNER); // The browser has no room. The next call tries again.
  }
  return previous !== null && previous !== name;
}

/** Keep the message that is being written. Throws if the browser has no room. */
export const saveDraft = ({ text, images }) => sessionStorage.setItem(DRAFT, JSON.stringify({ text, images: withoutData(images) }));

export async function loadDraft() {
  const { text, images } = parsed(sessionStorage.getItem(DRAFT));
  return { text: asText(text), images: await withData(images) };
}

export async function eraseConversation() {
  localStorage.removeItem(STORED);
  sessionStorage.removeItem(DRAFT);
  await imageStore("readwrite").then((store) => settled(store.clear().transaction)).catch(() => null);
}
