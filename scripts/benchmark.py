"""Compare ringlet with mlx_lm.server through HTTP, interleaved, on the same random weights.

python -m scripts.benchmark --shape 8b
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import statistics
import string
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from scripts.contenders import Contender, mlx_lm_server, ringlet

_LLAMA = {"model_type": "llama", "rms_norm_eps": 1e-5, "max_position_embeddings": 32768}
SHAPES: dict[str, tuple[dict[str, Any], str]] = {
    "8b": (
        _LLAMA
        | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
        | {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
        | {"tie_word_embeddings": False},
        "bfloat16",
    ),
    "400mb": (
        _LLAMA
        | {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 16}
        | {"num_attention_heads": 12, "num_key_value_heads": 4, "vocab_size": 4096},
        "float32",
    ),
}


@dataclass(frozen=True)
class Load:
    streams: int
    prompt_tokens: int
    reply_tokens: int


@dataclass(frozen=True)
class Run:
    first_token: float  # Seconds, the median over streams.
    rate: float  # All streams' tokens over the whole run's time, prefill included.


def make_model(folder: Path, shape: str, bits: int | None) -> None:
    from scripts.checkpoints import write_tokenizer, write_weights

    config, dtype = SHAPES[shape]
    write_weights(folder, config, dtype=dtype, bits=bits)
    write_tokenizer(folder, config["vocab_size"])


async def _stream(
    session: aiohttp.ClientSession, contender: Contender, load: Load
) -> tuple[float, int]:
    body = {
        "model": contender.model,
        # A letter is a token, and random prompts share no prefix.
        "prompt": "".join(random.choices(string.ascii_letters, k=load.prompt_tokens)),
        "max_tokens": load.reply_tokens,
        "temperature": 1,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    started, first, tokens = time.perf_counter(), None, None
    async with session.post(f"{contender.url}/v1/completions", json=body) as response:
        response.raise_for_status()
        async for line in response.content:
            if line.startswith(b"data: {"):
                chunk = json.loads(line.removeprefix(b"data: "))
                if first is None and any(choice["text"] for choice in chunk["choices"]):
                    first = time.perf_counter() - started
                if chunk.get("usage"):
                    tokens = chunk["usage"]["completion_tokens"]
    assert first is not None and tokens is not None, f"{contender.name} sent no whole reply"
    return first, tokens


async def measure(contender: Contender, load: Load) -> Run:
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=None)) as session:
        started = time.perf_counter()
        streams = (_stream(session, contender, load) for _ in range(load.streams))
        firsts, tokens = zip(*await asyncio.gather(*streams), strict=True)
        return Run(statistics.median(firsts), sum(tokens) / (time.perf_counter() - started))


def _spread(values: Sequence[float], digits: int) -> str:
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def compare(contenders: Sequence[Contender], loads: Sequence[Load], rounds: int) -> None:
    """Print a table. Each ratio is to the contender before, round by round."""
    print("| Streams | Server | First token, ms | Tokens/s | To the row above | Peak, GB |")
    print("|---|---|---|---|---|---|")
    for load in loads:
        # The first round warms up.
        runs = [[asyncio.run(measure(c, load)) for c in contenders] for _ in range(rounds + 1)][1:]
        time.sleep(2.5)  # Memory is reported once a second, and then relayed.
        for i, contender in enumerate(contenders):
            cells = [
                str(load.streams),
                contender.name,
                _spread([run[i].first_token * 1000 for run in runs], 0),
                _spread([run[i].rate for run in runs], 1),
                _spread([run[i].rate / run[i - 1].rate for run in runs], 2) if i else "",
                f"{contender.peak_memory() / 1e9:.2f}",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="400mb")
    parser.add_argument("--bits", type=int, choices=(4, 8), help="quantize the weights")
    parser.add_argument("--nodes", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8, 16])
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--reply-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--pin", action="store_true", help="give each process one core (Linux)")
    args = parser.parse_args()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder = scratch / args.shape
        # In a process of its own, so that this one holds none of the device.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(make_model, (folder, args.shape, args.bits))
        servers = [mlx_lm_server(folder, scratch, pinned=args.pin)]
        servers += [ringlet(folder, scratch, count, pinned=args.pin) for count in args.nodes]
        loads = [Load(n, args.prompt_tokens, args.reply_tokens) for n in sorted(args.streams)]
        with ThreadPoolExecutor() as starter:
            contenders = list(starter.map(stack.enter_context, servers))
        compare(contenders, loads, args.rounds)


if __name__ == "__main__":
    main()
