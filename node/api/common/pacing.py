"""Keeps one key's burst of requests from filling the connections, the event loop or its threads.

It applies only while named keys exist.
"""

import asyncio
from collections import Counter
from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from inference.core.concurrency import FairSemaphore
from inference.core.failures import Failure, FailureKind
from node.api.common.caller import API_KEYS, CALLER

MAX_REQUESTS_PER_KEY = 768  # Under way on one node. Other keys have the rest of its connections.
MAX_TURN_SECONDS = 0.1  # So that a request that waits, as for a download, does not hold up more.


class Pacer:
    """Each key's requests under way. They take turns at being parsed and tokenized."""

    def __init__(self) -> None:
        self.requests = Counter[str]()  # By tenant.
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
        if request.body_exists:
            await _take_turn(request, pacer.turns, caller.tenant)
        return await handler(request)
    finally:
        end_paced_turn(request)
        pacer.requests -= Counter([caller.tenant])


async def _take_turn(request: web.Request, turns: FairSemaphore, tenant: str) -> None:
    await turns.acquire(tenant)
    timer = asyncio.get_running_loop().call_later(MAX_TURN_SECONDS, end_paced_turn, request)

    def end() -> None:
        timer.cancel()
        turns.release(tenant)

    request[_END_TURN] = end


def end_paced_turn(request: web.Request) -> None:
    """Let the key's next request in."""
    if end := request.pop(_END_TURN, None):
        end()
