"""Check that a cluster neither leaks memory nor slows down over many requests.

    python -m scripts.chaos.soak

Two nodes take mixed, cancelled and failing requests between cycles of loading and unloading. In
each cycle a fault strikes, of the kinds that leave the processes alive, while four streams go on.
A machine's speed drifts, so the two are then timed in turns with a pair that has only warmed up.
It needs Linux.
"""

import argparse
import itertools
import json
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from urllib.error import HTTPError

import psutil

from scripts.chaos.cluster import Cluster
from scripts.chaos.trial import Trial
from scripts.dev.checkpoints import NEVER_END
from scripts.dev.loads import interleave

MEMORY_TOLERANCE, SPEED_TOLERANCE = 0.05, 0.10


def one_request(cluster: Cluster, seed: int) -> str:
    """Send a random kind of request, check that it ends as it should, and return the kind."""
    rng = random.Random(seed)
    kind = rng.choice(["chat", "chat", "stream", "score", "cancel", "bad field", "too long"])
    text = "x" * rng.choice([1, 20, 100, 400])
    body = {"model": "mixed", "prompt": text, "max_tokens": rng.randint(1, 12), **NEVER_END}
    body |= {"temperature": rng.random(), "top_p": rng.random(), "n": rng.choice([1, 1, 2])}
    extras: dict[str, dict[str, object]] = {
        "chat": {"messages": [{"role": "user", "content": text}], "presence_penalty": 1},
        "stream": {"stream": True, "stop": "w3"},
        "score": {"echo": True, "logprobs": 2},
        "cancel": {"stream": True, "max_tokens": 1000},
        "bad field": {"logit_bias": {"9999": 1}},
        "too long": {"prompt": "x" * 3000},
    }
    body |= extras[kind]
    path = "/v1/chat/completions" if kind == "chat" else "/v1/completions"
    try:
        with cluster.open(seed % 2, path, body) as response:
            answer = response.readline() if kind == "cancel" else response.read()
    except HTTPError as error:
        with error:
            assert error.status == 400 and kind in ("bad field", "too long"), json.load(error)
    else:
        assert kind not in ("bad field", "too long") and b'"error"' not in answer, answer
    return kind


def cycle(cluster: Cluster, seeds: range, meanwhile: Callable[[], None] | None) -> Counter[str]:
    """Load the model, send a request for each seed, and unload it. Counts the requests by kind."""
    cluster.ask(0, "/v1/cluster/load", {"model": "mixed", "min_nodes": 2})
    with ThreadPoolExecutor(6) as pool:
        answers = pool.map(partial(one_request, cluster), seeds)
        if meanwhile:
            meanwhile()
        kinds = Counter(answers)
    cluster.ask(1, "/v1/cluster/unload", {"model": "mixed"})
    return kinds


def resident_bytes(cluster: Cluster) -> list[int]:
    """Each node's resident memory with no model loaded, also printed beside MLX's part of it."""
    for placement in cluster.ask(0, "/v1/cluster")["placements"]:
        cluster.ask(0, "/v1/cluster/unload", {"model": placement["model"]})
    time.sleep(2.5)  # Memory is reported once a second, and then relayed.
    resident = [psutil.Process(node.process.pid).memory_info().rss for node in cluster.nodes]
    mlx = [node["memory"]["active"] for node in cluster.ask(0, "/v1/cluster")["nodes"]]
    print(f"resident {resident} B, of which MLX {mlx} B")
    return resident


def reply_seconds(cluster: Cluster) -> float:
    """The decode time of one reply of 50 tokens."""
    body = {"model": "mixed", "prompt": "Once", "max_tokens": 50, **NEVER_END}
    return float(cluster.ask(0, "/v1/completions", body)["timings"]["decode_ms"] / 1000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cycles", type=int, default=49)
    parser.add_argument("--requests", type=int, default=40, help="in each cycle")
    parser.add_argument("--warm-up", type=int, default=14, help="cycles before memory is measured")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the nodes' logs")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the nodes are stopped.
    seeds = (range(n, n + args.requests) for n in range(0, sys.maxsize, args.requests))

    def soak(cycles: int) -> Counter[str]:
        with trial.streaming():
            strikes = (partial(trial.inject, kind) for kind in itertools.islice(faults, cycles))
            return sum((cycle(soaked, next(seeds), strike) for strike in strikes), Counter[str]())

    with ExitStack() as stack:
        folder = args.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        trial = Trial(soaked := Cluster(2, folder / "soaked", stack))
        faults = itertools.cycle(trial.faults)
        soak(args.warm_up)
        warm = resident_bytes(soaked)
        kinds = soak(args.cycles)
        growth = max(b / a for a, b in zip(warm, resident_bytes(soaked), strict=True)) - 1
        fresh = Cluster(2, folder / "fresh", stack)
        for _ in range(args.warm_up):
            cycle(fresh, next(seeds), None)
        times = interleave([fresh, soaked], reply_seconds, 41)
    speed, held = statistics.median(a / b for a, b in zip(*times, strict=True)), trial.report()
    print(f"{kinds.total()} requests {dict(kinds)} and {args.cycles} load cycles")
    print(f"memory {growth:+.1%}, speed {speed - 1:+.1%}")
    sys.exit(0 if held and growth <= MEMORY_TOLERANCE and speed >= 1 - SPEED_TOLERANCE else 1)


if __name__ == "__main__":
    main()
