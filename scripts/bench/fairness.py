"""Measure the longest gap in one model's stream while another model loads and reads a prompt.

python -m scripts.bench.fairness [--shape 1500mb] [--prompt 600]
"""

import argparse
import asyncio
import shutil
import statistics
import time
from collections.abc import Awaitable
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

from scripts.dev.loads import print_header, print_row, random_prompt, stream
from scripts.dev.servers import Server, ringlet_cluster
from scripts.dev.shapes import SHAPES, make_model

STREAMING_SHAPE = "400mb"
ALONE_SECONDS = 3
REPLY = 2000  # Tokens. The stream is closed before it ends.


async def measure(server: Server, other: str, prompt: int) -> None:
    arrivals: list[float] = []
    arrived = asyncio.Event()

    def on_text() -> None:
        arrivals.append(time.perf_counter())
        arrived.set()

    async def next_token() -> None:
        arrived.clear()
        await asyncio.wait_for(arrived.wait(), 120)

    async def report(title: str, work: Awaitable[object]) -> None:
        await next_token()
        first, began = len(arrivals) - 1, time.perf_counter()
        await work
        seconds = time.perf_counter() - began
        await next_token()
        gaps = [later - earlier for earlier, later in pairwise(arrivals[first:])]
        median, rate = statistics.median(gaps), len(gaps) / sum(gaps)
        print_row(title, f"{seconds:.1f}", f"{rate:.1f}", f"{median:.2f}", f"{max(gaps):.2f}")

    streaming = asyncio.create_task(stream(server, random_prompt(8), REPLY, on_text=on_text))
    print_header("The other model", "For, s", "Stream, tokens/s", "Median gap, s", "Longest gap, s")
    await report("Is absent", asyncio.sleep(ALONE_SECONDS))
    load = asyncio.to_thread(server.nodes[0].ask, "/v1/cluster/load", {"model": other})
    await report("Is profiled, loaded and warmed up", load)
    request = stream(replace(server, model=other), random_prompt(prompt), 1)
    await report(f"Reads {prompt} tokens", request)
    streaming.cancel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="1500mb", help="the other model")
    parser.add_argument("--prompt", type=int, default=600, help="tokens in its prompt")
    args = parser.parse_args()
    with TemporaryDirectory() as name:
        scratch = Path(name)
        other = Path(shutil.move(make_model(scratch, args.shape), scratch / "other"))
        folder, options = make_model(scratch, STREAMING_SHAPE), ["--model-dir", str(other)]
        with ringlet_cluster(folder, scratch, 1, options=options) as server:
            asyncio.run(measure(server, other.name, args.prompt))


if __name__ == "__main__":
    main()
