"""What nodes tell each other about their clients' requests. None of it is a request's text."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum

from node.cluster.methods import Method


class RequestState(StrEnum):
    """What a request is doing, or how it ended."""

    LOADING = "loading"  # Its model is.
    QUEUED = "queued"  # For memory, or for a place in the batch.
    WAITING = "waiting"  # For a node that its model needs.
    READING = "reading"  # Its prompt is being prefilled.
    RUNNING = "running"  # It generates.
    DONE = "done"
    CANCELLED = "cancelled"
    DISCONNECTED = "disconnected"  # Its client hung up.
    FAILED = "failed"

    @property
    def has_ended(self) -> bool:
        return self in (self.DONE, self.CANCELLED, self.DISCONNECTED, self.FAILED)


@dataclass(frozen=True)
class PromptProgress:
    """How much of a request's prompts has been read, in tokens."""

    total: int
    cached: int
    processed: int  # The cached ones included.
    seconds: float  # Spent on it so far.
    seconds_left: float | None  # None until the first chunk has been timed.


@dataclass(frozen=True)
class RequestTimes:
    """The seconds that a request has spent in each state. Waiting for a node counts as queued."""

    loading: float = 0.0
    queued: float = 0.0
    reading: float = 0.0
    writing: float = 0.0


@dataclass(frozen=True)
class RequestStatus:
    """One request, as its ingress reports it."""

    id: str
    model: str
    client: str
    started: float  # Unix time on the ingress.
    state: RequestState
    detail: str = ""  # What it waits for, or the kind of its failure.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    seconds: RequestTimes = RequestTimes()
    progress: PromptProgress | None = None  # While it is READING.
    tenant: str = ""  # The id of its named key.


@dataclass(frozen=True)
class KeyUsage:
    """What one API key has asked of models."""

    requests: int = 0
    active: int = 0  # Those of them that are under way.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0

    def __add__(self, other: "KeyUsage") -> "KeyUsage":
        return KeyUsage(*map(sum, zip(vars(self).values(), vars(other).values(), strict=True)))


def summed(usages: Iterable[tuple[str, KeyUsage]]) -> dict[str, KeyUsage]:
    totals: dict[str, KeyUsage] = {}
    for key, usage in usages:
        totals[key] = totals[key] + usage if key in totals else usage
    return totals


@dataclass(frozen=True)
class RequestSummary:
    """The few of a node's requests that its heartbeats carry."""

    shown: tuple[RequestStatus, ...] = ()  # The oldest that are under way, and the last that ended.
    active: int = 0  # How many are under way in all.
    usage: dict[str, KeyUsage] = field(default_factory=dict)  # By tenant, since the node started.


# To any node: its requests that are under way, and its recent ones.
LIST_REQUESTS = Method[None, list[RequestStatus]]("list_requests", None, list[RequestStatus])
# To any node, with a request's id. Replies with the request if that node has it.
CANCEL_REQUEST = Method[str, RequestStatus | None]("cancel_request", str, RequestStatus | None)
