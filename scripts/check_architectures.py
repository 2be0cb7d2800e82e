"""Check that split models give unsplit mlx-lm's greedy float32 tokens.

    python -m scripts.check_architectures CONFIGS.json [NAME ...]

The file maps names to config.json bodies. Each gets random weights and runs on 1, 2 and 3
stages, alone and beside requests of other lengths that join and leave, from kept prefixes, and
with guesses, right and wrong, in flight.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from scripts.checkpoints import Config, write_weights

# isort: split
import mlx.core as mx
from mlx_lm.generate import generate_step
from mlx_lm.utils import load_model

from inference.backend.gateway import Backend
from inference.drafting.drafter import Ask
from inference.drafting.policy import Policy
from inference.events import Token
from inference.request import Journal, Sampling, Tokens
from inference.scheduling.scheduler import Pace
from inference.tasks import together
from scripts.local_ring import local_ring

MOST_RUN_WHOLE = 5
VOCABULARY = 32
LENGTHS = ((23, 9), (5, 12), (1, 4), (14, 3), (9, 7))  # Of prompt and reply.
PACE = Pace(chunk=8, lone_chunk=8, block=8, turn=8)
# Random models repeat themselves, so equal tokens alone would prove little.
LOGPROB_TOLERANCE = 1e-3


class Mismatch(Exception):
    pass


@dataclass(frozen=True)
class Outcome:
    why_whole: str | None
    batches: bool
    checks_guesses: bool


@dataclass
class Eager(Policy):
    """Always guesses, whatever that costs."""

    tokens: int = 3

    def width(self, streak: int) -> int:
        return self.tokens

    def should_follow(self, streak: int, guesses: int) -> bool:
        return True


@dataclass
class Oracle:
    """Knows the replies, and spoils the guesses at some positions."""

    replies: dict[Tokens, list[Token]]  # By prompt.
    is_spoiled: Callable[[int], bool] = lambda position: position % 5 == 0
    is_free = True

    async def draft(self, ask: Ask) -> Tokens:
        prompt = ask.journal.prompt
        text = [*prompt, *(token.id for token in self.replies.get(prompt, ()))]
        places = range(len(ask.known) + len(ask.guesses), len(text))[: ask.count]
        return tuple(text[at] ^ self.is_spoiled(at) for at in places)


def reference(folder: Path, journal: Journal) -> list[Token]:
    model, _ = load_model(folder)
    steps = generate_step(
        mx.array(journal.prompt), model, max_tokens=journal.max_tokens, prefill_step_size=PACE.chunk
    )
    return [Token(token, logprobs[token].item()) for token, logprobs in steps]


def compare(got: list[Token], expected: list[Token], where: str) -> None:
    if [token.id for token in got] != [token.id for token in expected]:
        raise Mismatch(f"other tokens {where}")
    gap = max(abs(a.logprob - b.logprob) for a, b in zip(got, expected, strict=True))
    if not gap <= LOGPROB_TOLERANCE:
        raise Mismatch(f"logprobs differ by {gap:.2g} {where}")


async def check(backend: Backend, folder: Path, *, every_cut: bool = False) -> Outcome:
    """Raises Mismatch unless the model in `folder` agrees with mlx-lm."""
    draw = random.Random(0)
    journals = [
        Journal(tuple(draw.choices(range(VOCABULARY), k=prompt)), reply, Sampling(temperature=0))
        for prompt, reply in LENGTHS
    ]
    journals.append(replace(journals[0], prompt=journals[0].prompt[:19] + journals[1].prompt))
    expected = [await backend.executor.run(reference, folder, journal) for journal in journals]
    profile = await backend.profile(folder, None)
    cuts = profile.cuts
    splits: list[tuple[int, ...]] = [(), *((cut,) for cut in cuts), *pairwise(cuts)]
    if cuts and not every_cut:
        splits = [(), (cuts[len(cuts) // 2],), tuple(sorted({cuts[0], cuts[-1]}))]
    for split in splits:
        bounds, oracle = (0, *split, len(profile.layers)), Oracle({journals[1].prompt: expected[1]})
        async with local_ring(backend, folder, bounds, PACE, draft=oracle, policy=Eager()) as ring:
            guessed = await ring.reply(journals[1])
            seen = ring.engine.activity()
            if ring.shards[0].checks_guesses and not 0 < seen.accepted_tokens < seen.drafted_tokens:
                raise Mismatch(f"guesses were not both kept and taken back, cut at {split}")
            alone = await ring.reply(journals[0])
            beside = await together(*map(ring.reply, journals))
            if ring.engine.activity().cached_tokens < len(journals[0].prompt) - 1:
                raise Mismatch(f"no prefix was reused, cut at {split}")
        compare(guessed, expected[1], f"with guesses, cut at {split}")
        compare(alone, expected[0], f"alone, cut at {split}")
        # The last resumes a kept prompt in other chunks, which changes mlx-lm's answer too.
        comparable = len(journals) - (not ring.shards[0].checks_guesses)
        for got, wanted in zip(beside[:comparable], expected, strict=False):
            compare(got, wanted, f"beside other requests, cut at {split}")
    return Outcome(profile.why_whole, ring.shards[0].batches, ring.shards[0].checks_guesses)


async def check_all(configs: dict[str, Config], every_cut: bool) -> bool:
    backend, whole, wrong = Backend(), 0, 0
    for name, config in configs.items():
        with tempfile.TemporaryDirectory() as scratch:
            try:
                folder = await backend.executor.run(write_weights, Path(scratch), config)
                outcome = await check(backend, folder, every_cut=every_cut)
            except Exception as error:  # noqa: BLE001 (one crash must not hide the other results)
                wrong += 1
                print(f"{name}: WRONG: {error!r:.400}", flush=True)
                continue
        if outcome.why_whole:
            whole += 1
            print(f"{name}: runs whole: {outcome.why_whole}", flush=True)
        if not outcome.batches:
            print(f"{name}: decodes one sequence a step", flush=True)
        if not outcome.checks_guesses:
            print(f"{name}: does not speculate", flush=True)
    split = len(configs) - whole - wrong
    print(f"{len(configs)} architectures: {split} equal when split, {whole} whole, {wrong} wrong")
    return not wrong and whole <= MOST_RUN_WHOLE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--every-cut", action="store_true", help="try each legal cut and pair")
    args = parser.parse_args()
    configs = json.loads(args.configs.read_bytes())
    chosen = {name: configs[name] for name in args.names or configs}
    sys.exit(0 if asyncio.run(check_all(chosen, args.every_cut)) else 1)


if __name__ == "__main__":
    main()
