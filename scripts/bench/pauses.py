"""Measure how long a reply pauses when a node freezes, and count false alarms on a bad link.

    sudo python -m scripts.bench.pauses [CASE ...]

The nodes run in network namespaces, so it needs Linux, root and `ip`. The model is tiny, so a pause
is the time to notice and to place again, without the time to load a real model's layers.
"""

import argparse
import json
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from inference.core.spec import Mode
from node.base.process import NodeProcess
from scripts.dev.checkpoints import NEVER_END, Config, write_tokenizer, write_weights
from scripts.dev.loads import print_header, print_row
from scripts.dev.namespaces import INTERFACE
from scripts.dev.slow_lan import enter_private_network, slow_lan

PEER_PORT = 5281
SETTLE_SECONDS = 3.0  # For the spare node to import its libraries.
CONFIG: Config = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "rms_norm_eps": 1e-5,
    "vocab_size": 320,
    "max_position_embeddings": 100_000,
}
REQUEST = {"model": "tiny", "prompt": "Once", "max_tokens": 90_000, "stream": True, "seed": 1}


@dataclass(frozen=True)
class Case:
    """What goes wrong during one reply."""

    frozen: int | None = None  # The position in the pipeline of the node that gets SIGSTOP.
    mode: Mode = "pipeline"
    loss: float = 0.0
    jitter: float = 0.0


CASES = {
    "head": Case(0),
    "stage": Case(1),
    "tensor-head": Case(0, "tensor"),
    "tensor-rank": Case(1, "tensor"),
    "bad-link": Case(loss=0.1, jitter=0.2),
}


def run(case: Case, scratch: Path, seconds: float) -> tuple[float, int]:
    """Return the longest gap in a reply, and how often a running node was taken for lost."""
    with slow_lan(4, joins=True) as (hosts, link), ExitStack() as stack:
        home = Path(tempfile.mkdtemp(dir=scratch))
        options = ["--model-dir", str(scratch / "tiny"), "--allow-tensor-parallel", "--no-mdns"]
        options += ["--interface", INTERFACE, "--host", "127.0.0.1", f"--peer-port={PEER_PORT}"]
        nodes = {}
        for index, host in enumerate(hosts):
            # The first node is the ingress, and too small to be a stage.
            own = f"--peer={hosts[0].address}:{PEER_PORT}" if index else "--memory=10kB"
            name = f"n{index}"
            node = NodeProcess(name, home, home / name, [*options, own], prefix=host.prefix)
            nodes[name] = stack.enter_context(node)
        (ingress := nodes["n0"]).wait_for_members(len(hosts))
        load = {"model": "tiny", "min_nodes": 2, "mode": case.mode}
        stages = ingress.ask("/v1/cluster/load", load)["stages"]
        names = {node["id"]: node["name"] for node in ingress.ask("/v1/cluster")["nodes"]}
        victim = None if case.frozen is None else names[stages[case.frozen]["node"]]
        arrivals = _arrivals(
            stack.enter_context(ingress.open("/v1/completions", REQUEST | NEVER_END))
        )
        times = [next(arrivals)]
        while times[-1] < times[0] + SETTLE_SECONDS:
            times.append(next(arrivals))
        del times[:-1]
        link.loss, link.jitter = case.loss, case.jitter
        if victim:
            nodes[victim].process.send_signal(signal.SIGSTOP)
            stack.callback(nodes.pop(victim).process.kill)
        until = time.monotonic() + (3 if victim else seconds)
        while times[-1] < until:
            times.append(next(arrivals))
        link.loss = link.jitter = 0
        lines = [line for node in nodes.values() for line in node.log.splitlines()]
        alarms = sum(line.endswith("' left") and repr(victim) not in line for line in lines)
        return max(after - before for before, after in pairwise(times)), alarms


def _arrivals(response: Iterator[bytes]) -> Iterator[float]:
    for line in response:
        if line.startswith(b"data: {"):
            assert "error" not in json.loads(line.removeprefix(b"data: ")), line
            yield time.monotonic()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--seconds", type=float, default=120, help="how long the bad link lasts")
    args = parser.parse_args()
    if unknown := set(args.cases) - CASES.keys():
        parser.error(f"no such case: {', '.join(unknown)}")
    enter_private_network()
    with tempfile.TemporaryDirectory() as scratch:
        write_weights(Path(scratch, "tiny"), CONFIG)
        write_tokenizer(Path(scratch, "tiny"), CONFIG["vocab_size"])
        print_header("Case", "Longest pause", "False alarms")
        for name in args.cases or CASES:
            pause, alarms = run(CASES[name], Path(scratch), args.seconds)
            print_row(name, f"{pause:.1f} s", alarms)


if __name__ == "__main__":
    main()
