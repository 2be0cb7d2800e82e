// The checks that check_javascript.py runs. Its arguments are a node's URL and the other node's pid.

import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";

import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import Anthropic from "@anthropic-ai/sdk";
import { zodOutputFormat } from "@anthropic-ai/sdk/helpers/zod";
import * as ai from "ai";
import { Ollama } from "ollama";
import OpenAI from "openai";
import { zodResponseFormat, zodTextFormat } from "openai/helpers/zod";
import { z } from "zod";

const [url, otherPid] = process.argv.slice(2);
const model = "chat";
const PAUSE_MS = 6000; // Longer than a node waits before it sends a keep-alive.

// As in tests/support/scripted_models.py.
const say = (...replies) => `say:${replies.map((reply) => Buffer.from(reply).toString("hex"))};`;
const call = (note) => `<tool_call>\n${JSON.stringify({ name: "save", arguments: { note } })}\n</tool_call>`;
const user = (content) => [{ role: "user", content }];

const Note = z.object({ note: z.string() });
const SAVE = { name: "save", description: "Save a note", parameters: z.toJSONSchema(Note) };
const TOOLS = [{ type: "function", function: SAVE }];
const Pet = z.object({ tame: z.boolean() });
const PET = user("Describe a pet.");
const TEXTS = ["one", "another"];

const v1 = { baseURL: `${url}/v1`, apiKey: "none" };
const openai = new OpenAI({ ...v1, maxRetries: 0 });
const anthropic = new Anthropic({ baseURL: url, apiKey: "none", maxRetries: 0 });
const ollama = new Ollama({ host: url });

// Each client has:
// - turn(messages, on): streams one reply, and calls on(kind, text) for each delta. It returns the
//   reply's text and calls as the SDK assembled them, and the messages that answer those calls.
// - whole(messages): the text of a reply that is not streamed.
// - pet(): a structured reply.
// - embed(): the vectors of TEXTS, if it has embeddings.
// - lacks: the kinds of delta that the client or its API has no place for.
const CLIENTS = {
  "openai, chat": {
    async turn(messages, on) {
      const stream = openai.chat.completions.stream({ model, messages, tools: TOOLS });
      stream.on("chunk", (chunk) => on("reasoning", chunk.choices[0]?.delta.reasoning_content));
      stream.on("content.delta", (event) => on("text", event.delta));
      stream.on("tool_calls.function.arguments.delta", (event) => on("arguments", event.arguments_delta));
      const message = await stream.finalMessage();
      const calls = message.tool_calls ?? [];
      return {
        text: message.content,
        calls: calls.map((each) => JSON.parse(each.function.arguments)),
        next: [message, ...calls.map(({ id }) => ({ role: "tool", tool_call_id: id, content: "Done" }))],
      };
    },
    whole: async (messages) => (await openai.chat.completions.create({ model, messages })).choices[0].message.content,
    async pet() {
      const response_format = zodResponseFormat(Pet, "pet");
      return (await openai.chat.completions.parse({ model, messages: PET, response_format })).choices[0].message.parsed;
    },
    async embed() {
      return (await openai.embeddings.create({ model: "embedding", input: TEXTS })).data.map((each) => each.embedding);
    },
  },

  "openai, responses": {
    async turn(input, on) {
      const stream = openai.responses.stream({ model, input, tools: [{ type: "function", ...SAVE }] });
      stream.on("response.reasoning_text.delta", (event) => on("reasoning", event.delta));
      stream.on("response.output_text.delta", (event) => on("text", event.delta));
      stream.on("response.function_call_arguments.delta", (event) => on("arguments", event.delta));
      stream.on("response.in_progress", (event) => on("keptOpen", event.response.output.at(-1)?.type));
      const { output, output_text } = await stream.finalResponse();
      const calls = output.filter((item) => item.type === "function_call");
      return {
        text: output_text,
        calls: calls.map((each) => JSON.parse(each.arguments)),
        next: [...output, ...calls.map(({ call_id }) => ({ type: "function_call_output", call_id, output: "Done" }))],
      };
    },
    whole: async (input) => (await openai.responses.create({ model, input })).output_text,
    async pet() {
      const text = { format: zodTextFormat(Pet, "pet") };
      return (await openai.responses.parse({ model, input: PET, text })).output_parsed;
    },
  },

  "@anthropic-ai/sdk": {
    async turn(messages, on) {
      const tools = [{ name: SAVE.name, input_schema: SAVE.parameters }];
      const thinking = { type: "enabled", budget_tokens: 2000 };
      const stream = anthropic.messages.stream({ model, messages, tools, thinking, max_tokens: 4000 });
      stream.on("thinking", (delta) => on("reasoning", delta));
      stream.on("text", (delta) => on("text", delta));
      stream.on("inputJson", (delta) => on("arguments", delta));
      const { content } = await stream.finalMessage();
      const calls = content.filter((block) => block.type === "tool_use");
      const results = calls.map(({ id }) => ({ type: "tool_result", tool_use_id: id, content: "Done" }));
      return {
        text: content.map((block) => block.text ?? "").join(""),
        calls: calls.map((each) => each.input),
        next: [{ role: "assistant", content }, ...user(results)],
      };
    },
    whole: async (messages) => (await anthropic.messages.create({ model, messages, max_tokens: 4000 })).content[0].text,
    async pet() {
      const output_config = { format: zodOutputFormat(Pet) };
      const reply = await anthropic.messages.parse({ model, messages: PET, max_tokens: 4000, output_config });
      return reply.parsed_output;
    },
  },

  ollama: {
    lacks: ["arguments"],
    async turn(messages, on) {
      const reply = { role: "assistant", content: "", tool_calls: [] };
      for await (const { message } of await ollama.chat({ model, messages, tools: TOOLS, think: true, stream: true })) {
        on("reasoning", message.thinking);
        on("text", message.content);
        reply.content += message.content;
        reply.tool_calls.push(...(message.tool_calls ?? []));
      }
      return {
        text: reply.content,
        calls: reply.tool_calls.map((each) => each.function.arguments),
        next: [reply, ...reply.tool_calls.map(() => ({ role: "tool", tool_name: "save", content: "Done" }))],
      };
    },
    whole: async (messages) => (await ollama.chat({ model, messages })).message.content,
    async pet() {
      return JSON.parse((await ollama.chat({ model, messages: PET, format: z.toJSONSchema(Pet) })).message.content);
    },
    embed: async () => (await ollama.embed({ model: "embedding", input: TEXTS })).embeddings,
  },
};

