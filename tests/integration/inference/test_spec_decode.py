"""Speculation and sparse prefill: real shards, then real nodes."""

import asyncio
import json
import random
import weakref
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace

import pytest

from inference.core.concurrency import together
from inference.core.request import EngineRequest, SamplingParams
from inference.core.spec import SpeculativeConfig
from inference.scheduler.scheduler import SchedulerConfig
from inference.spec_decode.proposers import DraftModelProposer, PromptLookupProposer, continuation
from inference.spec_decode.sparse_prefill import ENDING, SPAN, sparsify_prompt
from scripts.check.architectures import AlwaysDraftPolicy, OracleProposer, compare
from scripts.dev.checkpoints import NEVER_END, write_tokenizer
from scripts.dev.local_ring import local_ring
from tests.support.draft_heads import HEADS, QWEN, bundle_head, write_head
from tests.support.models import BY_CACHE, LLAMA
from tests.support.nodes import Nodes, cluster, send

TINY_SCHEDULER = SchedulerConfig(chunk=8, lone_chunk_size=16, block=8, prefill_budget=8)
GREEDY = SamplingParams(temperature=0)
SAMPLINGS = (
    GREEDY,
    SamplingParams(temperature=0.9, top_p=0.9),
    SamplingParams(temperature=0.2, repetition_penalty=1.3, frequency_penalty=0.5),
)


def prompt_of(length, seed=0):
    return tuple(random.Random(seed).choices(range(32), k=length))


@pytest.mark.parametrize(
    ("text", "draft"),
    [("the cat sat. the c", "at s"), ("ab1 xab2 ab3 xab", "2 ab"), ("ababa", "baba"), ("abc", "")],
)
def test_lookup_goes_on_as_the_longest_match_did(text, draft):
    assert continuation(text, 4) == draft


@pytest.mark.parametrize("kind", BY_CACHE)
def test_draft_tokens_change_no_reply(backend, make_model, tmp_path, kind):
    folder, draw = make_model(tmp_path, BY_CACHE[kind]), random.Random(kind)
    requests = [
        EngineRequest(prompt_of(length, length), 30, sampling)
        for length, sampling in zip((11, 2, 14), SAMPLINGS, strict=True)  # One is within a window.
    ]

    async def run():
        profile = await backend.profile(folder, None)
        count = len(profile.layers)
        async with local_ring(backend, folder, (0, count), TINY_SCHEDULER) as ring:
            plain = {request.prompt: await ring.reply(request) for request in requests}
        oracle = OracleProposer(plain, lambda position: draw.random() < 0.2)
        for cuts in ((), profile.cuts[:2]):
            options = {"draft": oracle, "policy": AlwaysDraftPolicy(tokens=4)}
            async with local_ring(
                backend, folder, (0, *cuts, count), TINY_SCHEDULER, **options
            ) as ring:

                async def late(request, ring=ring):  # It joins while draft tokens are in flight.
                    before = ring.engine.stats().accepted_tokens
                    while ring.engine.stats().accepted_tokens == before:
                        await asyncio.sleep(0.001)
                    return await ring.reply(request)

                for request in requests:
                    compare(await ring.reply(request), plain[request.prompt], kind)
                seen = ring.engine.stats()
                assert 30 < seen.accepted_tokens < seen.drafted_tokens
                replies = await together(ring.reply(requests[1]), late(requests[2]))
                for request, reply in zip(requests[1:], replies, strict=True):
                    compare(reply, plain[request.prompt], f"{kind}, joined")
                if ring.shards[0].supports_batching:
                    assert ring.shards[0].supports_batched_speculation
                    before = ring.engine.stats().accepted_tokens
                    replies = await together(*map(ring.reply, requests))
                    for request, reply in zip(requests, replies, strict=True):
                        compare(reply, plain[request.prompt], f"{kind}, in a batch")
                    # More than the last to finish could have had alone.
                    assert ring.engine.stats().accepted_tokens - before > 30

    asyncio.run(run())


