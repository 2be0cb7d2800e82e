"""What a simulated cluster must do. Each check raises an AssertionError that says what it did."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf

from inference.core.failures import Failure, FailureKind
from inference.core.request import Tokens
from inference.scheduler.batching import demand_of_prompt
from node.placement.policy.rings import FIRST_LEASE_TOKENS
from scripts.chaos.simulation.fakes import PROFILE, reply_to
from scripts.chaos.simulation.world import World

RECOVERY_SECONDS = 15.0  # How long after its repair a fault may still fail a request.
ANSWER_SECONDS = 600.0  # A request that has not ended this long after the last fault hangs.
IDLE_SECONDS = 900.0  # The longest that an idle cluster may take to settle.
_DISK = FailureKind.INSUFFICIENT_DISK, FailureKind.DISK_ERROR
_TOO_LARGE = FailureKind.INSUFFICIENT_MEMORY, FailureKind.CONTEXT_LENGTH_EXCEEDED


@dataclass
class Fault:
    """A fault that was injected, and what it excuses."""

    kind: str
    began: float
    ended: float = inf
    nodes: Collection[str] = ()  # Those that cannot be counted on meanwhile.
    sides: tuple[set[str], ...] = ()  # The two sets of nodes that it parts.
    excuses: Collection[FailureKind] = ()  # Errors that it may cause, whichever nodes remain.

    def takes_from(self, ingress: str) -> set[str]:
        """The nodes that a request to `ingress` cannot count on."""
        return set(self.nodes).union(*(side for side in self.sides if ingress not in side))


@dataclass
class Request:
    """A request that was sent, and how it ended."""

    ingress: str
    model: str
    prompt: Tokens
    length: int
    began: float
    budgets: Mapping[str, int]  # Of the nodes that were alive when it began.
    ended: float = inf
    reply: list[int] = field(default_factory=list)
    failure: Failure | None = None

    def __str__(self) -> str:
        size = f"{len(self.prompt)} + {self.length} tokens of {self.model!r}"
        return f"The request to {self.ingress} at {self.began:.2f} s for {size}"


def fits(budgets: Collection[int], tokens: int) -> bool:
    """Whether empty nodes with `budgets` can hold a model and a sequence of `tokens` tokens.

    It does not ask the planner, which is under test. The toy model's layers are all alike.
    """
    demand, depth = demand_of_prompt(max(tokens, FIRST_LEASE_TOKENS)), len(PROFILE.layers)

    def layers(budget: int, start: int) -> int:
        stops = range(start + 1, depth + 1)
        return sum(PROFILE.footprint(start, stop).size(demand) <= budget for stop in stops)

    behind = sum(layers(budget, 1) for budget in budgets)
    return any(layers(b, 0) and layers(b, 0) + behind - layers(b, 1) >= depth for b in budgets)


def check_request(request: Request, faults: Sequence[Fault]) -> None:
    """A reply is the undisturbed one, or its beginning and an error that has an excuse."""
    expected, failure = reply_to(request.prompt, request.length), request.failure
    if not failure:
        assert request.reply == expected, f"{request} got a wrong reply."
        return
    assert request.reply == expected[: len(request.reply)], f"{request} got wrong tokens."
    met = [
        fault
        for fault in faults
        if fault.began <= request.ended and request.began <= fault.ended + RECOVERY_SECONDS
    ]
    assert _is_excused(request, failure.kind, met), (
        f"{request} was refused at {request.ended:.2f} s, with {failure.kind.name}: {failure} "
        f"It met these faults: {[(f.kind, *sorted(f.takes_from(request.ingress))) for f in met]}"
    )


def _is_excused(request: Request, kind: FailureKind, met: Sequence[Fault]) -> bool:
    """A request that fits may fail only if the nodes that remain cannot serve it.

    Two outages during one request excuse it too, since retries are bounded.
    """
    if any(kind in fault.excuses for fault in met):
        return True
    if kind in _DISK and not any(fault.kind.startswith("disk") for fault in met):
        return False
    if kind.status not in (503, 507) and kind not in _TOO_LARGE:
        return False
    outages = [nodes for fault in met if (nodes := fault.takes_from(request.ingress))]
    remaining = [b for node, b in request.budgets.items() if node not in set[str]().union(*outages)]
    return len(outages) > 1 or not fits(remaining, len(request.prompt) + request.length)


def check_nodes(world: World) -> None:
    """At all times: a node runs, leases its weights, and keeps them and its KV in its budget."""
    for name, node in world.nodes.items():
        held, own = sum(node.backend.held.values()), node.view.own
        leased = sum(lease.size for lease in own.leases)
        assert held <= leased, f"{name} holds {held} B of weights, and leases {leased} B."
        held += node.backend.cache_bytes
        assert held <= own.budget, f"{name} holds {held} B, and its budget is {own.budget} B."
        assert not node.running.done(), f"{name} ended: {node.running.exception()!r}"


def check_settled(world: World, models: Collection[str]) -> None:
    """Once idle: all nodes agree on one placement of each of `models`, and lease nothing else."""
    views = {name: node.view for name, node in world.nodes.items()}
    specs = sorted((p.spec for p in world.placements()), key=lambda s: s.id)
    placed = sorted(spec.model for spec in specs)
    assert placed == sorted(models), f"The placements are of {placed}, not {sorted(models)}."
    for name, view in views.items():
        assert view.nodes.keys() == views.keys(), f"{name} sees only {sorted(view.nodes)}."
        seen = [placement.spec for placement in view.placements() if placement.phase == "ready"]
        assert seen == specs, f"{name} sees other placements ready than their heads have."
        due = {s.id: t.lease for s in specs for t in s.stages if t.node == name}
        leased = {lease.pipeline: lease.size for lease in view.own.leases}
        assert leased == due, f"{name} leases {leased}, and its stages need {due}."
        assert due or not view.own.used, f"{name} has no stage, and uses {view.own.used} B."
        assert len(world.nodes[name].backend.held) == len(due), f"{name} has leaked weights."
        assert not view.own.sequences, f"{name} still holds the caches of a sequence."
