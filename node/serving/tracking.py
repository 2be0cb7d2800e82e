"""Follows each request of this node's clients, so that any node can list it or cancel it."""

import asyncio
import secrets
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, fields
from itertools import count, islice

from inference.core.concurrency import together, within
from inference.core.failures import Failure, FailureKind, as_failure
from inference.core.outputs import EngineOutput, PrefillProgress
from node.cluster.events import awaited_nodes, listed
from node.cluster.messages import Phase
from node.cluster.requests import (
    CANCEL_REQUEST,
    LIST_REQUESTS,
    KeyUsage,
    PromptProgress,
    RequestState,
    RequestStatus,
    RequestSummary,
    RequestTimes,
    summed,
)
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView

RECENT_REQUESTS = 100  # Those that have ended, kept on each node.
PUBLISHED_ACTIVE, PUBLISHED_RECENT = 8, 4  # How many of each a heartbeat carries.
PUBLISH_SECONDS = 0.5
ANSWER_SECONDS = 3.0  # How long a peer may take to list or cancel requests.

_COUNTED_AS = {
    RequestState.LOADING: "loading",
    RequestState.QUEUED: "queued",
    RequestState.WAITING: "queued",
    RequestState.READING: "reading",
    RequestState.RUNNING: "writing",
}


@dataclass
class TrackedSequence:
    """One attempt at a sequence or a job, from when it is sent to a head."""

    state: RequestState = RequestState.QUEUED
    prefill: PrefillProgress | None = None
    reading_since: float = 0.0
    share_at_start: float = 0.0  # A shared prefill is first reported when part of it is done.
    reported_at: float = 0.0  # When `prefill` came.

    def seconds_left(self, now: float) -> float | None:
        """The time that the rest of its prompt will take, at the pace so far."""
        share = self.prefill.share_of_work if self.prefill else 0.0
        if (timed := share - self.share_at_start) <= 0:
            return None
        left_then = (self.reported_at - self.reading_since) * (1 - share) / timed
        return max(0.0, left_then - (now - self.reported_at))


class TrackedRequest:
    """One request's state, token counts and times. It is as far on as its furthest sequence."""

    def __init__(self, view: ClusterView, model: str, client: str, tenant: str) -> None:
        self.tenant = tenant
        self._why_cancelled = ""
        self.id, self._model, self._client = secrets.token_hex(4), model, client
        self.prompt_tokens = self.cached_tokens = self.completion_tokens = 0
        self._view, self._clock = view, asyncio.get_running_loop().time
        self._started, self._since = time.time(), self._clock()
        self._sequences: dict[object, TrackedSequence] = {}
        self._seconds = {each.name: 0.0 for each in fields(RequestTimes)}
        self._last_attempt_finished = False
        self._cancel_scopes = set[asyncio.Timeout]()
        self._state, self._detail = self._current_state()

    @asynccontextmanager
    async def attempt(
        self, state: RequestState = RequestState.QUEUED
    ) -> AsyncIterator[TrackedSequence]:
        """Count a sequence or a job for as long as a head has it."""
        self._sequences[key := object()] = sequence = TrackedSequence(state)
        self._advance()
        self._last_attempt_finished = False
        try:
            yield sequence
            self._last_attempt_finished = True
        finally:
            del self._sequences[key]
            self._advance()

    def observe(self, sequence: TrackedSequence, output: EngineOutput) -> None:
        """Note an output from the head. Most are one more token, and change nothing."""
        before = sequence.state
        if prefill := output.prefill:
            sequence.state, sequence.prefill = RequestState.READING, prefill
            sequence.reported_at = self._clock()
            if before is not RequestState.READING or not prefill.share_of_work:
                sequence.reading_since = sequence.reported_at
                sequence.share_at_start = prefill.share_of_work
        if output.tokens:
            sequence.state = RequestState.RUNNING
        if sequence.state is not before:
            self._advance()

    @asynccontextmanager
    async def cancellable(self) -> AsyncIterator[None]:
        """Have `cancel` interrupt the block with a Failure. The block must not hold a `yield`."""
        if self._state is not RequestState.CANCELLED:
            try:
                async with asyncio.timeout(None) as scope:
                    self._cancel_scopes.add(scope)
                    try:
                        yield
                    finally:
                        self._cancel_scopes.remove(scope)
                return
            except TimeoutError:
                if not scope.expired():
                    raise
        raise Failure(FailureKind.CANCELLED, f"This request was cancelled, {self._why_cancelled}.")

    @property
    def has_ended(self) -> bool:
        return self._state.has_ended

    def usage(self) -> KeyUsage:
        tokens = self.prompt_tokens, self.cached_tokens, self.completion_tokens
        return KeyUsage(1, int(not self.has_ended), *tokens)

    def cancel(self, why: str = "with `node cancel` or in the viewer") -> None:
        if not self.has_ended:
            self._why_cancelled = why
            self.end(RequestState.CANCELLED)
            for scope in self._cancel_scopes:
                scope.reschedule(self._clock())

    def end(self, state: RequestState, detail: str = "") -> None:
        """Stop its clocks. The first ending counts."""
        self._advance()
        if not self.has_ended:
            self._state, self._detail = state, detail

    def status(self) -> RequestStatus:
        self._advance()
        progress = self._progress() if self._state is RequestState.READING else None
        return RequestStatus(
            self.id,
            self._model,
            self._client,
            round(self._started, 3),
            self._state,
            self._detail,
            self.prompt_tokens,
            self.cached_tokens or min(self.prompt_tokens, progress.cached if progress else 0),
            self.completion_tokens,
            RequestTimes(**{name: round(value, 2) for name, value in self._seconds.items()}),
            progress,
            self.tenant,
        )

    def _advance(self) -> None:
        """Charge the time since the last call to the state that it was in, and look again."""
        if not self.has_ended:
            now = self._clock()
            self._seconds[_COUNTED_AS[self._state]] += now - self._since
            self._since, (self._state, self._detail) = now, self._current_state()

    def _current_state(self) -> tuple[RequestState, str]:
        if states := {sequence.state for sequence in self._sequences.values()}:
            return max(states, key=list(RequestState).index), ""
        if self._last_attempt_finished:  # Its next job follows, or its client is still reading.
            return RequestState.RUNNING, ""
        view, model = self._view, self._model
        if serving := view.serving(model):
            return RequestState.QUEUED if serving.phase is Phase.READY else RequestState.LOADING, ""
        if any(load.model == model for node in view.nodes.values() for load in node.queued_loads):
            return RequestState.QUEUED, "waits for memory"
        if names := awaited_nodes(view.events, model, self._started):
            return RequestState.WAITING, f"waits for {listed(names)}"
        return RequestState.LOADING, ""

    def _progress(self) -> PromptProgress:
        """The progress of the prompt that is nearest to its first token."""
        read = [(s.prefill, s) for s in self._sequences.values() if s.prefill]
        prefill, sequence = min(read, key=lambda each: each[0].total - each[0].computed)
        left = sequence.seconds_left(now := self._clock())
        seconds = round(now - sequence.reading_since, 3)
        counts = prefill.total, prefill.cached, prefill.computed
        return PromptProgress(*counts, seconds, left and round(left, 1))


