"""Measure a mixture of experts with some of them on disk, against the same model in memory.

    python -m scripts.bench.offload
    python -m scripts.bench.offload --shape 30b-a3b --layers 8 --bits 4 --mlx-vlm

Without --shape it runs Granite, whose routing is trained, and downloads it on first use. Each row
is printed as it finishes. It exits with a nonzero status if a node exceeds its budget, or if
Granite's text differs.
"""

import argparse
import asyncio
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from inference.core.direct_io import read_speed
from inference.core.footprint import Footprint
from inference.core.spec import Dtype
from node.memory.expert_pools import POOL_SHARE, USUAL_DEMAND
from scripts.dev.loads import Reply, print_header, print_row, stream
from scripts.dev.servers import Server, ringlet_cluster
from scripts.dev.shapes import SHAPES, make_model

T = TypeVar("T")

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS = (
    "The history of the printing press begins",
    "def merge_sort(items):\n",
    "To bake bread at home, first",
)
REPORT_SECONDS = 2.5  # Nodes report their counts once a second, and then these are relayed.


@dataclass(frozen=True)
class Timing:
    """The seconds of one token or one prompt, and what it took from the disks."""

    seconds: float
    bytes_read: float
    hit_rate: float | None
    share: float  # Of the experts, in memory.


def in_child(job: Callable[..., T], *args: Any) -> T:
    """Run `job` in a process of its own, so that this one holds no device memory."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(job, args)


def offloaded_footprint(folder: Path, dtype: Dtype | None) -> Footprint:
    from inference.backend.loader.shards import profile_model

    profile = profile_model(folder, dtype).offloaded()
    return profile.footprint(0, len(profile.layers))


def budget_for(footprint: Footprint, share: float) -> int:
    """The --memory at which one node holds `share` of the experts."""
    return footprint.size(USUAL_DEMAND) + int(footprint.experts * share / POOL_SHARE) + 2


class Bench:
    """Starts clusters for one model, and measures each in the same way."""

    def __init__(self, folder: Path, scratch: Path, dtype: Dtype | None, args: argparse.Namespace):
        self.folder, self._scratch, self._dtype, self._args = folder, scratch, dtype, args
        # Random weights repeat one token if decoded greedily, and would never miss an expert.
        self._sampling: dict[str, Any] = {"temperature": int(bool(args.shape)), "seed": 1}

    def decode(self, server: Server) -> tuple[Timing, list[str]]:
        """One token's timing, and the replies."""
        prompts = PROMPTS[: self._args.prompts]
        for prompt in prompts:  # These fill the pool, and the prefix cache.
            self._reply(server, prompt, 2)
        first = _counts(server)
        for prompt in prompts:
            body = {"model": server.model, "prompt": prompt, "max_tokens": 1}
            server.nodes[0].ask("/v1/completions", body)
        # The timed requests will read as much again for their prompts, which is not decoding.
        before = {key: 2 * count - first[key] for key, count in _counts(server).items()}
        replies = [self._reply(server, prompt, self._args.tokens) for prompt in prompts]
        seconds = statistics.mean(1 / reply.decode_rate for reply in replies)
        tokens = sum(reply.tokens - 1 for reply in replies)
        timing = _timing(seconds, before, _counts(server), tokens)
        return timing, [reply.text for reply in replies]

    def prefill(self, server: Server) -> Timing:
        if self._args.shape:  # A GPU compiles kernels for the first prompt of a length.
            self._long_prompt(server, skip=1)
        before = _counts(server)
        return _timing(self._long_prompt(server), before, _counts(server), 1)

    def _long_prompt(self, server: Server, skip: int = 0) -> float:
        """The seconds to the first token of a prompt of real prose."""
        text = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
        ids = Tokenizer.from_file(str(self.folder / "tokenizer.json")).encode(text).ids
        body = {"model": server.model, "prompt": ids[skip:][: self._args.prompt], "max_tokens": 1}
        started = time.perf_counter()
        server.nodes[0].ask("/v1/completions", body)
        return time.perf_counter() - started

    def _reply(self, server: Server, prompt: str, tokens: int) -> Reply:
        return asyncio.run(stream(server, prompt, tokens, **self._sampling))

    @contextmanager
    def cluster(self, nodes: int, budget: int | None) -> Iterator[Server]:
        home = self._scratch / f"{nodes} of {budget}"
        home.mkdir()
        settings = f'version = 1\n[models."{self.folder.name}"]\noffload = true\ndraft = "off"\n'
        (home / "settings.toml").write_text(settings)
        options = ["--disk-cache", "off", *(["--memory", str(budget)] if budget else [])]
        options += ["--dtype", self._dtype] if self._dtype else []
        with ringlet_cluster(
            self.folder, self._scratch, nodes, options=options, name=home.name
        ) as server:
            yield server


