"""Check that every architecture, when split, gives its library's unsplit greedy float32 tokens.

    python -m scripts.check.architectures [CONFIGS.json ...] [NAME ...]

A file maps further names to config.json bodies for mlx-lm. Each architecture gets random weights
and runs on 3 stages: alone, beside requests of other lengths that join and leave, from the prefix
cache, and with right and wrong draft tokens in flight. Then it runs on 2 stages in 4 bits.
With no names, a model type that has neither a config nor a reason for none fails the check.
"""

import argparse
import asyncio
import logging
import os
import random
import sys
import tempfile
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from inspect import signature
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

from scripts.dev import tiny_configs
from scripts.dev.checkpoints import BY_MLX_VLM, Config

# isort: split
import mlx.core as mx
from mlx_lm.generate import generate_step
from mlx_lm.utils import load_config, load_model

from inference.backend.compat.corrected_models import model_classes
from inference.backend.gateway import Backend
from inference.core.concurrency import together
from inference.core.outputs import OutputToken
from inference.core.request import EngineRequest, SamplingParams, Tokens
from inference.core.step import is_batched_prefill
from inference.scheduler.scheduler import SchedulerConfig
from inference.spec_decode.draft_length import DraftLengthPolicy, DraftPlan, Load, RowForecast
from inference.spec_decode.proposers import MAX_DRAFTED_ROWS, DraftRequest
from scripts.dev.local_ring import LocalRing, local_ring

# These cannot be split: each loops over its layers, or uses early layers' outputs until the end.
RUN_WHOLE = frozenset(
    {"iquestloopcoder", "nanbeige", "vlm/hrm_text", "vlm/sensenova_loop", "vlm/inkling2"}
)
# These round activations to 8 bits, which can magnify a difference in float32's last digit.
ONLY_IN_4_BITS = frozenset({"vlm/deepseek_v41"})
# The library's own answer depends on where the prompt is cut, so they get exactly its chunks.
SAME_CHUNKS_ONLY = frozenset({"vlm/deepseek_v4"})
VOCABULARY = 32
LENGTHS = ((23, 9), (5, 12), (1, 4), (7, 3), (9, 7))  # Tokens in each prompt and its reply.
# Tiny chunks and blocks, so that short prompts exercise chunked prefill and the prefix cache.
TINY_SCHEDULER = SchedulerConfig(chunk=8, lone_chunk_size=16, block=8, prefill_budget=8)
# Random models repeat themselves, so equal tokens alone would prove little.
LOGPROB_TOLERANCE = 1e-3


class Mismatch(Exception):
    """ringlet's output differs from the reference, or a feature under test never ran."""


@dataclass(frozen=True)
class Outcome:
    """What a model that passed the check is able to do."""

    why_whole: str | None  # Why it cannot be split, or None if it can.
    supports_batching: bool
    supports_speculation: bool
    supports_batched_prefill: bool = True


@dataclass
class AlwaysDraftPolicy(DraftLengthPolicy):
    """A policy that always speculates, with `tokens` tokens in a step, whatever that costs."""

    tokens: int = 3

    def plan(
        self, load: Load, rows: Sequence[RowForecast], widest: int, *, is_trimmable: bool
    ) -> DraftPlan | None:
        least = min(row.known for row in rows)
        width = min(least + self.tokens - 1, widest)
        return DraftPlan(width, uses_drafter=True) if width > least else None

    def should_follow(self, chance: float) -> bool:
        return True


@dataclass
class OracleProposer:
    """A proposer that drafts the known reply, with a wrong token where `is_wrong_at` says so."""

    replies: dict[Tokens, list[OutputToken]]  # By prompt.
    is_wrong_at: Callable[[int], bool] = lambda position: position % 5 == 0
    max_rows = MAX_DRAFTED_ROWS

    async def draft(self, requests: Sequence[DraftRequest]) -> list[Tokens]:
        return list(map(self._draft, requests))

    def _draft(self, draft_request: DraftRequest) -> Tokens:
        prompt = draft_request.request.prompt
        text = [*prompt, *(token.id for token in self.replies.get(prompt, ()))]
        start = len(draft_request.known) + len(draft_request.draft_tokens)
        positions = range(start, len(text))[: draft_request.count]
        return tuple(text[at] ^ self.is_wrong_at(at) for at in positions)


def reference(folder: Path, request: EngineRequest) -> list[OutputToken]:
    return references(folder, [request])[0]


