"""The cluster's history: what happened to its nodes and models, and why. It does no I/O."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

MAX_EVENTS = 50
MAX_MESSAGE_LENGTH = 600
REPEAT_SECONDS = 120.0  # A message that comes again this soon is left out.
RECENT_SECONDS = 600.0  # How long a node that left is shown, and is the cause of a model's move.


class EventKind(StrEnum):
    """What happened: to a node for the first two, and otherwise to a model."""

    JOINED = "joined"
    LEFT = "left"
    LOADED = "loaded"
    MOVED = "moved"
    WAITING = "waiting"  # Its replies wait for a node to return.
    UNLOADED = "unloaded"
    EVICTED = "evicted"
    FAILED = "failed"


@dataclass(frozen=True, order=True)
class ClusterEvent:
    """One entry of the history."""

    time: float  # Unix time on the node that recorded it.
    kind: EventKind
    subject: str  # The id of a node or of a model.
    message: str
    nodes: tuple[str, ...] = ()  # The names of the nodes that it concerns.
    held: tuple[str, ...] = ()  # The models that had a stage on a node that left.

    @property
    def is_about_node(self) -> bool:
        return self.kind in (EventKind.JOINED, EventKind.LEFT)


def merged(*histories: Iterable[ClusterEvent]) -> tuple[ClusterEvent, ...]:
    """The newest MAX_EVENTS of all `histories`, oldest first, with each occurrence once."""
    kept: list[ClusterEvent] = []
    latest: dict[tuple[bool, str], ClusterEvent] = {}
    for event in sorted(set[ClusterEvent]().union(*histories)):
        about = event.is_about_node, event.subject
        if about not in latest or not _repeats(event, latest[about]):
            latest[about] = event
            kept.append(event)
    return tuple(kept[-MAX_EVENTS:])


def _repeats(event: ClusterEvent, previous: ClusterEvent) -> bool:
    if event.is_about_node:  # Every node that sees one join or leave records that.
        return event.kind is previous.kind
    return event.message == previous.message and event.time < previous.time + REPEAT_SECONDS


def digest_of(events: Sequence[ClusterEvent]) -> bytes:
    """The same on nodes that have the same history, and empty for an empty one."""
    entries = [(event.time, event.message) for event in events]
    return hashlib.blake2b(repr(entries).encode(), digest_size=8).digest() if events else b""


def one_line(message: str) -> str:
    """`message` within MAX_MESSAGE_LENGTH, and without what could forge a line of a log."""
    shown = message if len(message) <= MAX_MESSAGE_LENGTH else message[:MAX_MESSAGE_LENGTH] + "…"
    return "".join(character if character.isprintable() else " " for character in shown)


def departures(
    events: Sequence[ClusterEvent], present: Collection[str], now: float
) -> list[ClusterEvent]:
    """The event of each node that left recently, and whose name is not among those `present`."""
    latest = {name: event for event in events if event.is_about_node for name in event.nodes}
    return [
        event
        for name, event in sorted(latest.items())
        if event.kind is EventKind.LEFT
        and name not in present
        and now < event.time + RECENT_SECONDS
    ]


def displaced_by(
    events: Sequence[ClusterEvent], model: str, present: Collection[str], now: float
) -> list[str]:
    """The names of the nodes, still away, that took a stage of `model` since its last load."""
    loads = (e.time for e in _of_model(events, model) if e.kind not in _ATTEMPTS)
    since, left = max(loads, default=0.0), departures(events, present, now)
    return [name for e in left if model in e.held and e.time > since for name in e.nodes]


def awaited_nodes(events: Sequence[ClusterEvent], model: str, since: float) -> tuple[str, ...]:
    """The names of the nodes for which replies of `model` have waited, from `since` until now."""
    latest = [event for event in _of_model(events, model) if event.kind is not EventKind.FAILED][
        -1:
    ]
    is_waiting = latest and latest[0].kind is EventKind.WAITING and latest[0].time >= since
    return latest[0].nodes if is_waiting else ()


_ATTEMPTS = (EventKind.WAITING, EventKind.FAILED)  # They leave a model where it was.


def _of_model(events: Sequence[ClusterEvent], model: str) -> list[ClusterEvent]:
    return [event for event in events if event.subject == model and not event.is_about_node]


def listed(names: Iterable[str]) -> str:
    """Such as `studio, mini and air`."""
    *others, last = list(names) or [""]
    return f"{', '.join(others)} and {last}" if others else last