@pytest.mark.parametrize("kind", ["plain", "sliding", "recurrent"])
def test_a_model_is_a_perfect_draft_of_itself(backend, make_model, tmp_path, kind):
    folder = make_model(tmp_path, BY_CACHE[kind])

    async def run():
        async with local_ring(
            backend, folder, (0, 2, 4), TINY_SCHEDULER, draft=folder, policy=AlwaysDraftPolicy()
        ) as r:
            for sampling in SAMPLINGS[:2]:
                await r.reply(EngineRequest(prompt_of(20), 25, sampling))
            return r.engine.stats()

    seen = asyncio.run(run())
    assert 30 < seen.accepted_tokens == seen.drafted_tokens


@dataclass
class Listening(OracleProposer):
    """Notes what a head would draft, and sends better draft tokens, so that some are kept."""

    head: DraftModelProposer | None = None
    heard: dict = field(default_factory=dict)
    further: dict = field(default_factory=dict)

    async def draft(self, asks):
        sent = asks[0].draft_tokens
        drafted = await self.head.draft([replace(ask, count=2) for ask in asks])
        assert not self.head.failure
        if not sent:
            self.heard |= {(*a.known,): row for a, row in zip(asks, drafted, strict=True) if row}
            if len(asks) == 1:  # As a step that follows would.
                further = replace(asks[0], draft_tokens=drafted[0], count=1)
                self.further[(*further.known,)] = (await self.head.draft([further]))[0]
        return await super().draft(asks)


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=() if k == "qwen3_5_mtp" else pytest.mark.slow) for k in HEADS]
)
def test_a_head_drafts_mid_reply_in_a_batch_on_a_ring_as_it_does_afresh_on_one_node(
    backend, make_model, on_mlx, tmp_path, kind
):
    folder = make_model(tmp_path / "model", HEADS[kind][0])
    head = on_mlx(write_head, tmp_path / "head", kind)
    requests = [
        EngineRequest(prompt_of(40), 16, SAMPLINGS[1]),
        EngineRequest(prompt_of(9, 1), 12, SAMPLINGS[0]),
    ]

    @asynccontextmanager
    async def listening(bounds, replies):
        spy, config = Listening(replies), replace(TINY_SCHEDULER, prefill_budget=64)
        async with local_ring(
            backend, folder, bounds, config, draft=spy, policy=AlwaysDraftPolicy()
        ) as ring:
            await backend.executor.run(ring.shards[0].load_draft, head, None, SpeculativeConfig())
            spy.head = DraftModelProposer(ring.shards[0], backend.executor)
            ring.engine._prefix_cache.is_enabled = False  # A head sees only what is computed.
            yield ring, spy

    async def run():
        async with listening((0, 4), {}) as (alone, afresh):
            plain = {request.prompt: await alone.reply(request) for request in requests}
            async with listening((0, 1, 3, 4), plain) as (ring, spy):
                replies = await together(*map(ring.reply, requests))
            assert len(set(spy.heard.values())) > 2
            for request, reply in zip(requests, replies, strict=True):
                compare(reply, plain[request.prompt], kind)
                length = len(request.prompt)
                *_, known = (known for known in spy.heard if known[:length] == request.prompt)
                afresh.heard.clear()
                resumed = replace(request, reply=known[length:-1])
                await alone.reply(replace(resumed, max_tokens=len(resumed.reply) + 2))
                assert afresh.heard[known] == spy.heard[known] and len(known) > length + 6
                assert len(afresh.further[known]) == (kind != "qwen3_dflash")

    asyncio.run(run())