def references(folder: Path, requests: list[EngineRequest]) -> list[list[OutputToken]]:
    """The greedy replies of the model's own library, mlx-lm or mlx-vlm. Call on the MLX thread."""
    if load_config(folder).items() >= BY_MLX_VLM.items():
        from mlx_vlm.generate import generate_step as vlm_step  # Takes seconds.
        from mlx_vlm.utils import load_model as load_vlm

        model, options = load_vlm(folder), {"pixel_values": None, "mask": None, "temperature": 0}
        # mlx-vlm passes a chunk by this name, which not all of its models know.
        takes_chunks = "inputs" in signature(model.language_model.__call__).parameters
        chunk = TINY_SCHEDULER.chunk if takes_chunks else None
        generate = partial(vlm_step, model=model, prefill_step_size=chunk, **options)
        prompts = [mx.array([request.prompt]) for request in requests]
    else:
        model, _ = load_model(folder, get_model_classes=model_classes)
        generate = partial(generate_step, model=model, prefill_step_size=TINY_SCHEDULER.chunk)
        prompts = [mx.array(request.prompt) for request in requests]
    replies = (
        generate(prompt, max_tokens=request.max_tokens)
        for prompt, request in zip(prompts, requests, strict=True)
    )
    return [
        [OutputToken(token, logprobs[token].item()) for token, logprobs in each] for each in replies
    ]


def compare(got: list[OutputToken], expected: list[OutputToken], where: str) -> None:
    """Raise Mismatch unless tokens and logprobs agree. `where` ends the error's message."""
    if [token.id for token in got] != [token.id for token in expected]:
        raise Mismatch(f"other tokens {where}")
    gap = max(abs(a.logprob - b.logprob) for a, b in zip(got, expected, strict=True))
    if not gap <= LOGPROB_TOLERANCE:
        raise Mismatch(f"logprobs differ by {gap:.2g} {where}")