function vercel(model, { embedder, lacks, providerOptions } = {}) {
  const common = { model, maxRetries: 0, maxOutputTokens: 4000 };
  const kinds = { "reasoning-delta": "reasoning", "text-delta": "text", "tool-input-delta": "arguments" };
  const tools = { save: ai.tool({ inputSchema: Note, execute: async () => "Done" }) };
  return {
    lacks,
    async turn(messages, on) {
      const result = ai.streamText({ ...common, messages, tools, providerOptions, onError() {} });
      for await (const part of result.fullStream) {
        if (part.type === "error" || part.type === "tool-error") throw part.error;
        if (part.type in kinds) on(kinds[part.type], part.text ?? part.delta);
      }
      const calls = (await result.toolCalls).map((each) => each.input);
      return { text: await result.text, calls, next: (await result.response).messages };
    },
    whole: async (messages) => (await ai.generateText({ ...common, messages })).text,
    async pet() {
      const output = ai.Output.object({ schema: Pet });
      return (await ai.generateText({ ...common, messages: PET, output })).output;
    },
    embed: embedder && (async () => (await ai.embedMany({ model: embedder, values: TEXTS, maxRetries: 0 })).embeddings),
  };
}

const viaOpenAI = createOpenAI(v1);
const compatible = createOpenAICompatible({ ...v1, name: "ringlet", supportsStructuredOutputs: true });
Object.assign(CLIENTS, {
  "ai, openai responses": vercel(viaOpenAI(model), { embedder: viaOpenAI.embeddingModel("embedding"), lacks: ["reasoning"] }),
  "ai, openai chat": vercel(viaOpenAI.chat(model), { lacks: ["reasoning"] }),
  "ai, openai-compatible": vercel(compatible(model), { embedder: compatible.embeddingModel("embedding") }),
  "ai, anthropic": vercel(createAnthropic(v1)(model), {
    providerOptions: { anthropic: { thinking: { type: "enabled", budgetTokens: 2000 } } },
  }),
});

/** One streamed turn, with its deltas by kind. `onDelta` is told the kind of each. */
async function streamed(client, messages, onDelta = () => {}) {
  const deltas = { reasoning: [], text: [], arguments: [], keptOpen: [] };
  const reply = await client.turn(messages, (kind, text) => {
    if (!text) return;
    deltas[kind].push(text);
    onDelta(kind);
  });
  return { ...reply, deltas };
}

