"""Which replica of a model gets a request: the one with the least predicted wait."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from inference.core.spec import PipelineSpec
from node.cluster.load import PipelineLoad, tokens_in

PREFILL_TOKENS_PER_STEP = 16  # Prompt tokens that are read in the time of one decode step.
BATCH_COST = 0.15  # What each further request adds to the time of a decode step.
TYPICAL_REPLY_TOKENS = 256
# A prefix that this many running requests share, such as a system prompt, is worth caching on every
# replica. Otherwise it would draw them all to one.
COMMON_PREFIX_REQUESTS = 3
MAX_RIVALS = 64  # Bounds the work of `after_rivals`.


@dataclass(frozen=True)
class Replica:
    """One ready copy of a model: its speed, its load, and what it has cached of one prompt."""

    spec: PipelineSpec
    seconds: float  # The predicted time of a decode step for one request.
    reported: PipelineLoad  # By its head, without the requests that this node has routed.
    routed: PipelineLoad = field(default_factory=PipelineLoad)  # Those requests.

    @cached_property
    def load(self) -> PipelineLoad:
        return self.reported + self.routed


def step_seconds(seconds: float, others: int) -> float:
    """The time of a decode step that takes `seconds` alone, beside `others` more requests."""
    return seconds * (1 + BATCH_COST * others)


def choose_replica(replicas: Sequence[Replica], prompt_tokens: int, max_tokens: int) -> Replica:
    """The replica that should finish the request soonest. Of equals, the first.

    To compute again what another replica has cached wastes the time of every request, so each such
    token counts as a whole decode step. That keeps a conversation where its cache is.
    """
    sharers = sum((replica.load for replica in replicas), PipelineLoad()).sharers
    common = tokens_in(sum(count >= COMMON_PREFIX_REQUESTS for count in sharers))
    longest = max(common, *(replica.load.cached_tokens for replica in replicas))
    reply_tokens = min(max_tokens, TYPICAL_REPLY_TOKENS)

    def wait(replica: Replica) -> float:
        load, seconds = replica.load, replica.seconds
        prefill = (load.prefill_tokens + prompt_tokens - longest) / PREFILL_TOKENS_PER_STEP
        recomputed = longest - max(common, load.cached_tokens)
        decode = reply_tokens * step_seconds(seconds, load.requests)
        return (prefill + recomputed) * seconds + decode

    return min(replicas, key=wait)


def after_rivals(
    replicas: Sequence[Replica], rivals: int, prompt_tokens: int, max_tokens: int
) -> list[Replica]:
    """`replicas` once `rivals` requests of this size, from other ingresses, have been spread.

    Ingresses that saw the same load choose the same replica. Its head numbers them, and each then
    supposes that those before it have been routed in turn. So they spread as one ingress would.
    """
    added, rival = [PipelineLoad()] * len(replicas), PipelineLoad(1, prompt_tokens)
    uncached = [PipelineLoad(r.reported.requests, r.reported.prefill_tokens) for r in replicas]
    for _ in range(min(rivals, MAX_RIVALS)):
        loads = zip(replicas, uncached, added, strict=True)
        seen = [replace(replica, reported=load, routed=more) for replica, load, more in loads]
        added[seen.index(choose_replica(seen, prompt_tokens, max_tokens))] += rival
    return [replace(r, reported=r.reported + more) for r, more in zip(replicas, added, strict=True)]
