"""Run simulated clusters under random faults, one for each seed, and check each with the oracle.

    python -m scripts.chaos.seeds --count 2000
    python -m scripts.chaos.seeds --replay 417

A seed fixes the nodes, the requests, the faults and every timing, so a failure replays exactly.
"""

import argparse
import gc
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import FrameType

from scripts.chaos.simulation.scenario import Outcome, run_seed

CPU_SECONDS = 30  # A seed takes under one, unless a loop spins while simulated time stands still.
HASH_SEED = 0  # Python's, which orders sets of strings. A replay must have the same.


def outcomes(
    seeds: Sequence[int], jobs: int, hash_seed: int = HASH_SEED, *, verbose: bool = False
) -> Iterator[Outcome]:
    """Run the seeds in `jobs` new processes."""
    os.environ["PYTHONHASHSEED"] = str(hash_seed)
    with multiprocessing.get_context("spawn").Pool(jobs, _prepare_worker) as pool:
        yield from pool.imap(partial(_run, verbose=verbose), seeds)


def _prepare_worker() -> None:
    gc.freeze()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends its workers.
    signal.signal(signal.SIGVTALRM, _interrupt)


def _run(seed: int, *, verbose: bool) -> Outcome:
    signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS, CPU_SECONDS)
    try:
        outcome = run_seed(seed, verbose=verbose)
    except KeyboardInterrupt as interrupt:
        outcome = Outcome(seed, f"A loop never ends, in\n{interrupt}", "", 0, 0, 0)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    gc.collect()  # So that nothing of this seed is finalized during the next.
    sys.stdout.flush()
    return outcome


def _interrupt(_: int, frame: FrameType | None) -> None:
    """Raise the kind of exception that no task catches, with the place where the CPU is."""
    raise KeyboardInterrupt("".join(traceback.format_stack(frame, limit=4)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes")
    parser.add_argument("--replay", type=int, metavar="SEED", help="run one seed, and show its log")
    parser.add_argument(
        "--twice", action="store_true", help="also check that each seed runs the same way again"
    )
    args = parser.parse_args()
    is_replay = args.replay is not None
    seeds = [args.replay] if is_replay else range(args.first, args.first + args.count)
    began, results = time.monotonic(), list[Outcome]()
    with suppress(KeyboardInterrupt):  # Report the seeds that have ended.
        for outcome in outcomes(seeds, args.jobs, verbose=is_replay):
            results.append(outcome)
            if outcome.violation:
                print(f"Seed {outcome.seed}: {outcome.violation}", flush=True)
    rate = len(results) / (time.monotonic() - began)
    failed = sum(bool(outcome.violation) for outcome in results)
    print(
        f"{failed} of {len(results)} seeds failed, at {rate:.1f} seeds a second. "
        f"{sum(r.faults for r in results)} faults; {sum(r.answered for r in results)} requests "
        f"answered, and {sum(r.refused for r in results)} refused."
    )
    if args.twice:  # In another order and with other hashes, to show that neither matters.
        again = set(outcomes(seeds[::-1], args.jobs, HASH_SEED + 1))
        differing = [outcome.seed for outcome in results if outcome not in again]
        print(f"Seeds that ran differently the second time: {differing or 'none'}")
        failed += len(differing)
    sys.exit(1 if failed or len(results) < len(seeds) else 0)


if __name__ == "__main__":
    main()
