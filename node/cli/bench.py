"""node bench"""

from typing import TYPE_CHECKING, Annotated

import typer

from node.cli.chat import ModelOption, default_model
from node.cli.common import AsJson, connected, say, say_json
from node.cli.status import layers_of

if TYPE_CHECKING:
    from node.client import Client


@connected
def bench(
    node: "Client",
    model: ModelOption = None,
    prompt_tokens: Annotated[int, typer.Option(min=1, max=2**20, metavar="N")] = 256,
    max_tokens: Annotated[int, typer.Option(min=2, metavar="N")] = 64,
    runs: Annotated[int, typer.Option(min=1, metavar="N")] = 3,
    concurrency: Annotated[
        int, typer.Option(min=1, max=256, metavar="N", help="Requests at once.")
    ] = 1,
    as_json: AsJson = False,
) -> None:
    """Measure this cluster's first-token time and speed."""
    from node.bench import Job, measure
    from node.cli.display import progress, table

    with progress(node, "Measuring"):
        chosen = node.ask("/warmup", {"model": model or default_model(node)})["model"]
        result = measure(node, Job(chosen, prompt_tokens, max_tokens, runs, concurrency))
    if as_json:
        return say_json(result)
    cluster = node.ask("/v1/cluster")
    for placement in cluster["placements"]:
        if placement["model"] == chosen:
            say(f"{chosen}, layers {layers_of(placement, cluster)}")
    say(
        f"{result['prompt_tokens']} tokens in, {result['completion_tokens']:g} out, "
        f"{concurrency} at once, {runs} runs\n"
    )
    figures = {
        "First token, ms": result["first_token_ms"],
        "Prompt, tokens/s": result["prompt_tokens_per_second"],
        "Reply, tokens/s": result["tokens_per_second"],
        "All replies with prompt time, tokens/s": result["total_tokens_per_second"],
    }
    rows = ((name, *(f"{n:,.1f}" for n in spread.values())) for name, spread in figures.items())
    return table(("", "MEDIAN", "MIN", "MAX"), rows)
