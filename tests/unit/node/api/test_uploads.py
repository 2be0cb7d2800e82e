"""Large bodies take turns, small ones never wait, and a stalled upload is refused."""

import asyncio
import gc
import gzip
import json
import weakref
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from inference.core.concurrency import FairSemaphore
from inference.core.failures import Failure, FailureKind
from node.api.common import image_urls, uploads
from node.api.common.body import parse_json
from node.api.common.handler import read_with_images
from node.api.common.http import SERVICES, read_json
from node.api.errors import errors_as_json

LARGE = json.dumps({"text": "a" * 2000}).encode()


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(uploads, "SMALL_BODY_BYTES", 1000)
    monkeypatch.setattr(uploads, "MAX_BODY_BYTES", 10_000)


async def echo(request):
    return web.json_response(await read_json(request))


async def image(request):
    return web.Response(body=bytes(600))


@asynccontextmanager
async def serving(handler=echo):
    """A client of a server that holds one large body at a time."""
    app = web.Application(middlewares=[errors_as_json, uploads.release_large_body])
    app[uploads.LARGE_BODIES] = FairSemaphore(total=1)
    app[uploads.HELD_INPUTS] = uploads.HeldInputs()
    app[SERVICES] = SimpleNamespace(config=SimpleNamespace(allow_image_urls=True))
    app.router.add_post("/", handler)
    app.router.add_get("/image", image)
    async with asyncio.timeout(60), TestClient(TestServer(app)) as client:
        yield client


async def chunked(body):
    yield body


ENCODINGS = {
    "plain": lambda body: {"data": body},
    "chunked": lambda body: {"data": chunked(body)},
    "gzip": lambda body: {"data": gzip.compress(body), "headers": {"Content-Encoding": "gzip"}},
}


@pytest.mark.parametrize("encode", ENCODINGS.values(), ids=ENCODINGS)
def test_only_a_large_body_waits_for_its_turn(monkeypatch, encode):
    async def scenario():
        async with serving() as client:

            async def status(body):
                return (await client.post("/", **encode(body))).status

            async with client.app[uploads.LARGE_BODIES].turn():
                waiting = asyncio.create_task(status(LARGE))
                assert await asyncio.gather(*(status(b"{}") for _ in range(20))) == [200] * 20
                assert not waiting.done()
            assert await waiting == 200
            assert [await status(LARGE * 9), await status(LARGE[:-1])] == [413, 400]
            assert not client.app[uploads.LARGE_BODIES].locked()
            monkeypatch.setattr(uploads, "MAX_WAIT_SECONDS", 0.01)
            async with client.app[uploads.LARGE_BODIES].turn():
                assert await status(LARGE) == 429

    asyncio.run(scenario())


def test_images_by_url_take_a_turn_once_they_are_large(monkeypatch):
    monkeypatch.setattr(image_urls, "TIMEOUT_SECONDS", 0.5)

    async def inlined(request):
        return web.json_response(await read_with_images(request))

    async def scenario():
        async with serving(inlined) as client:
            link = {"type": "image_url", "image_url": str(client.make_url("/image"))}

            async def ask(count, *later):
                messages = [{"role": "user", "content": [link] * count}, *later]
                response = await client.post("/", json={"messages": messages})
                return response.status, (await response.text()).count("base64")

            async with client.app[uploads.LARGE_BODIES].turn():
                waiting = asyncio.create_task(ask(2))
                assert await ask(1) == (200, 1)
                await asyncio.sleep(image_urls.TIMEOUT_SECONDS)  # Waiting does not use it up.
                assert not waiting.done()
            assert await waiting == (200, 2)
            monkeypatch.setattr(uploads, "MAX_WAIT_SECONDS", 0.01)
            async with client.app[
                uploads.LARGE_BODIES
            ].turn():  # Old images are not dropped for this.
                assert await ask(2, {"role": "assistant"}, {"role": "user"}) == (429, 0)

    asyncio.run(scenario())


@pytest.mark.parametrize("read", [uploads.read_body, uploads.read_form])
@pytest.mark.parametrize("length", [100, 5000])
def test_a_stalled_upload_is_refused_and_gives_up_its_turn(monkeypatch, read, length):
    monkeypatch.setattr(uploads, "STALL_SECONDS", 0.01)

    async def scenario():
        async with serving(read) as client:
            reader, writer = await asyncio.open_connection(client.host, client.port)
            writer.write(
                f"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: {length}\r\n"
                "Content-Type: multipart/form-data; boundary=b\r\n\r\n--b".encode()
            )
            head = await reader.readuntil(b"\r\n\r\n")
            assert b" 408 " in head and b"Connection: close" in head
            assert not client.app[uploads.LARGE_BODIES].locked()
            writer.close()

    asyncio.run(scenario())


def test_inputs_that_are_kept_share_one_limit(monkeypatch):
    monkeypatch.setattr(uploads, "MAX_HELD_BYTES", 2 * len(LARGE))
    accepted, finish = asyncio.Queue(), asyncio.Event()

    async def job(request):
        body = await read_json(request)
        uploads.hold_input(request, body.get("decoded", 0))
        if body:
            accepted.put_nowait(None)
            await finish.wait()
        return web.json_response({})

    async def scenario():
        async with serving(job) as client:

            async def status(body):
                return (await client.post("/", data=body)).status

            running = asyncio.gather(status(LARGE), status(LARGE))
            await accepted.get(), await accepted.get()
            assert [await status(LARGE), await status(b"{}")] == [429, 200]
            finish.set()
            assert await running == [200, 200]
            assert await status(b'{"decoded": 1000000, ' + LARGE[1:]) == 200  # Alone, any size.
            assert client.app[uploads.HELD_INPUTS].size == 0

    asyncio.run(scenario())


def test_a_refused_body_is_freed_without_the_cycle_collector():
    class Parsed(dict):
        pass

    held = []

    async def refuse(request):
        parsed = Parsed(await read_json(request))
        held.append(weakref.ref(parsed))
        raise Failure(FailureKind.CONTEXT_LENGTH_EXCEEDED, "Too long.")

    async def scenario():
        async with serving(refuse) as client:
            assert (await client.post("/", data=LARGE)).status == 400
            assert held[0]() is None

    gc.disable()
    try:
        asyncio.run(scenario())
    finally:
        gc.enable()


def test_lone_surrogates_are_replaced_at_any_depth():
    body = rb'{"\ud83c": [{"a": "\udfb2 \ud83c\udfb2"}, "\ufeffb", 1, null]}'
    assert parse_json(body) == {"\ufffd": [{"a": "\ufffd 🎲"}, "\ufeffb", 1, None]}
