"""Measure one key's time to first token while another key sends a burst, on two nodes.

python -m scripts.bench.burst [--load 500x100x16] [--prompt 64] [--layers 4]

It exits with 1 if the median takes over 3 times the idle time, plus one step.
"""

import argparse
import asyncio
import multiprocessing
import statistics
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from multiprocessing.synchronize import Event
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp

from inference.scheduler.scheduler import MAX_RUNNING, SchedulerConfig
from node.base.process import allow_open_files
from scripts.dev.loads import Load, measure, median_range, print_header, print_row, random_prompt
from scripts.dev.servers import Server, ringlet_cluster
from scripts.dev.shapes import make_model

CHATS = 10
PAUSE_SECONDS = 0.3  # Before each chat.
PATIENCE_SECONDS = 8.0  # For a chat that has the burst's own key.


async def first_token(url: str, model: str, key: str, prompt: int) -> float:
    """The seconds until a new prompt's first token."""
    body = {"model": model, "prompt": random_prompt(prompt), "max_tokens": 1}
    headers, began = {"Authorization": f"Bearer {key}"}, time.perf_counter()
    async with aiohttp.request(
        "POST", f"{url}/v1/completions", json=body, headers=headers
    ) as reply:
        reply.raise_for_status()
        await reply.read()
    return time.perf_counter() - began


async def chats(server: Server, key: str, prompt: int, count: int = CHATS) -> list[float]:
    """Times to first token, through each node in turn."""
    times = []
    for index in range(count):
        await asyncio.sleep(PAUSE_SECONDS)
        node = server.nodes[index % len(server.nodes)]
        times.append(await first_token(node.url, server.model, key, prompt))
    return times


def send_burst(url: str, model: str, key: str, load: Load, begun: Event) -> None:
    """Send all of `load` at once. It has its own process, so that it delays no measurement."""

    async def send(session: aiohttp.ClientSession) -> None:
        body = {"prompt": random_prompt(load.prompt_tokens), "max_tokens": load.reply_tokens}
        async with session.post(f"{url}/v1/completions", json=body | {"model": model}) as reply:
            reply.raise_for_status()

    async def send_all() -> None:
        headers, unlimited = {"Authorization": f"Bearer {key}"}, aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(headers=headers, connector=unlimited) as session:
            begun.set()
            await asyncio.gather(*(send(session) for _ in range(load.streams)))

    asyncio.run(send_all())


def step_seconds(server: Server, key: str) -> float:
    """The longer of a full prefill step and a full decode step, with nothing else running."""
    on_cpu = server.nodes[0].ask("/v1/cluster")["nodes"][0]["device"]["kind"] == "cpu"
    chunk = SchedulerConfig.of(stages=2, devices=2, supports_batching=True, on_cpu=on_cpu).chunk
    with_chunk, without = (min(asyncio.run(chats(server, key, n, 3))) for n in (chunk + 1, 1))
    replies = measure(server, Load(MAX_RUNNING, 2, 8)).replies
    gaps = [later - earlier for reply in replies for earlier, later in pairwise(reply.arrivals)]
    return max(with_chunk - without, statistics.median(gaps))


def report(title: str, times: Sequence[float], bound: float) -> None:
    within = sum(seconds <= bound for seconds in times)
    print_row(title, median_range(times, 2), f"{within} of {len(times)}")


def run(server: Server, load: Load, prompt: int) -> bool:
    head = server.nodes[0]
    batch_key, chat_key = (head.ask("/v1/keys", {"name": n})["key"] for n in ("batch", "chat"))
    step, idle = step_seconds(server, chat_key), asyncio.run(chats(server, chat_key, prompt))
    bound = 3 * statistics.median(idle) + step
    context = multiprocessing.get_context("spawn")
    arguments = head.url, server.model, batch_key, load, (begun := context.Event())
    (burst := context.Process(target=send_burst, args=arguments, daemon=True)).start()
    begun.wait()
    during = asyncio.run(chats(server, chat_key, prompt))
    left = head.ask("/v1/cluster")["active_requests"]
    same_key = f"over {PATIENCE_SECONDS:g}"
    with suppress(TimeoutError):
        waiting = first_token(head.url, server.model, batch_key, prompt)
        same_key = f"{asyncio.run(asyncio.wait_for(waiting, PATIENCE_SECONDS)):.2f}"
    burst.terminate()
    print(f"A step takes {step:.2f} s, so the bound is {bound:.2f} s.")
    print(f"After the last chat, {left} of the burst's requests were running or queued.\n")
    print_header("The chat", "First token, s", "Within the bound")
    report("Idle cluster", idle, bound)
    report("As the burst arrives", during[:1], bound)
    report("During the burst", during[1:], bound)
    print_row("With the burst's own key", same_key, "")
    if left <= MAX_RUNNING:
        sys.exit("The burst ended too soon to tell. Give a larger --load.")
    return statistics.median(during) <= bound


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--load", type=Load.parse, default=Load(500, 100, 16), help="the burst")
    parser.add_argument("--prompt", type=int, default=64, help="tokens in the chat's prompt")
    parser.add_argument("--layers", type=int, default=4, help="of the 400mb shape's 16")
    args = parser.parse_args()
    allow_open_files(4096)
    with TemporaryDirectory() as name:
        folder = make_model(Path(name), "400mb", layers=args.layers)
        with ringlet_cluster(folder, Path(name), 2) as server:
            is_fair = run(server, args.load, args.prompt)
    sys.exit(not is_fair)


if __name__ == "__main__":
    main()
