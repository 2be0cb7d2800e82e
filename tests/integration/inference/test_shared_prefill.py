"""A whole model that takes its prompts' blocks from a split one, on real shards in one process."""

import asyncio
import random
from contextlib import aclosing

import pytest

from inference.core.concurrency import together
from inference.core.failures import pipeline_gone
from inference.core.request import EngineRequest
from inference.prefix_cache.offloader import KVOffloader
from tests.integration.inference.test_prefix_cache import GREEDY, cached, ring_of, tokens
from tests.support.models import BY_CACHE


class Handover:
    """The decoding engine's PrefillHelper. It dies once it has given `dies_after` tokens."""

    def __init__(self, backend):
        self.backend, self.cached, self.given, self.dies_after = backend, (), 0, 1000

    async def prefill(self, request, cached):
        self.cached = cached.blocks
        await self.prefiller.engine.shrink_prefix_cache(1)
        async with aclosing(self.prefiller.engine.prefill(request)) as prefixes:
            async for blocks in prefixes:
                yield blocks
                self.given = blocks[-1].stop
                if self.given >= self.dies_after:
                    raise pipeline_gone()

    async def fetch(self, sequence, blocks):
        return await self.copy(self.prefiller, self.decoder, sequence, blocks)

    async def copy(self, source, target, sequence, blocks):
        def offloaders(ring):
            return [KVOffloader(shard, self.backend.executor, None, None) for shard in ring.shards]

        sources = [each.export for each in offloaders(source)]
        return min(await together(*(o.pull(sequence, blocks, sources) for o in offloaders(target))))


class DecoderBlocks:
    """The prefilling engine's DiskTier."""

    salt = ""

    def __init__(self, handover):
        self.handover = handover

    async def names(self):
        return {block.id for block in self.handover.cached}

    async def fetch(self, sequence, blocks):
        handover = self.handover
        return await handover.copy(handover.decoder, handover.prefiller, sequence, blocks)


@pytest.mark.parametrize("kind", ["plain", "sliding", "list of caches"])
def test_replies_equal_those_of_one_node(backend, make_model, tmp_path, kind):
    folder, handover = make_model(tmp_path / "model", BY_CACHE[kind]), Handover(backend)
    first, more, other, last = (tokens(random.Random(seed), 40) for seed in range(4))
    # Each prompt, where its helper dies, how far the helper gets, and what is reused.
    cases = [
        (first, 1000, range(39, 40), 0),
        (first[:39] + more, 1000, range(78, 79), 39),
        (first[:12] + other[:3], 1000, range(1), 12),  # From a snapshot that the helper took.
        (last * 2, 12, range(12, 79), 0),
    ]

    async def run():
        async with (
            ring_of(backend, folder, (0, 4)) as alone,
            ring_of(backend, folder, (0, 4), helper=handover) as handover.decoder,
            ring_of(backend, folder, disk_tier=DecoderBlocks(handover)) as handover.prefiller,
        ):
            for prompt, handover.dies_after, given, reused in cases:
                request = EngineRequest(prompt, 4, GREEDY, snapshot_points=(12,))
                handover.given, before = 0, cached(handover.decoder)
                reply, expected = await handover.decoder.reply(request), await alone.reply(request)
                assert [token.id for token in reply] == [token.id for token in expected]
                logprobs = [token.logprob for token in expected]
                assert [token.logprob for token in reply] == pytest.approx(logprobs, abs=1e-4)
                assert handover.given in given and cached(handover.decoder) - before == reused
            assert cached(handover.prefiller) >= 32  # It did not compute the first prompt again.

    asyncio.run(run())
