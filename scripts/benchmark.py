"""Compare ringlet with mlx_lm.server through HTTP, interleaved, on the same random weights.

python -m scripts.benchmark --shape 8b
"""

import argparse
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from scripts.contenders import Contender, mlx_lm_server, ringlet
from scripts.loads import Load, interleave, measure, print_head, print_row, ratios, spread
from scripts.shapes import SHAPES, make_model


def compare(contenders: Sequence[Contender], loads: Sequence[Load], rounds: int) -> None:
    """Print a table. Each ratio is to the contender before, round by round."""
    print_head("Streams", "Server", "First token, ms", "Tokens/s", "To the row above", "Peak, GB")
    for load in loads:
        results = interleave(contenders, partial(measure, load=load), rounds)
        time.sleep(2.5)  # Memory is reported once a second, and then relayed.
        for i, (contender, runs) in enumerate(zip(contenders, results, strict=True)):
            print_row(
                load.streams,
                contender.name,
                spread((run.first_token * 1000 for run in runs), 0),
                spread((run.rate for run in runs), 1),
                ratios(runs, results[i - 1], lambda run: run.rate) if i else "",
                f"{contender.peak_memory() / 1e9:.2f}",
            )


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
        folder = make_model(scratch, args.shape, args.bits)
        servers = [mlx_lm_server(folder, scratch, pinned=args.pin)]
        servers += [ringlet(folder, scratch, count, pinned=args.pin) for count in args.nodes]
        loads = [Load(n, args.prompt_tokens, args.reply_tokens) for n in sorted(args.streams)]
        with ThreadPoolExecutor() as starter:
            contenders = list(starter.map(stack.enter_context, servers))
        compare(contenders, loads, args.rounds)


if __name__ == "__main__":
    main()