def test_a_bundled_head_changes_no_reply_and_leaves_a_prefix(backend, make_model, on_mlx, tmp_path):
    folder = on_mlx(bundle_head, make_model(tmp_path, QWEN))
    # At this temperature the noise decides, so even a random head is often right.
    first = EngineRequest(prompt_of(11), 20, SamplingParams(temperature=1.5))

    async def replies(bounds, **options):
        async with local_ring(backend, folder, bounds, TINY_SCHEDULER, **options) as ring:
            reply = await ring.reply(first)
            second = replace(first, prompt=(*first.prompt, *(token.id for token in reply), 1))
            others = await together(ring.reply(second), ring.reply(replace(first, seed=1)))
            return [reply, *others], ring.engine.stats()

    plain, _ = asyncio.run(replies((0, 4)))
    drafted, seen = asyncio.run(replies((0, 2, 4), bundled_head=True, policy=AlwaysDraftPolicy()))
    for got, wanted in zip(drafted, plain, strict=True):
        compare(got, wanted, "with the bundled head")
    assert 10 < seen.accepted_tokens < seen.drafted_tokens and seen.cached_tokens > 20


def test_a_head_that_is_dropped_mid_reply_is_freed(backend, make_model, on_mlx, tmp_path):
    folder = on_mlx(bundle_head, make_model(tmp_path, QWEN))
    request = EngineRequest(prompt_of(11), 20, SamplingParams(temperature=1.5))

    async def run():
        options = {"bundled_head": True, "policy": AlwaysDraftPolicy()}
        async with local_ring(backend, folder, (0, 2, 4), TINY_SCHEDULER, **options) as ring:
            whole, reply = await ring.reply(request), []
            head = weakref.ref(ring.shards[0]._draft_runner._runner._head._drafter)
            async for output in ring.engine.generate(request):
                reply += output.tokens
                if len(reply) > 6 and ring.shards[0].draft_rows:
                    ring.engine.stop_drafter()
                    await backend.executor.run(ring.shards[0].drop_draft)
            compare(reply, whole, "after the head was dropped")
            assert head() is None and not ring.engine.stats().drafter_failure

    asyncio.run(run())


def test_a_seeded_request_in_16_bits_takes_only_plain_steps(backend, tiny):
    async def drafted(is_seeded):
        options = {"draft": PromptLookupProposer(), "policy": AlwaysDraftPolicy()}
        async with local_ring(
            backend, tiny, (0, 4), TINY_SCHEDULER, dtype="bfloat16", **options
        ) as ring:
            looping = replace(GREEDY, logit_bias={1: 100})
            await ring.reply(EngineRequest((1, 1, 1), 8, looping, is_seeded=is_seeded))
            return ring.engine.stats().drafted_tokens

    assert asyncio.run(drafted(True)) == 0 < asyncio.run(drafted(False))


def test_lookup_learns_to_draft_in_a_loop(backend, tiny):
    async def run(draft):
        async with local_ring(
            backend, tiny, (0, 2, 4), TINY_SCHEDULER, draft=draft, policy=AlwaysDraftPolicy()
        ) as ring:
            return await ring.reply(EngineRequest((1, 2), 120, GREEDY)), ring.engine.stats()

    (plain, _), (guessed, seen) = asyncio.run(run(None)), asyncio.run(run(PromptLookupProposer()))
    compare(guessed, plain, "with lookup")
    assert seen.accepted_tokens > 20


def test_thinning_keeps_all_but_passages_the_ending_and_what_is_looked_at():
    async def attention(tokens):
        return [float(1500 <= token < 1510) for token in tokens]

    whole = EngineRequest(
        tuple(range(2000)),
        1,
        snapshot_points=(100, 1990),
        droppable_spans=((100, 900), (910, 2000)),
    )
    kept = asyncio.run(sparsify_prompt(whole, 0.1, attention)).prompt
    assert {*range(100), *range(900, 910), *range(1500, 1510), *range(2000 - ENDING, 2000)} < set(
        kept
    )
    assert list(kept) == sorted(kept) and abs(len(kept) - 110 - ENDING - 183) < SPAN
    for exact in (replace(whole, score_prompt=True), replace(whole, droppable_spans=((100, 600),))):
        assert asyncio.run(sparsify_prompt(exact, 0.1, attention)) == exact


