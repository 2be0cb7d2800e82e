"""Streams' keep-alives and errors, and the limits on bodies, without a model."""

import asyncio
import json
from contextlib import suppress

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from inference.core.concurrency import FairSemaphore
from inference.core.failures import Failure, FailureKind
from inference.core.outputs import (
    ArgumentsDelta,
    ChoiceFinished,
    FinishReason,
    TextDelta,
    ToolCallFinished,
    ToolCallStarted,
    Usage,
)
from inference.core.request import ToolCall
from node.api.anthropic.messages import Messages
from node.api.common import streaming
from node.api.common.body import MAX_VALUES
from node.api.common.exchange import without_broken_calls
from node.api.common.http import read_json
from node.api.common.uploads import LARGE_BODIES
from node.api.errors import errors_as_json
from node.api.ollama.generation import OllamaChat
from node.api.openai.chat import ChatCompletion
from node.api.openai.response_store import Lookup, ResponseStore
from node.api.openai.responses import Responses

BODY = {"messages": [{"role": "user", "content": "Hi"}], "input": "Hi", "stream": True}
# By route: its exchange, and bytes that mark its keep-alive and the end of its stream.
DIALECTS = {
    "/v1/chat/completions": (ChatCompletion, b'"delta": {}', b"[DONE]"),
    "/v1/responses": (
        lambda body: Responses(body, ResponseStore()),
        b"event: response.in_progress",
        b"response.completed",
    ),
    "/v1/messages": (Messages, b"event: ping", b"message_stop"),
    "/api/chat": (OllamaChat, b'"content": ""', b'"done": true'),
}
BUSY = Failure(FailureKind.BUSY, "Too many wait.")


def serve(path, events, check, data=None):
    """Stream `events` in the dialect of `path`, and pass the client's response to `check`."""

    async def handle(request):
        return await streaming.stream(request, DIALECTS[path][0](await read_json(request)), events)

    async def run():
        app = web.Application(middlewares=[errors_as_json])
        app[LARGE_BODIES] = FairSemaphore(total=1)
        app.router.add_post(path, handle)
        async with TestClient(TestServer(app)) as client:
            await check(await client.post(path, data=data or json.dumps(BODY)))

    asyncio.run(run())


@pytest.mark.parametrize("path", DIALECTS)
@pytest.mark.parametrize("fails", [False, True])
def test_a_quiet_stream_is_kept_alive(monkeypatch, path, fails):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.01)
    (_, keep_alive, end), loaded = DIALECTS[path], asyncio.Event()

    async def events():
        await loaded.wait()
        if fails:
            raise BUSY
        for event in (
            TextDelta(0, "Hello"),
            ChoiceFinished(0, FinishReason.STOP),
            Usage(1, 1, 0, 0, 0),
        ):
            yield event

    async def check(response):
        seen = 0
        while seen < 3:
            seen += keep_alive in await response.content.readline()
        loaded.set()
        remainder = await response.content.read()
        assert (
            b"Too many wait." in remainder
            if fails
            else (b"Hello" in remainder and end in remainder)
        )

    serve(path, events(), check)


@pytest.mark.parametrize("path", DIALECTS)
def test_an_early_refusal_has_its_own_status(path):
    async def events():
        raise BUSY
        yield

    async def check(response):
        error = (await response.json())["error"]
        assert (response.status, response.headers["Retry-After"]) == (429, "2")
        assert error == BUSY.message if "api" in path else error["type"] == "rate_limit_error"

    serve(path, events(), check)


@pytest.mark.parametrize(
    ("field", "value", "status", "named"),
    [
        ("x", "[" * 128 + "]" * 128, 400, "128 deep"),
        ("x", "[" + "0," * MAX_VALUES + "0]", 413, "commas"),
        ("stop", json.dumps(["a"] * 65), 400, "stop"),
        ("tools", json.dumps([{}] * 1025), 400, "tools"),
        ("tool_choice", '"required"', 400, "tool_choice"),
    ],
    ids=["depth", "values", "stops", "tools", "no tools"],
)
def test_a_body_over_a_limit_is_refused(field, value, status, named):
    async def check(response):
        assert response.status == status and named in await response.text()

    serve("/v1/chat/completions", None, check, f'{json.dumps(BODY)[:-1]}, "{field}": {value}}}')


@pytest.mark.parametrize("bounds", [{"max_responses": 2}, {"max_bytes": 2500}])
def test_the_least_recently_used_response_is_evicted(bounds):
    store = ResponseStore(**bounds)
    for name in "abc":
        assert store.put({"id": name, "output": []}, ["x" * 1000])
        store.find(Lookup("get", ("a",)))
    store.find(Lookup("get", ("c",)))
    with pytest.raises(Failure, match="'b'"):
        store.find(Lookup("get", ("b",)))


