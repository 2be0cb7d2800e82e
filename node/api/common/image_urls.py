"""Fetching the images that a request names by URL. Only --allow-image-urls turns this on."""

import asyncio
import base64
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import aiohttp

from inference.core.failures import Failure, FailureKind
from node.api.common.body import Json
from node.api.common.content import newest_user_messages

MAX_BYTES = 64 * 2**20  # For all of a request's images.
MAX_URLS = 64
TIMEOUT_SECONDS = 20  # For each image, not counting a wait for room.

# Takes the bytes that a request has fetched so far, and returns once it may hold them.
MakeRoom = Callable[[int], Awaitable[None]]


async def inline_images(body: Json, make_room: MakeRoom) -> None:
    """Rewrite `body` in place, as if the client had sent its images inline.

    Only an image in the user's newest messages fails the request. An older one stays a URL if it
    cannot be fetched or is past a limit, and the model is told that it cannot see it.
    """
    entries = body.get("messages") or body.get("input")
    entries = entries if isinstance(entries, list) else []
    newest = set(newest_user_messages(list(map(_role, entries))))
    linked = [
        (part, url, index in newest)
        for index in reversed(range(len(entries)))
        for part, url in _parts_with_urls(entries[index])
    ]
    if any(is_new for _, _, is_new in linked[MAX_URLS:]):
        raise Failure(
            FailureKind.TOO_LARGE, f"A request may name {MAX_URLS} images by URL.", "messages"
        )
    fetched = 0
    for part, url, is_new in linked[:MAX_URLS]:
        try:
            data = await _fetch(url, fetched, make_room)
        except Failure as failure:
            if is_new or failure.kind is FailureKind.BUSY:
                raise
            if failure.kind is FailureKind.TOO_LARGE:
                return
            continue
        fetched += len(data)
        encoded = base64.b64encode(data).decode()
        inline = f"data:image/*;base64,{encoded}"
        if part.get("type") == "image":
            part["source"] = {"type": "base64", "media_type": "image/*", "data": encoded}
        else:
            part["image_url"] = {"url": inline} if isinstance(part["image_url"], dict) else inline


def _role(entry: Any) -> object:
    """The role of a message or an item, in any dialect. Anthropic's tool results are a user's."""
    match entry:
        case {"type": "function_call" | "custom_tool_call" | "reasoning"}:
            return "assistant"
        case {"content": [{"type": "tool_result"}, *_]} | {"output": _}:
            return "tool"
    return entry.get("role", "user") if isinstance(entry, dict) else None


def _parts_with_urls(tree: Any) -> Iterator[tuple[Json, str]]:
    """Each content part, in any dialect, that names an image by an http(s) URL, with that URL."""
    if isinstance(tree, list):
        for branch in tree:
            yield from _parts_with_urls(branch)
    elif isinstance(tree, dict):
        given = tree.get("source" if tree.get("type") == "image" else "image_url")
        url = given.get("url") if isinstance(given, dict) else given
        if isinstance(url, str) and url.startswith(("http://", "https://")):
            yield tree, url
        yield from _parts_with_urls(tree.get("content") or tree.get("output"))


async def _fetch(url: str, fetched: int, make_room: MakeRoom) -> bytearray:
    """One image, for a request whose other images have come to `fetched` bytes."""
    data, clock = bytearray(), asyncio.get_running_loop().time
    deadline = clock() + TIMEOUT_SECONDS
    try:
        async with (
            asyncio.timeout_at(deadline) as limit,
            aiohttp.ClientSession() as session,
            session.get(url, raise_for_status=True) as response,
        ):
            async for chunk in response.content.iter_any():
                data += chunk
                if fetched + len(data) > MAX_BYTES:
                    message = f"A request's images may come to {MAX_BYTES // 2**20} MiB."
                    raise Failure(FailureKind.TOO_LARGE, message, "messages")
                limit.reschedule(None)
                began = clock()
                await make_room(fetched + len(data))
                limit.reschedule(deadline := deadline + clock() - began)
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        message = f"The image at {url[:200]!r} cannot be fetched: {str(error) or 'it timed out'}."
        raise Failure(FailureKind.INVALID_IMAGE, message, "messages") from error
    return data
