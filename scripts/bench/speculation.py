"""Measure the speed of decoding with drafts, against the same model with `draft = "off"`.

    sudo python -m scripts.bench.speculation trained FOLDER [--pair MODEL_FOLDER DRAFT_FOLDER]
    python -m scripts.bench.speculation replayed

`trained` takes the folder that scripts.dev.train_mtp wrote, and pins each node to a core. Its two
nodes run in network namespaces, so it needs Linux, root and `ip`. `replayed` is for a GPU, and has
random weights: see scripts.bench.replay.
"""

import argparse
import asyncio
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from node.base.process import NodeProcess
from scripts.bench import replay
from scripts.bench.links import slow_cluster
from scripts.dev.loads import Reply, median_range, print_header, print_row, ratios, stream
from scripts.dev.servers import Server, on_core
from scripts.dev.slow_lan import enter_private_network

HEADER = ("Drafts", "Off, tokens/s", "On, tokens/s", "Speed-up", "Draft tokens accepted")
NGRAM = 4  # A reply repeats where this many tokens in a row have come before.
REPLAYED_ROWS = ("one", "streams", "wrong", "two", "lookup")
TOPICS = ("how tides work", "why bread rises", "what a comet is", "how a bicycle stays upright")

Prompts = Sequence[str | list[int]]  # Sent together.


def compare(
    title: str,
    off: Server,
    on: Server,
    rounds: Sequence[Prompts],
    ask: Callable[[Server, str | list[int]], Any],
) -> None:
    """Print one row. The servers take turns, and the first of `rounds` only warms them up."""

    async def together(server: Server, prompts: Prompts) -> list[Reply]:
        return list(await asyncio.gather(*(ask(server, prompt) for prompt in prompts)))

    def rate(replies: list[Reply]) -> float:
        """Tokens a second of all streams, from the first one's first token."""
        first, last = min(r.arrivals[0] for r in replies), max(r.arrivals[-1] for r in replies)
        return sum(reply.tokens - 1 for reply in replies) / (last - first)

    def run(prompts: Prompts) -> list[list[Reply]]:
        return [asyncio.run(together(server, prompts)) for server in (off, on)]

    run(rounds[0])
    before = on.draft_tokens()
    plain, drafted = zip(*map(run, rounds[1:]), strict=True)
    accepted, sent = (now - was for now, was in zip(on.draft_tokens(), before, strict=True))
    texts = [[reply.text for replies in each for reply in replies] for each in (plain, drafted)]
    rates = (median_range(map(rate, each), 1) for each in (plain, drafted))
    note = "" if texts[0] == texts[1] else " (THE TEXTS DIFFER)"
    print_row(title + note, *rates, ratios(drafted, plain, rate), f"{accepted} of {sent}")


def make_home(home: Path, drafts: Mapping[str, str]) -> Path:
    home.mkdir()
    lines = (f'models.{model}.draft = "{draft}"\n' for model, draft in drafts.items())
    (home / "settings.toml").write_text("version = 1\n" + "".join(lines))
    return home


def link_models(scratch: Path, folders: Mapping[str, Path]) -> Path:
    (models := scratch / "models").mkdir()
    for name, folder in folders.items():
        (models / name).symlink_to(folder.absolute())
    return models


@contextmanager
def cluster(
    home: Path, models: Path, count: int, prefix: Sequence[str]
) -> Iterator[list[NodeProcess]]:
    """Start `count` nodes on loopback, without waiting for them."""
    options = ["--model-dir", str(models), "--min-nodes", str(count)]
    options += ["--disk-cache", "off"]  # Or each model would find the other's prompts there.
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                NodeProcess(name, home, home / f"{name}.log", options, prefix=prefix)
            )
            for name in (f"n{index}" for index in range(count))
        ]


def load(node: NodeProcess, model: str, draft: str, stages: int = 1) -> Server:
    node.wait_for_members(stages)
    placed = node.ask("/v1/cluster/load", {"model": model})
    assert (placed["draft"], len(placed["stages"])) == (draft, stages), placed
    return Server(model, node.url, model, nodes=[node])


def repeats(tokenizer: Tokenizer, prompt: str, reply: str) -> tuple[float, float]:
    """The shares of a reply's n-grams that are in its prompt, and that are anywhere before."""
    before, new = (tokenizer.encode(text).ids for text in (prompt, reply))
    tokens = before + new
    grams = [tuple(tokens[max(0, end - NGRAM) : end]) for end in range(1, len(tokens) + 1)]
    own = range(len(before), len(grams))
    copied = sum(grams[at] in grams[: len(before)] for at in own)
    return copied / len(own), sum(grams[at] in grams[:at] for at in own) / len(own)


