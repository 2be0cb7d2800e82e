"""Compare ringlet's latency, throughput and memory with the libraries' servers', over HTTP.

    python -m scripts.bench.serving --shape 8b

The servers take turns, on the same random weights.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from scripts.dev.loads import (
    Load,
    interleave,
    measure,
    median_range,
    print_header,
    print_row,
    random_prompt,
    ratios,
    stream,
)
from scripts.dev.servers import Server, baseline_server, ringlet_cluster
from scripts.dev.shapes import SHAPES, make_model


def compare(servers: Sequence[Server], loads: Sequence[Load], rounds: int) -> None:
    """Print a row for each load and server."""
    speeds = "First token, ms", "Tokens/s", *_ratio_titles(servers)
    print_header("Load", "Server", *speeds, "CPU, s", "Cores busy", "Peak, GB")
    cached = Counter[str]()
    for load in loads:
        results = interleave(servers, partial(measure, load=load), rounds)
        relative = _ratio_cells(servers, [[run.rate for run in runs] for runs in results])
        time.sleep(2.5)  # Memory is reported once a second, and then relayed.
        for server, runs, cells in zip(servers, results, relative, strict=True):
            cached[server.name] += sum(reply.cached for run in runs for reply in run.replies)
            print_row(
                load,
                server.name,
                median_range((run.first_token * 1000 for run in runs), 0),
                median_range((run.rate for run in runs), 1),
                *cells,
                median_range((run.cpu_seconds for run in runs), 1),
                median_range((run.cpu_seconds / run.seconds for run in runs), 2),
                f"{server.peak_memory() / 1e9:.2f}",
            )
    accepted = sum(server.draft_tokens()[0] for server in servers if server.nodes)
    print(f"Prompt tokens found cached: {dict(cached)}. Draft tokens accepted: {accepted}.")


def decoding(servers: Sequence[Server], prompt_tokens: int, reply: int, rounds: int) -> None:
    """Print the speed of decoding after a long prompt. Every round sends the same one."""
    prompt = random_prompt(prompt_tokens)
    rates = interleave(servers, lambda s: asyncio.run(stream(s, prompt, reply)).decode_rate, rounds)
    print_header("Server", f"Tokens/s after {prompt_tokens}", *_ratio_titles(servers))
    for server, own, cells in zip(servers, rates, _ratio_cells(servers, rates), strict=True):
        print_row(server.name, median_range(own, 1), *cells)


def conversations(cluster: Server, count: int, turns: int = 4, turn_tokens: int = 64) -> None:
    """Print how many prompt tokens are computed for conversations that go through every node."""

    async def converse(number: int) -> int:
        prompt, computed = "", 0
        for turn in range(turns):
            prompt += random_prompt(turn_tokens)
            ingress = cluster.nodes[(number + turn) % len(cluster.nodes)]
            reply = await stream(replace(cluster, url=ingress.url), prompt, 4)
            computed += len(prompt) - reply.cached
        return computed

    async def all_computed() -> int:
        return sum(await asyncio.gather(*map(converse, range(count))))

    ratio = asyncio.run(all_computed()) / (count * turns * turn_tokens)
    copies = len(cluster.nodes[0].ask("/v1/cluster")["placements"])
    print(f"{count} conversations on {copies} replicas computed {ratio:.3f} of their new tokens.")


def let_replicas_start(cluster: Server, load: Load) -> None:
    """Repeat a load until every node has a replica, or a few times. Say how many there are."""
    for _ in range(4):
        measure(cluster, load)
        placements = cluster.nodes[0].ask("/v1/cluster")["placements"]
        if (ready := sum(each["state"] == "ready" for each in placements)) == len(cluster.nodes):
            break
    print(f"{cluster.name}: {ready} replicas")


def _ratio_titles(servers: Sequence[Server]) -> list[str]:
    ours = next(server for server in servers if server.nodes)
    return ["To the quicker baseline", f"To {ours.name.removeprefix('ringlet, ')}"]


def _ratio_cells(servers: Sequence[Server], rates: Sequence[Sequence[float]]) -> list[list[str]]:
    """Each server's rates, round by round, over the quicker baseline's and our first cluster's."""
    first = next(index for index, server in enumerate(servers) if server.nodes)
    quicker = max(rates[:first], key=statistics.median, default=None)
    return [
        [
            ratios(own, quicker, float) if quicker and index >= first else "",
            ratios(own, rates[first], float) if index > first else "",
        ]
        for index, own in enumerate(rates)
    ]


