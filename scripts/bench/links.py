"""Measure what network delay and more stages cost a token, and what speculation wins back.

`prefill` shows whether a second node behind a slow link delays a long prompt's first token.

    sudo python -m scripts.bench.links delays
    sudo python -m scripts.bench.links speculation MODEL_FOLDER
    sudo python -m scripts.bench.links prefill [--megabits 20]

The nodes run in network namespaces, so it needs Linux, root and `ip`.
"""

import argparse
import asyncio
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from node.base.process import NodeProcess
from scripts.dev.loads import (
    Load,
    Reply,
    interleave,
    measure,
    median_range,
    print_header,
    print_row,
    ratios,
    stream,
)
from scripts.dev.namespaces import INTERFACE
from scripts.dev.servers import Server, on_core, ringlet_cluster
from scripts.dev.shapes import make_model
from scripts.dev.slow_lan import Link, enter_private_network, slow_lan

PEER_PORT = 5281
DELAYS_MS = (0, 1, 5, 20)
CODE = '''def load_scores(path):
    """Read one score from each line of a file."""
    scores = []
    with open(path) as file:
        for line in file:
            name, value = line.split(",")
            scores.append((name.strip(), float(value)))
    return scores


def best_score(scores):
    if not scores:
        raise ValueError("there are no scores")
    return max(scores, key=lambda pair: pair[1])
'''
TEXTS = {  # Each case's prompt, temperature and reply length in tokens.
    "Edit and repeat": (
        f"```python\n{CODE}```\n\nThe same code, with `scores` renamed to `results`:\n\n"
        "```python\ndef load_results(path):\n",
        0,
        96,
    ),
    "No draft matches": (CODE, 2, 16),
}


@contextmanager
def slow_cluster(
    home: Path, models: Path, count: int, *, split: bool = True, bandwidth: float = 0
) -> Iterator[tuple[NodeProcess, Link]]:
    """Start `count` nodes on a `slow_lan`, pinned to the cores in rotation.

    Yields the first node, and the link between the nodes. Its `bandwidth` is set before they
    start, since that is when they measure it.
    """
    home.mkdir(exist_ok=True)
    with slow_lan(count, joins=True) as (hosts, link), ExitStack() as stack:
        options = ["--model-dir", str(models), "--interface", INTERFACE, "--host", "127.0.0.1"]
        options += ["--no-mdns", "--peer-port", str(PEER_PORT)]
        options += ["--min-nodes", str(count)] if split else []
        nodes, link.bandwidth = [], bandwidth
        for index, host in enumerate(hosts):
            peer = ["--peer", f"{hosts[0].address}:{PEER_PORT}"] if index else []
            prefix = [*host.prefix, *on_core(index % (os.cpu_count() or 1))]
            log = home / f"n{index}.log"
            node = NodeProcess(f"n{index}", home, log, [*options, *peer], prefix=prefix)
            nodes.append(stack.enter_context(node))
        nodes[0].wait_for_members(count)
        yield nodes[0], link


def delays(scratch: Path, rounds: int) -> None:
    """Print the milliseconds for each token, by number of nodes and one-way delay."""

    def token_ms(delay_ms: int) -> float:
        link.delay = delay_ms / 1000
        return 1000 / measure(server, Load(1, 16, 24)).replies[0].decode_rate

    folder = make_model(scratch, "400mb")
    print_header("Nodes", *(f"{ms} ms" for ms in DELAYS_MS))
    for count in (1, 2, 4, 8):
        with slow_cluster(scratch / str(count), folder, count) as (node, link):
            assert len(node.ask("/v1/cluster/load", {"model": folder.name})["stages"]) == count
            server = Server("", node.url, folder.name, nodes=[node])
            results = interleave(DELAYS_MS if count > 1 else (0,), token_ms, rounds)
            print_row(count, *(median_range(times, 1) for times in results))


def speculation(scratch: Path, rounds: int, folder: Path) -> None:
    """Print the decode speed with and without prompt lookup, on two nodes 5 ms apart."""

    def complete(server: Server, prompt: str, temperature: float, tokens: int) -> Reply:
        return asyncio.run(stream(server, prompt, tokens, temperature, seed=0))

    (models := scratch / "models").mkdir()
    for name in ("off", "lookup"):
        (models / name).symlink_to(folder.absolute())
    (scratch / "settings.toml").write_text('version = 1\nmodels.off.draft = "off"\n')
    print_header("Text", "Plain, tokens/s", "With lookup", "Ratio", "Drafts accepted")
    with slow_cluster(scratch, models, 2) as (node, link):
        link.delay = 0.005
        pair = [Server(name, node.url, name, nodes=[node]) for name in ("off", "lookup")]
        for name, (prompt, temperature, tokens) in TEXTS.items():
            before = pair[1].draft_tokens()
            run = partial(complete, prompt=prompt, temperature=temperature, tokens=tokens)
            # Shorter replies get more rounds, so that a small difference shows through drift.
            plain, drafted = interleave(pair, run, rounds * 96 // tokens)
            assert len({reply.text for reply in (*plain, *drafted)}) == 1, "the texts differ"
            accepted, proposed = (
                now - was for now, was in zip(pair[1].draft_tokens(), before, strict=True)
            )
            rates = (
                median_range((r.decode_rate for r in replies), 1) for replies in (plain, drafted)
            )
            print_row(
                name,
                *rates,
                ratios(drafted, plain, lambda r: r.decode_rate),
                f"{accepted} of {proposed}",
            )


def prefill(scratch: Path, rounds: int, megabits: float, load: Load) -> None:
    """Print how two nodes on a link of `megabits` a second compare with one, on a long prompt."""
    folder, bandwidth = make_model(scratch, "400mb"), megabits * 1e6 / 8
    with (
        ringlet_cluster(folder, scratch, 1, pinned=True) as alone,
        slow_cluster(scratch / "2", folder, 2, split=False, bandwidth=bandwidth) as (node, _),
    ):
        assert len(node.ask("/v1/cluster/load", {"model": folder.name})["stages"]) == 1
        pair = Server("", node.url, folder.name, nodes=[node])
        one, two = interleave((alone, pair), partial(measure, load=load), rounds)
        placements = node.ask("/v1/cluster")["placements"]
    print_header("Link", "First token, 1 node, s", "2 nodes", "Speed-up", "Decoding", "Shared")
    print_row(
        f"{megabits:g} Mbit/s",
        *(median_range((run.first_token for run in runs), 1) for runs in (one, two)),
        ratios(one, two, lambda run: run.first_token),
        ratios(two, one, lambda run: run.replies[0].decode_rate),
        "yes" if any("prefill_stages" in placement for placement in placements) else "no",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("delays")
    parts.add_parser("speculation").add_argument("folder", type=Path)
    sharing = parts.add_parser("prefill")
    sharing.add_argument("--megabits", type=float, default=20)
    sharing.add_argument("--load", type=Load.parse, default=Load(1, 2000, 24))
    args = parser.parse_args()
    enter_private_network()
    with tempfile.TemporaryDirectory() as scratch:
        if args.part == "delays":
            delays(Path(scratch), args.rounds)
        elif args.part == "prefill":
            prefill(Path(scratch), args.rounds, args.megabits, args.load)
        else:
            speculation(Path(scratch), args.rounds, args.folder)


if __name__ == "__main__":
    main()