function assertDeltas(client, { deltas }, kind, expected) {
  if (client.lacks?.includes(kind)) return;
  assert.equal(deltas[kind].join("").replaceAll(/\s/g, ""), expected.replaceAll(/\s/g, ""), `${kind}: ${deltas[kind]}`);
  assert.ok(deltas[kind].length > 2, `${kind} came in ${deltas[kind].length} deltas`);
}

const CHECKS = {
  async text(client) {
    assert.equal(await client.whole(user(say("Héllo 🎲."))), "Héllo 🎲.");
  },
  async "streamed text and reasoning"(client) {
    const reply = await streamed(client, user(say("<think>Let me see.</think>Héllo 🎲.")));
    assert.equal(reply.text, "Héllo 🎲.");
    assertDeltas(client, reply, "text", "Héllo 🎲.");
    assertDeltas(client, reply, "reasoning", "Let me see.");
  },
  async "two streamed calls, and their results"(client) {
    const notes = [{ note: 'a "quoted"\nline' }, { note: "🎲" }];
    const messages = user(say(`<think>Two.</think>Saving.${notes.map(({ note }) => call(note)).join("\n")}`, "Saved."));
    const reply = await streamed(client, messages);
    assert.deepEqual(reply.calls, notes);
    assertDeltas(client, reply, "arguments", notes.map((each) => JSON.stringify(each)).join(""));
    assert.equal((await streamed(client, [...messages, ...reply.next])).text, "Saved.");
  },
  async "structured output"(client) {
    Pet.strict().parse(await client.pet());
  },
  async embeddings(client) {
    const body = JSON.stringify({ model: "embedding", input: TEXTS });
    const { data } = await (await fetch(`${url}/v1/embeddings`, { method: "POST", body })).json();
    const vectors = await client.embed();
    assert.equal(vectors.length, TEXTS.length);
    vectors.forEach((vector, index) => assert.ok(ai.cosineSimilarity([...vector], data[index].embedding) > 0.9999));
  },
};

async function report(name, check) {
  try {
    await check();
    console.log(`passed  ${name}`);
  } catch (error) {
    process.exitCode = 1;
    console.log(`FAILED  ${name}\n${String(error.stack ?? JSON.stringify(error)).slice(0, 1200)}`);
  }
}

/** Pause the other node in the middle of many replies at once, so that each gets a keep-alive. */
async function checkKeepAlives() {
  const long = "word ".repeat(30).trim();
  const scripts = { text: long, reasoning: `<think>${long}</think>Done.`, arguments: call(long) };
  const expected = { text: long, reasoning: long, arguments: JSON.stringify({ note: long }) };
  const items = { text: "message", reasoning: "reasoning", arguments: "function_call" };
  const cases = Object.keys(CLIENTS).map((name) => [name, "text"]);
  cases.push(["openai, responses", "reasoning"], ["openai, responses", "arguments"]);
  let hasResumed = false;
  const checks = [];
  const begun = cases.map(([name, kind]) => new Promise((begin) => {
    const check = report(`${name}: a keep-alive amid ${kind}`, async () => {
      const reply = await streamed(CLIENTS[name], user(say(scripts[kind])), (seen) => seen === kind && begin());
      assert.ok(hasResumed, "The reply ended before the pause.");
      assertDeltas(CLIENTS[name], reply, kind, expected[kind]);
      if (kind === "text") assert.equal(reply.text, long);
      if (name === "openai, responses") assert.ok(reply.deltas.keptOpen.includes(items[kind]), "No keep-alive came.");
    });
    checks.push(check.then(begin));
  }));
  await Promise.all(begun);
  process.kill(Number(otherPid), "SIGSTOP");
  await sleep(PAUSE_MS);
  process.kill(Number(otherPid), "SIGCONT");
  hasResumed = true;
  await Promise.all(checks);
}

console.log("Node.js", process.version);
const running = Object.entries(CHECKS).flatMap(([what, check]) => {
  const clients = Object.entries(CLIENTS).filter(([, client]) => what !== "embeddings" || client.embed);
  return clients.map(([name, client]) => report(`${name}: ${what}`, () => check(client)));
});
await Promise.all(running);
await checkKeepAlives();