def gaps(servers: Sequence[Server], prompt_tokens: int, rounds: int) -> None:
    """Print how long a stream stalls while a prompt of `prompt_tokens` is prefilled beside it."""

    async def longest_gaps(server: Server) -> tuple[float, float]:
        """The longest gap of a stream alone, and of one that a long prompt interrupts."""
        alone, is_under_way = await stream(server, random_prompt(16), 16), asyncio.Event()

        async def interrupt() -> None:
            await is_under_way.wait()
            await stream(server, random_prompt(prompt_tokens), 1)

        steady = stream(server, random_prompt(16), 32, on_text=is_under_way.set)
        beside, _ = await asyncio.gather(steady, interrupt())
        return alone.longest_gap, beside.longest_gap

    print_header("Server", "Longest gap alone, ms", f"Beside a prompt of {prompt_tokens} tokens")
    results = interleave(servers, lambda each: asyncio.run(longest_gaps(each)), rounds)
    for server, runs in zip(servers, results, strict=True):
        print_row(server.name, *(median_range((run[i] * 1000 for run in runs), 0) for i in (0, 1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="400mb")
    parser.add_argument("--bits", type=int, choices=(4, 8), help="quantize the weights")
    parser.add_argument("--layers", type=int, help="keep only that many")
    parser.add_argument("--nodes", type=int, nargs="+", default=[1, 2])
    parser.add_argument(
        "--loads",
        type=Load.parse,
        nargs="*",
        default=[Load(streams, 128, 128) for streams in (1, 8, 16)],
        help="each as STREAMSxPROMPTxREPLY, in tokens",
    )
    parser.add_argument("--baselines", nargs="*", choices=("mlx_lm", "mlx_vlm"), default=["mlx_lm"])
    parser.add_argument("--unsplit", action="store_true", help="leave placement to the cluster")
    parser.add_argument("--decoding", type=int, metavar="TOKENS", help="after such a prompt")
    parser.add_argument("--conversations", type=int, metavar="COUNT", help="interleave that many")
    parser.add_argument("--gaps", type=int, metavar="TOKENS", help="a stream beside such a prompt")
    parser.add_argument(
        "--ring", action="store_true", help="the first load against mlx-lm's pipeline too (8b only)"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--pin", action="store_true", help="give each process one core (Linux)")
    args = parser.parse_args()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder = make_model(scratch, args.shape, args.bits, args.layers)
        launches = [
            *(baseline_server(folder, scratch, each, pinned=args.pin) for each in args.baselines),
            *(
                ringlet_cluster(folder, scratch, count, pinned=args.pin, split=not args.unsplit)
                for count in args.nodes
            ),
        ]
        with ThreadPoolExecutor() as starter:
            servers = list(starter.map(stack.enter_context, launches))
        if args.ring:  # First, while there is memory for one more copy of the model.
            ranks = args.nodes[-1]
            with baseline_server(folder, scratch, pinned=args.pin, ranks=ranks) as ring:
                compare([ring, servers[-1]], args.loads[:1], args.rounds)
        if args.unsplit and args.loads and args.loads[0].streams > 1:
            let_replicas_start(servers[-1], args.loads[0])
        compare(servers, args.loads, args.rounds)
        if args.conversations:
            conversations(servers[-1], args.conversations)
        if args.decoding:
            decoding(servers, args.decoding, 64, args.rounds)
        if args.gaps:
            gaps(servers, args.gaps, args.rounds)


if __name__ == "__main__":
    main()