def test_a_response_too_large_to_store_says_so_and_evicts_nothing():
    store, events = ResponseStore(max_bytes=2500), [TextDelta(0, "Hello"), Usage(1, 1, 0, 0, 0)]
    small, large = (Responses({"input": "x" * n}, store).full_reply(events) for n in (1, 2500))
    assert (small["store"], large["store"]) == (True, False)
    assert list(map(json.loads, store.find(Lookup("get", (small["id"],))))) == [small]
    with pytest.raises(Failure, match=large["id"]):
        store.find(Lookup("get", (large["id"],)))


ARGUMENTS = ["{", '"inp', 'ut": "a\\n', '\\"b\\""', "}"]
CALL = [ToolCallStarted(0, "call_1", "f"), *(ArgumentsDelta(0, text) for text in ARGUMENTS)]
WHOLE = [*CALL, ToolCallFinished(0, ToolCall("call_1", "f", {"input": 'a\n"b"'}))]
# By dialect: its route and tools, the path of a delta's text, and that of the text in a reply.
CALLS = {
    "chat": (
        "/v1/chat/completions",
        [{"function": {"name": "f"}}],
        "choices.0.delta.tool_calls.0.function.arguments",
        "choices.0.message.tool_calls.0.function.arguments",
    ),
    "chat, custom": (
        "/v1/chat/completions",
        [{"type": "custom", "custom": {"name": "f"}}],
        "choices.0.delta.tool_calls.0.custom.input",
        "choices.0.message.tool_calls.0.custom.input",
    ),
    "responses": ("/v1/responses", [{"name": "f"}], "delta", "output.0.arguments"),
    "responses, custom": (
        "/v1/responses",
        [{"type": "custom", "name": "f"}],
        "delta",
        "output.0.input",
    ),
    "messages": ("/v1/messages", [{"name": "f"}], "delta.partial_json", "content.0.input"),
}


def at(path, value):
    with suppress(LookupError, TypeError):
        for step in path.split("."):
            value = value[int(step) if step.isdigit() else step]
        return value


def data_of(frames):
    return [json.loads(line[6:]) for line in frames.splitlines() if line.startswith("data: {")]


@pytest.mark.parametrize("dialect", CALLS)
def test_arguments_stream_and_a_cut_call_is_not_whole(dialect):
    route, tools, in_delta, in_reply = CALLS[dialect]

    def both_ways(events, finish):
        events = [*events, ChoiceFinished(0, finish), Usage(1, 1, 0, 0, 0)]
        streamed, whole = (DIALECTS[route][0](BODY | {"tools": tools}) for _ in range(2))
        frames = data_of("".join(map(streamed.frames, events)))
        return frames, at(in_reply, whole.full_reply(without_broken_calls(events)))

    frames, whole = both_ways(WHOLE, FinishReason.CALLS)
    deltas = list(filter(None, (at(in_delta, frame) for frame in frames)))
    assert deltas == (["a\n", '"b"'] if "custom" in dialect else ARGUMENTS)
    assert "".join(deltas) == (json.dumps(whole) if dialect == "messages" else whole)
    frames, whole = both_ways(CALL[:-1], FinishReason.LENGTH)
    assert whole is None and "completed" not in json.dumps(frames)
    assert {"length", "max_tokens", "max_output_tokens"} & set(json.dumps(frames).split('"'))
    is_done = any(frame.get("type") == "response.output_item.done" for frame in frames)
    assert is_done == (dialect == "responses")  # Whose arguments are not JSON.


def test_a_keep_alive_carries_the_open_item_as_far_as_it_is_written():
    exchange = DIALECTS["/v1/responses"][0](BODY)
    for events, path, expected in (
        ([TextDelta(0, "He"), TextDelta(0, "llo")], "0.content.0.text", "Hello"),
        (CALL[:3], "1.arguments", '{"inp'),
    ):
        assert all(map(exchange.frames, events))
        assert at(f"response.output.{path}", *data_of(exchange.keep_alive())) == expected


def test_a_stream_that_holds_arguments_back_is_kept_alive(monkeypatch):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.02)
    is_alive = asyncio.Event()

    async def events():
        while not is_alive.is_set():
            yield CALL[1]

    async def check(response):
        assert b'"done": false' in await response.content.readline()
        is_alive.set()

    serve("/api/chat", events(), check)


def test_ollama_numbers_the_calls_of_a_reply():
    events = [*WHOLE, *WHOLE, ChoiceFinished(0, FinishReason.CALLS), Usage(1, 1, 0, 0, 0)]
    lines = "".join(map(OllamaChat(BODY).frames, events)).splitlines()
    for objects in (map(json.loads, lines), [OllamaChat(BODY).full_reply(events)]):
        calls = [call for each in objects for call in each["message"].get("tool_calls", [])]
        assert [call["function"]["index"] for call in calls] == [0, 1]