def _counts(server: Server) -> dict[str, float]:
    in_memory = {"resident_share": 1, "hits": 0, "misses": 0, "bytes_read": 0}
    time.sleep(REPORT_SECONDS)
    (placement,) = server.nodes[0].ask("/v1/cluster")["placements"]
    return {key: placement.get("offload", in_memory)[key] for key in in_memory}


def _timing(
    seconds: float, before: dict[str, float], after: dict[str, float], count: int
) -> Timing:
    hits, misses, read = (after[key] - before[key] for key in ("hits", "misses", "bytes_read"))
    hit_rate = hits / (hits + misses) if hits + misses else None
    return Timing(seconds, read / count, hit_rate, after["resident_share"])


def allowed(resident: Timing, offloaded: Timing, disk: float) -> tuple[float, float]:
    """The most of the resident speed that a disk allows, if reads precede computing or overlap it.

    A layer's experts are known only once its router has run, so one reply's reads precede.
    """
    reading = offloaded.bytes_read / disk
    return resident.seconds / (resident.seconds + reading), resident.seconds / max(
        resident.seconds, reading
    )


def print_timing(name: str, own: Timing, resident: Timing, disk: float) -> None:
    ratio, (in_turn, overlapped) = resident.seconds / own.seconds, allowed(resident, own, disk)
    print_row(
        name,
        f"{own.share:.0%}",
        f"{own.seconds * 1000:,.1f}",
        "" if own.hit_rate is None else f"{own.hit_rate:.0%}",
        f"{own.bytes_read / 1e6:,.0f}",
        f"{ratio:.2f}",
        f"{in_turn:.2f}; {overlapped:.2f}",
        f"{ratio / in_turn:.2f}",
    )