def trained(scratch: Path, folder: Path, pair: list[Path] | None, rounds: int, tokens: int) -> None:
    """The rows for a model with a trained head, on the held-out prompts that it copies least."""

    def greedy(server: Server, prompt: str | list[int]) -> Any:
        return stream(server, prompt, tokens, 0)

    def least(index: int, what: str) -> list[Prompts]:
        # The warm-up has a prompt of its own, since a head does not see a prompt that is cached.
        chosen = sorted(shares, key=lambda prompt: shares[prompt][index])[: rounds + 1][::-1]
        copied, repeated = (
            median_range((100 * shares[p][i] for p in chosen[1:]), 0) for i in (0, 1)
        )
        print(f"{what}: {copied}% of {NGRAM}-grams are from the prompt, and {repeated}% repeat.")
        return [[prompt] for prompt in chosen]

    folders = dict.fromkeys(("off", "auto", "lookup"), folder)
    drafts = {"off": "off", "lookup": "lookup", "large": "off", "drafted": "small"}
    if pair:
        folders |= {"large": pair[0], "drafted": pair[0], "small": pair[1]}
    models, home = link_models(scratch, folders), make_home(scratch / "one", drafts)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    figures = json.loads((folder / "training.json").read_text())
    print("Acceptance on held-out text, by depth:", figures["acceptance_on_held_out_text"])
    with cluster(home, models, 1, on_core(0)) as (node,):
        off = load(node, "off", "off")
        held_out = json.loads((folder / "prompts.json").read_text()).values()
        replies = {prompt: asyncio.run(greedy(off, prompt)) for prompt in held_out}
        shares = {
            p: repeats(tokenizer, p, r.text) for p, r in replies.items() if r.tokens == tokens
        }
        prompts, hardest = least(0, "Replies"), least(1, "The least repetitive replies")
        print_header(*HEADER)
        compare("Its head, 1 node", off, load(node, "auto", "mtp"), prompts, greedy)
        with slow_cluster(scratch / "two", models, 2) as (first, link):
            split, link.delay = load(first, "auto", "mtp", 2), 0.005
            compare("Its head, 2 nodes 5 ms apart", off, split, prompts, greedy)
        if pair:
            large, drafted = load(node, "large", "off"), load(node, "drafted", "small")
            questions = [[f"An explanation of {topic}:\n\n"] for topic in TOPICS]
            compare("A draft model", large, drafted, questions, greedy)
        compare("Lookup alone, 1 node", off, load(node, "lookup", "lookup"), prompts, greedy)
        node.ask("/v1/cluster/unload", {"model": "auto"})
        again = load(node, "auto", "mtp")
        compare("Its head, 1 node, least repetitive", off, again, hardest, greedy)


def replayed(scratch: Path, args: argparse.Namespace) -> None:
    """The rows for random weights, with a head whose acceptance is replayed."""

    def row(title: str, on: Server, acceptance: float, streams: int = 1) -> None:
        rounds = [
            [replay.prompt_with(acceptance, args.prompt, args.shape) for _ in range(streams)]
            for _ in range(args.rounds + 1)
        ]
        compare(title, off, on, rounds, lambda server, p: stream(server, p, args.tokens, 0))

    folder, head = replay.make_model_and_head(scratch, args.shape, args.layers)
    models = link_models(scratch, dict.fromkeys(("off", "on", "lookup"), folder) | {"head": head})
    drafts, rate = {"off": "off", "on": "head", "lookup": "lookup"}, args.acceptance
    with ExitStack() as stack:
        (node,) = stack.enter_context(
            cluster(make_home(scratch / "one", drafts), models, 1, replay.NODE_PREFIX)
        )
        off = load(node, "off", "off")
        print_header(*HEADER)
        if {"one", "streams", "wrong"} & {*args.rows}:
            on = load(node, "on", "head")
            if "one" in args.rows:
                row(f"{rate:.0%} replayed, 1 node", on, rate)
            if "streams" in args.rows:
                row(f"{rate:.0%} replayed, 4 streams", on, rate, 4)
            if "wrong" in args.rows:
                row("Never right", on, 0)
            node.ask("/v1/cluster/unload", {"model": "on"})
        if "two" in args.rows:
            with cluster(make_home(scratch / "two", drafts), models, 2, replay.NODE_PREFIX) as two:
                row(f"{rate:.0%} replayed, 2 nodes", load(two[0], "on", "head", 2), rate)
        if "lookup" in args.rows:
            row("Lookup with no match", load(node, "lookup", "lookup"), 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    real = parts.add_parser("trained")
    real.add_argument("folder", type=Path)
    real.add_argument("--pair", type=Path, nargs=2, metavar=("MODEL_FOLDER", "DRAFT_FOLDER"))
    real.add_argument("--rounds", type=int, default=7)
    real.add_argument("--tokens", type=int, default=64)
    fake = parts.add_parser("replayed")
    fake.add_argument("--shape", choices=replay.SHAPE_NAMES, default="8b")
    fake.add_argument("--layers", type=int, help="fewer than the shape's own")
    fake.add_argument("--acceptance", type=float, default=0.75)
    fake.add_argument("--rows", nargs="+", choices=REPLAYED_ROWS, default=REPLAYED_ROWS)
    fake.add_argument("--rounds", type=int, default=3)
    fake.add_argument("--prompt", type=int, default=128)
    fake.add_argument("--tokens", type=int, default=192)
    args = parser.parse_args()
    if args.part == "trained":
        enter_private_network()
    with tempfile.TemporaryDirectory() as scratch:
        if args.part == "trained":
            trained(Path(scratch), args.folder, args.pair, args.rounds, args.tokens)
        else:
            replayed(Path(scratch), args)


if __name__ == "__main__":
    main()