@pytest.fixture(scope="module")
def node(tmp_path_factory, make_model):
    root, long = tmp_path_factory.mktemp("drafted"), {"max_position_embeddings": 4096}
    make_model(root / "big", LLAMA | long | {"hidden_size": 128})
    make_model(root / "small", LLAMA | long | {"num_hidden_layers": 1})
    make_model(root / "recurrent", BY_CACHE["recurrent"])
    foreign = make_model(root / "foreign", LLAMA)
    write_tokenizer(foreign)
    settings = json.loads((foreign / "tokenizer.json").read_text())
    settings["normalizer"] = {"type": "Lowercase"}
    (foreign / "tokenizer.json").write_text(json.dumps(settings))
    with Nodes(tmp_path_factory.mktemp("drafting")) as nodes:
        yield nodes.cluster(2, "--model-dir", root, "--min-nodes", 2)[0]


def reload(node, draft, sparse_prefill=None):
    settings = {"models": {"big": {"draft": draft, "sparse_prefill": sparse_prefill}}}
    assert send(node, "/v1/settings", settings, method="PATCH")[0] == 200
    send(node, "/v1/cluster/unload", {"model": "big"})
    return send(node, "/v1/completions", {"model": "big", "prompt": "a", "max_tokens": 1})


@pytest.mark.slow
def test_a_setting_chooses_the_draft_and_changes_no_text(node):
    words = [{"enum": ["alpha beta", "alpha gamma"]}] * 3 + [{"const": "alpha last"}]
    schema = {"type": "array", "prefixItems": words, "minItems": 4, "maxItems": 4}
    body = {"model": "big", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 110}
    bodies = [
        body | {"temperature": 0, "max_tokens": 24, **NEVER_END},
        body
        | {
            "seed": 1,
            "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
        },
    ]
    bodies.append(bodies[1] | {"stop": "last"})
    texts, weights = {}, {}
    for draft, shown in [(False, "off"), (None, "lookup"), ("Small", "small")]:
        assert reload(node, draft)[0] == 200
        answers = [node.ask("/v1/chat/completions", each) for each in bodies]
        texts[shown] = [answer["choices"][0]["message"]["content"] for answer in answers]
        (placement,) = cluster(node)["placements"]
        assert placement["draft"] == shown
        weights[shown] = sum(member["memory"]["weights"] for member in cluster(node)["nodes"])
    assert texts["off"] == texts["lookup"] == texts["small"]
    assert len(texts["off"][2]) < len(texts["off"][1])
    assert weights["off"] == weights["lookup"] < weights["small"]


def test_sparse_prefill_reads_less_and_leaves_no_prefix_for_the_whole_prompt(node):
    def cached():
        return node.ask("/v1/completions", body)["usage"]["prompt_tokens_details"]["cached_tokens"]

    body = {"model": "big", "prompt": prompt_of(1500), "max_tokens": 2, **NEVER_END}
    assert reload(node, "small", 0.25)[0] == 200
    assert cached() == 0 and 350 < cached() < 500
    assert reload(node, "small")[0] == 200
    assert cached() == 0 and cached() == 1499


@pytest.mark.parametrize(
    ("draft", "sparse_prefill", "status", "words"),
    [
        ("foreign", None, 400, "'foreign', has another tokenizer"),
        ("absent", None, 404, "The draft of 'big'"),
        ("recurrent", 0.5, 400, "needs a draft model with full attention"),
        ("lookup", 0.5, 400, "sparse_prefill needs a language model"),
    ],
)
def test_an_unsuited_draft_is_named_until_it_is_changed(node, draft, sparse_prefill, status, words):
    got, answer = reload(node, draft, sparse_prefill)
    assert got == status and words in answer["error"]["message"]
    assert reload(node, None)[0] == 200