async def check(
    backend: Backend,
    folder: Path,
    *,
    stages: Collection[int] | None = (1, 3),
    brief: bool = False,
    same_chunks: bool = False,
) -> Outcome:
    """Raise Mismatch unless the model in `folder` agrees with its library.

    The model is split into each number of `stages`. None tries no cut, every cut, and every pair
    of adjacent cuts. `brief` sends fewer requests. `same_chunks` prefills as the reference does.
    """
    rng = random.Random(0)
    requests = [
        EngineRequest(
            tuple(rng.choices(range(VOCABULARY), k=prompt)), reply, SamplingParams(temperature=0)
        )
        for prompt, reply in LENGTHS[: 2 if brief else None]
    ]
    # One more request shares only a part of the first one's prompt.
    requests.append(replace(requests[0], prompt=requests[0].prompt[:19] + requests[1].prompt))
    expected = await backend.executor.run(references, folder, requests)
    profile = await backend.profile(folder, None)
    cuts = profile.cuts
    splits: list[tuple[int, ...]] = [(), *((cut,) for cut in cuts), *pairwise(cuts)]
    if cuts and stages:
        by_count = {1: (), 2: (cuts[len(cuts) // 2],), 3: tuple(sorted({cuts[0], cuts[-1]}))}
        splits = [by_count[count] for count in stages]
    config = (
        replace(TINY_SCHEDULER, lone_chunk_size=TINY_SCHEDULER.chunk)
        if same_chunks
        else TINY_SCHEDULER
    )
    for split in splits:
        bounds, oracle = (
            (0, *split, len(profile.layers)),
            OracleProposer({requests[1].prompt: expected[1]}),
        )
        async with local_ring(
            backend, folder, bounds, config, draft=oracle, policy=AlwaysDraftPolicy()
        ) as ring:
            drafted = await ring.reply(requests[1])
            stats = ring.engine.stats()
            if (
                ring.shards[0].supports_speculation
                and not 0 < stats.accepted_tokens < stats.drafted_tokens
            ):
                raise Mismatch(f"draft tokens were not both accepted and rejected, cut at {split}")
            alone = await ring.reply(requests[0])
            if ring.shards[0].prefill_costs.supports_batching and not (brief or same_chunks):
                await _check_batched_prefill(ring, requests[3:5], expected[3:5], f"cut at {split}")
            beside = await together(*map(ring.reply, requests))
            if ring.engine.stats().cached_tokens < len(requests[0].prompt) - 1:
                raise Mismatch(f"no prefix was reused, cut at {split}")
        compare(drafted, expected[1], f"with draft tokens, cut at {split}")
        compare(alone, expected[0], f"alone, cut at {split}")
        for got, wanted in zip(beside, expected, strict=True):
            compare(got, wanted, f"beside other requests, cut at {split}")
    head = ring.shards[0]
    return Outcome(
        profile.why_whole,
        head.supports_batching,
        head.supports_speculation,
        head.prefill_costs.supports_batching,
    )


async def _check_batched_prefill(
    ring: LocalRing, requests: list[EngineRequest], expected: list[list[OutputToken]], where: str
) -> None:
    """Send short prompts to an idle ring, which must prefill them in one step."""
    with patch.object(ring.shards[0], "begin", wraps=ring.shards[0].begin) as begin:
        replies = await together(*map(ring.reply, requests))
    if not any(is_batched_prefill(call.args[0].rows) for call in begin.mock_calls):
        raise Mismatch(f"no prompts were prefilled together, {where}")
    for got, wanted in zip(replies, expected, strict=True):
        compare(got, wanted, f"after a batched prefill, {where}")


def check_one(named: tuple[str, Config], every_cut: bool) -> Outcome | str:
    """Check one architecture in float32 and in 4 bits. Returns its Outcome, or what went wrong."""

    name, config = named

    async def in_bits(bits: int | None) -> Outcome:
        with tempfile.TemporaryDirectory() as scratch:
            write = partial(tiny_configs.write_checkpoint, Path(scratch), config, bits)
            folder = await backend.executor.run(write)
            brief = bits != bit_widths[0]
            stages = None if every_cut else [2 if brief else 3]
            return await check(
                backend, folder, stages=stages, brief=brief, same_chunks=name in SAME_CHUNKS_ONLY
            )

    backend, outcomes = _backend(), []
    bit_widths: list[int | None] = [] if name in ONLY_IN_4_BITS else [None]
    bit_widths += [] if name in tiny_configs.NOT_IN_4_BITS else [4]
    for bits in bit_widths:
        try:
            outcomes.append(asyncio.run(in_bits(bits)))
        except Exception as error:  # noqa: BLE001 (one crash must not hide the other results)
            return f"{error!r:.400}{' in 4 bits' if bits else ''}"
    if outcomes[0] != outcomes[-1]:
        return f"in 4 bits it has {outcomes[-1]}"
    if outcomes[0].why_whole and name not in RUN_WHOLE:
        return f"it no longer splits: {outcomes[0].why_whole}"
    return outcomes[0]


@cache
def _backend() -> Backend:
    """The one backend of this worker process."""
    logging.disable(logging.WARNING)  # mlx-vlm warns of each tower that a checkpoint lacks.
    return Backend()


def check_all(configs: dict[str, Config], every_cut: bool, jobs: int) -> bool:
    """Check the architectures in `jobs` processes, print the findings, and say if all passed."""
    whole = wrong = 0
    with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
        outcomes = pool.map(partial(check_one, every_cut=every_cut), configs.items())
        for name, outcome in zip(configs, outcomes, strict=True):
            if isinstance(outcome, str):
                wrong += 1
                print(f"{name}: WRONG: {outcome}", flush=True)
                continue
            if outcome.why_whole:
                whole += 1
                print(f"{name}: runs whole: {outcome.why_whole}", flush=True)
            if not outcome.supports_batching:
                print(f"{name}: decodes one sequence a step", flush=True)
            elif not outcome.supports_batched_prefill:
                print(f"{name}: prefills one prompt a step", flush=True)
            if not outcome.supports_speculation:
                print(f"{name}: does not speculate", flush=True)
    split = len(configs) - whole - wrong
    print(f"{len(configs)} architectures: {split} equal when split, {whole} whole, {wrong} wrong")
    return not wrong


def is_complete(files: list[Path]) -> bool:
    """Whether every model type of the libraries has a config, or a listed reason for none.

    Most of mlx-lm's configs come from `files`, so without any only mlx-vlm's types are required.
    """
    of_mlx_lm, of_mlx_vlm = tiny_configs.uncovered(files)
    if not files:
        print(
            f"{len(of_mlx_lm)} of mlx-lm's architectures are left out: no file gives their configs"
        )
        of_mlx_lm = set()
    for library, modules in (("mlx-lm", of_mlx_lm), ("mlx-vlm", of_mlx_vlm)):
        for module in sorted(modules):
            print(f"{module}: WRONG: {library} has it, and more_architectures.json does not")
    return not of_mlx_lm | of_mlx_vlm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="files of configs, and architectures to check")
    parser.add_argument("--every-cut", action="store_true", help="try no cut, each cut and pairs")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes to use")
    args = parser.parse_args()
    files = [Path(name) for name in args.names if name.endswith(".json")]
    names = [name for name in args.names if not name.endswith(".json")]
    if unknown := set(names).difference(tiny_configs.names(files)):
        parser.error(f"there is no config named {', '.join(sorted(unknown))}")
    complete = bool(names) or is_complete(files)
    configs = dict(tiny_configs.tiny_configs(files, names))
    sys.exit(0 if check_all(configs, args.every_cut, args.jobs) and complete else 1)


if __name__ == "__main__":
    main()