def decode_by_mlx_vlm(folder: Path, copy: Path, pool: int, tokens: int) -> Timing:
    """mlx-vlm's offload, on its repacked `copy`. Its reads come from the page cache."""
    import inference.backend  # noqa: F401 (loads OpenBLAS, which must come before MLX)

    # isort: split
    import mlx.core as mx
    from mlx_vlm.moe_offload import repack
    from mlx_vlm.utils import load_model

    from inference.backend.compat.layer_caches import make_layer_caches
    from inference.backend.compat.vlm import VlmTextModel

    if not copy.exists():
        repack(str(folder), str(copy))
    whole: Any = load_model(copy, expert_cache_gb=pool / 1e9)
    model, token = VlmTextModel(whole), mx.array([[1]])
    unknown = {"bytes_read": 0, "resident_share": 0}
    cache, marks = make_layer_caches(model), []
    for count in (tokens // 2, tokens):  # The first round warms it up.
        for _ in range(count):
            mx.eval(token := mx.random.categorical(model(token, cache=cache)))
        marks.append((time.perf_counter(), whole.moe_offload_store.stats() | unknown))
    (started, before), (ended, after) = marks
    return _timing((ended - started) / tokens, before, after, tokens)


def run(bench: Bench, footprint: Footprint, args: argparse.Namespace) -> tuple[Timing, bool]:
    """Print the table. Return the resident token's timing, and whether every check passed."""
    file = max(bench.folder.glob("*.safetensors"), key=lambda each: each.stat().st_size)
    os.sync()  # A direct read would first have to write a new file out.
    disk = read_speed(file, 2**30)
    print(f"The disk reads {disk / 1e9:.2f} GB/s past the page cache. ", end="")
    print(f"The experts take {footprint.experts / 1e9:.2f} GB of memory.\n")
    titles = "Experts in memory", "ms", "Hit rate", "Read, MB", "Speed, to resident"
    print_header("", *titles, "The disk allows: in turn; overlapped", "To that, in turn")
    *larger, least = sorted(args.shares, reverse=True)
    checks: list[bool] = []

    def decode(name: str, server: Server) -> Timing:
        own, texts = bench.decode(server)
        print_timing(f"A token, {name}", own, resident, disk)
        verdict = "equal" if texts == expected else "differs"
        print_note(f"Text, {name}: {verdict}")
        checks.append(texts == expected or bool(args.shape))  # A shape may not be in float32.
        checks.append(print_peaks(name, server))
        return own

    with ExitStack() as running:
        whole = running.enter_context(bench.cluster(1, None))
        resident, expected = bench.decode(whole)
        print_timing("A token, resident", resident, resident, disk)
        for share in larger:
            with bench.cluster(1, budget_for(footprint, share)) as server:
                decode(f"one node at {share:g}", server)
        smallest = running.enter_context(bench.cluster(1, budget_for(footprint, least)))
        alone = decode(f"one node at {least:g}", smallest)
        if not args.one_node:
            with bench.cluster(2, budget_for(footprint, least)) as server:
                pair = decode(f"two nodes, each with the memory for {least:g}", server)
            ratio = alone.seconds / pair.seconds
            bound = allowed(resident, pair, disk)[0] / allowed(resident, alone, disk)[0]
            cells = (f"{figure:.2f}" for figure in (ratio, bound, ratio / bound))
            print_row("Two nodes, to one", "", "", "", "", *cells)
        if args.prompt:
            # On a CPU each takes minutes, on a core of its own. A GPU would be shared.
            is_on_cpu = whole.nodes[0].ask("/v1/cluster")["nodes"][0]["device"]["kind"] == "cpu"
            with ThreadPoolExecutor(2 if is_on_cpu else 1) as threads:
                base, own = threads.map(bench.prefill, (whole, smallest))
            print_timing(f"A prompt of {args.prompt:,}, resident", base, base, disk)
            print_timing(f"A prompt of {args.prompt:,}, one node at {least:g}", own, base, disk)
            checks.append(print_peaks("after that prompt", smallest))
    return resident, all(checks)


def print_peaks(name: str, server: Server) -> bool:
    """Print MLX's peak on each node, and return whether all are within their budgets."""
    memory = [node["memory"] for node in server.nodes[0].ask("/v1/cluster")["nodes"]]
    peaks = (f"{each['peak'] / 1e6:,.0f} of {each['budget'] / 1e6:,.0f} MB" for each in memory)
    print_note(f"Peak memory, {name}: {'; '.join(peaks)}")
    return all(each["peak"] <= each["budget"] for each in memory)


def print_note(text: str) -> None:
    print_row(text, *[""] * 7)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, help="random weights, in place of Granite")
    parser.add_argument("--bits", type=int, choices=(4, 8), help="quantize the random weights")
    parser.add_argument("--layers", type=int, help="keep only that many of the shape's")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.5, 0.25], help="resident")
    parser.add_argument("--tokens", type=int, default=20, help="in each reply")
    parser.add_argument("--prompts", type=int, choices=range(1, len(PROMPTS) + 1), default=2)
    parser.add_argument("--prompt", type=int, default=1000, help="the long one's tokens, or 0")
    parser.add_argument("--one-node", action="store_true", help="leave out the row for two")
    parser.add_argument("--mlx-vlm", action="store_true", help="run its moe_offload too")
    args = parser.parse_args()
    dtype: Dtype | None
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        if args.shape:
            folder, dtype = make_model(scratch, args.shape, args.bits, args.layers), None
        else:
            patterns = ["*.json", "*.txt", "*.safetensors"]
            folder, dtype = Path(snapshot_download(GRANITE, allow_patterns=patterns)), "float32"
        footprint = in_child(offloaded_footprint, folder, dtype)
        if not footprint.experts:
            parser.error("that shape has no experts")
        resident, has_passed = run(Bench(folder, scratch, dtype, args), footprint, args)
        for share in args.shares if args.mlx_vlm else ():
            pool = int(share * footprint.experts)
            theirs = in_child(decode_by_mlx_vlm, folder, scratch / "repacked", pool, args.tokens)
            cells = f"{theirs.seconds * 1000:,.1f}", f"{theirs.hit_rate:.0%}", ""
            ratio = f"{resident.seconds / theirs.seconds:.2f}"
            print_row(
                "A token, mlx-vlm, from the page cache", f"{share:.0%}", *cells, ratio, "", ""
            )
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
