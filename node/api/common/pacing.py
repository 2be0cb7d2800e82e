"""Keeps one key's burst of requests from filling the connections, the event loop or its threads.

It applies only while named keys exist.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler

from inference.core.concurrency import FairSemaphore
from inference.core.failures import Failure, FailureKind
from node.api.common.caller import API_KEYS, CALLER

MAX_REQUESTS_PER_KEY = 768  # Under way on one node. Other keys have the rest of its connections.
MAX_TURN_SECONDS = 0.1  # So that a request that waits, as for a download, does not hold up more.
# A key with this many requests accepted has enough to keep a model busy. It then rests after each
# turn, which leaves most of the event loop's time to the model's steps and to other keys.
BACKLOG, REST_SECONDS = 32, 0.015


class Pacer:
    """Each key's requests under way. They take turns at being parsed and tokenized."""

    def __init__(self) -> None:
        self.requests = Counter[str]()  # By tenant.
        self.accepted = Counter[str]()  # Those of them whose turn has come.
        self.turns = FairSemaphore(each=1)


class TooManyRequests(Failure):
    """A key has its limit of requests under way. The connection is closed, to free it."""

    def __init__(self, name: str) -> None:
        message = (
            f"The key {name!r} has {MAX_REQUESTS_PER_KEY} requests under way on this node, its "
            "limit. Try again when some have ended."
        )
        super().__init__(FailureKind.BUSY, message)


PACER = web.AppKey("pacer", Pacer)
_END_TURN = web.RequestKey[Callable[[], None]]("end_paced_turn")


@web.middleware
async def pace(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Middleware that counts a key's requests, and makes each with a body wait for its turn."""
    if CALLER not in request or not request.app[API_KEYS].are_in_use:
        return await handler(request)
    pacer, caller = request.app[PACER], request[CALLER]
    if pacer.requests[caller.tenant] >= MAX_REQUESTS_PER_KEY:
        raise TooManyRequests(caller.name)
    pacer.requests[caller.tenant] += 1
    try:
        if not request.body_exists:
            return await handler(request)
        async with _paced(request, pacer, caller.tenant):
            return await handler(request)
    finally:
        pacer.requests -= Counter([caller.tenant])


@asynccontextmanager
async def _paced(request: web.Request, pacer: Pacer, tenant: str) -> AsyncIterator[None]:
    """Wait for the key's turn. That ends with `end_paced_turn`, with time, or with the block."""
    await pacer.turns.acquire(tenant)
    pacer.accepted[tenant] += 1
    call_later = asyncio.get_running_loop().call_later
    timer = call_later(MAX_TURN_SECONDS, end_paced_turn, request)

    def end() -> None:
        timer.cancel()
        rest = REST_SECONDS if pacer.accepted[tenant] > BACKLOG else 0
        call_later(rest, pacer.turns.release, tenant)

    request[_END_TURN] = end
    try:
        yield
    finally:
        end_paced_turn(request)
        pacer.accepted -= Counter([tenant])


def end_paced_turn(request: web.Request) -> None:
    """Let the key's next request in."""
    if end := request.pop(_END_TURN, None):
        end()