def _oldest_of_each(requests: list[TrackedRequest]) -> list[TrackedRequest]:
    """Each tenant's oldest request, then each one's second, and so on."""
    ranks = defaultdict[str, Iterator[int]](count)
    return sorted(requests, key=lambda request: next(ranks[request.tenant]))


class RequestTracker:
    """This node's requests under way and its recent ones, and the way to those of other nodes."""

    def __init__(self, view: ClusterView, rpc: Rpc) -> None:
        self._view, self._rpc = view, rpc
        self._active: dict[str, TrackedRequest] = {}  # By id, oldest first.
        self._recent = deque[RequestStatus](maxlen=RECENT_REQUESTS)
        self._ended_usage: dict[str, KeyUsage] = {}  # By tenant.
        rpc.serve(LIST_REQUESTS, self._list_own)
        rpc.serve(CANCEL_REQUEST, self._cancel_own)

    @contextmanager
    def track(self, model: str, client: str, tenant: str = "") -> Iterator[TrackedRequest]:
        """List a request while the block runs. How the block ends is how the request ended."""
        request = TrackedRequest(self._view, model, client, tenant)
        self._active[request.id] = request
        try:
            yield request
            request.end(RequestState.DONE)
        except Exception as error:  # Only its kind is kept, since a message may quote the request.
            request.end(RequestState.FAILED, as_failure(error).kind.name.lower().replace("_", " "))
            raise
        finally:
            request.end(RequestState.DISCONNECTED)
            self._recent.append(self._active.pop(request.id).status())
            self._ended_usage[tenant] = self._ended_usage.get(tenant, KeyUsage()) + request.usage()

    def usage(self) -> dict[str, KeyUsage]:
        """By tenant, what this node's clients have used, their requests under way included."""
        active = ((request.tenant, request.usage()) for request in self._active.values())
        return summed([*self._ended_usage.items(), *active])

    def cancel_revoked(self, tenants: Collection[str]) -> None:
        for request in self._active.values():
            if request.tenant in tenants:
                request.cancel("since its key was revoked")

    async def run(self) -> None:
        """Publish a summary. It is sampled, so that its cost does not grow with the traffic."""
        while True:
            await asyncio.sleep(PUBLISH_SECONDS)
            active = [each for each in self._active.values() if not each.has_ended]
            oldest = (each.status() for each in _oldest_of_each(active)[:PUBLISHED_ACTIVE])
            shown = (*oldest, *islice(reversed(self._recent), PUBLISHED_RECENT))
            summary = RequestSummary(shown, len(active), self.usage())
            self._view.update(urgent=False, requests=summary)

    async def everywhere(self) -> dict[str, Sequence[RequestStatus]]:
        """Each node's requests. For a node that does not answer, those that it last published."""
        nodes = self._view.nodes
        found: dict[str, Sequence[RequestStatus]] = {n: nodes[n].requests.shown for n in nodes}

        async def ask(node: str) -> None:
            with suppress(Failure):
                found[node] = await self._rpc.call(node, LIST_REQUESTS, None)

        await within(ANSWER_SECONDS, together(*map(ask, nodes)))
        return found

    async def cancel(self, request_id: str) -> tuple[str, RequestStatus]:
        """Cancel a request unless it has ended. Return its ingress, and its status after that."""
        silent, found = set(self._view.nodes), dict[str, RequestStatus]()

        async def ask(node: str) -> None:
            with suppress(Failure):
                if status := await self._rpc.call(node, CANCEL_REQUEST, request_id):
                    found[node] = status
                silent.remove(node)

        await within(ANSWER_SECONDS, together(*map(ask, sorted(silent))))
        if found:
            return found.popitem()
        message = f"There is no request {request_id!r}"
        if silent:
            message += f", unless on {listed(map(self._view.name_of, silent))}, which is silent."
            raise Failure(FailureKind.UNAVAILABLE, message, "id")
        raise Failure(FailureKind.NOT_FOUND, f"{message}. `node requests` lists them.", "id")

    async def _list_own(self, _: None) -> list[RequestStatus]:
        return [*(request.status() for request in self._active.values()), *self._recent]

    async def _cancel_own(self, request_id: str) -> RequestStatus | None:
        if request := self._active.get(request_id):
            request.cancel()
            return request.status()
        return next((status for status in self._recent if status.id == request_id), None)
