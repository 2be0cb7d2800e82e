"""Measure one stream's decode speed in tensor mode, against one node and mlx_lm.server.

    python -m scripts.bench.tensor

Each of the two ranks is pinned to a core, so it needs Linux.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from scripts.dev.loads import (
    Load,
    Run,
    interleave,
    measure,
    median_range,
    print_header,
    print_row,
    ratios,
)
from scripts.dev.servers import baseline_server, ringlet_cluster
from scripts.dev.shapes import make_model

ROUNDS = 61


def decode_rate(run: Run) -> float:
    return run.replies[0].decode_rate


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = make_model(scratch := Path(name), "400mb")
        mlx_lm = partial(baseline_server, folder, scratch, pinned=True, ranks=2, mode="tensor")
        with (
            ringlet_cluster(folder, scratch, 1, pinned=True) as one,
            mlx_lm() as theirs,
            mlx_lm(hinted=True) as hinted,
            ringlet_cluster(folder, scratch, 2, pinned=True, mode="tensor") as ours,
        ):
            servers = [one, theirs, hinted, ours]
            results = interleave(servers, partial(measure, load=Load(1, 16, 24)), ROUNDS)
            print_header(
                "Server",
                "Tokens/s",
                "To 1 node",
                "To mlx-lm's",
                "To it hinted",
                "CPU, s",
                "Peak, GB",
            )
            for server, runs in zip(servers, results, strict=True):
                speedups = (ratios(runs, other, decode_rate) for other in results[:3])
                peak = f"{server.peak_memory() / 1e9:.2f}"
                cpu = median_range((run.cpu_seconds for run in runs), 1)
                print_row(
                    server.name, median_range(map(decode_rate, runs), 1), *speedups, cpu, peak
                )
            print("Draft tokens accepted:", one.draft_tokens()[0] + ours.draft_tokens()[0])


if __name__ == "__main__":
    main()
