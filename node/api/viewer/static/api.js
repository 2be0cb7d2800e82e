// The node's HTTP API. Streams are read with fetch, since EventSource cannot send a key.

const STORED_KEY = "ringlet.v1.key";

export const key = {
  get: () => localStorage.getItem(STORED_KEY),
  set: (value) => localStorage.setItem(STORED_KEY, value),
  forget: () => localStorage.removeItem(STORED_KEY),
  onChangeElsewhere: (listener) => addEventListener("storage", (event) => event.key === STORED_KEY && listener()),
};

/** An error that the node reported, as opposed to a broken connection. */
export class ApiError extends Error {
  constructor({ message, param, code }, status) {
    super(message);
    Object.assign(this, { param, code, status });
  }
}

export const explain = (error) =>
  error instanceof ApiError ? error.message : "The connection to this node broke. Try again once it is back.";

/** The response, unless it is an error. `options` are those of `fetch`. */
export async function request(path, body, options = {}) {
  // A header holds bytes, and the node reads them as UTF-8.
  const bearer = String.fromCharCode(...new TextEncoder().encode(key.get() ?? ""));
  const headers = { "Content-Type": "application/json", ...(bearer && { Authorization: `Bearer ${bearer}` }), ...options.headers };
  const response = await fetch(path, { method: body ? "POST" : "GET", body: JSON.stringify(body), ...options, headers });
  if (!response.ok) throw new ApiError((await response.json()).error, response.status);
  return response;
}

/** GET `path`, or POST `body` to it, and return the reply's JSON. */
export const fetchJson = async (path, body) => (await request(path, body)).json();

/** The JSON of each server-sent event. */
export async function* events(path, body, signal) {
  const response = await request(path, body, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (partialLine + read.value).split("\n");
    partialLine = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ApiError(event.error);
      yield event;
    }
  }
}
