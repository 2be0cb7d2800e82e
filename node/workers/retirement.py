"""Decides when a pipeline stops taking requests, and whether it may end before they finish."""

from collections.abc import Sequence
from dataclasses import dataclass

from inference.core.spec import PipelineSpec
from node.cluster.messages import PipelineStatus


@dataclass(frozen=True)
class RetirementInputs:
    """What a pipeline's head knows at one moment, as far as it bears on ending the pipeline."""

    spec: PipelineSpec
    other_replicas: Sequence[PipelineStatus]
    now: float  # Unix time.
    is_busy: bool = False  # It is ready, and has requests.
    was_asked_to_end: bool = False
    exceeded_ttl: float | None = None  # Its ttl, once it has been idle for that long.
    # Its turn is over, and its requests keep a queued model out. An idle one is evicted instead.
    blocks_queued_load: bool = False
    # If one of its nodes is leaving: the bytes that the model could have on those that stay.
    room_after_leaving: int | None = None


def must_drain(inputs: RetirementInputs) -> bool:
    return _must_unload(inputs) or _is_superseded(inputs)


def why_it_drains(inputs: RetirementInputs) -> str:
    """For the history. Empty if it was asked to or a node is leaving, which say so themselves."""
    if _has_expired(inputs):
        return f"it was idle for {inputs.exceeded_ttl:g} s"
    if inputs.blocks_queued_load:
        return "its turn was over, and another model waited for its memory"
    return "another pipeline of it stays" if _is_superseded(inputs) else ""


def is_needed_again(inputs: RetirementInputs) -> bool:
    """Whether it was draining in favour of a pipeline that has since been lost."""
    return inputs.is_busy and not _must_unload(inputs) and not _duplicates(inputs)


def can_hand_over(inputs: RetirementInputs) -> bool:
    """Whether one of its nodes is leaving, and the others have room for the model."""
    room = inputs.room_after_leaving
    return room is not None and room >= sum(stage.lease for stage in inputs.spec.stages)


def _must_unload(inputs: RetirementInputs) -> bool:
    is_leaving = inputs.room_after_leaving is not None
    is_unwanted = inputs.was_asked_to_end or inputs.blocks_queued_load or _has_expired(inputs)
    return is_leaving or is_unwanted


def _has_expired(inputs: RetirementInputs) -> bool:
    """Whether all of its model's replicas have been idle for its ttl."""
    if (ttl := inputs.exceeded_ttl) is None:
        return False
    since = (other.idle_since for other in inputs.other_replicas)
    return all(each is not None and each + ttl <= inputs.now for each in since)


def _duplicates(inputs: RetirementInputs) -> list[PipelineSpec]:
    """The replicas that have its number or one of its nodes, as after a partition."""
    own, others = inputs.spec, (other.spec for other in inputs.other_replicas)
    return [s for s in others if s.replica == own.replica or set(s.nodes) & set(own.nodes)]


def _is_superseded(inputs: RetirementInputs) -> bool:
    """Whether a duplicate stays. The lower number does, and then the lower id."""
    own = inputs.spec
    return any((s.replica, s.id) < (own.replica, own.id) for s in _duplicates(inputs))
