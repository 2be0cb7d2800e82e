"""`node search`: models on Hugging Face, and whether each fits the cluster."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from node.base.config import format_size
from node.cli.common import AsJson, echo, echo_json, with_client

if TYPE_CHECKING:
    from node.cli.client import Client

PATH = "/v1/models/search"
HEADINGS = ("MODEL", "DOWNLOADS", "KIND", "SIZE", "CONTEXT", "FIT")


@with_client
def search(
    node: "Client",
    words: Annotated[list[str], typer.Argument(help="Words of a model's id, like qwen3 4bit.")],
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="Show at most this many.")] = 10,
    as_json: AsJson = False,
) -> None:
    """Search Hugging Face for models, and see whether each fits, and with what context."""
    body = {"query": " ".join(words), "limit": limit}
    if as_json:
        return echo_json(node.request_json(PATH, body))
    from node.cli.display import changing_table

    with changing_table(HEADINGS) as show:
        for found in node.stream(PATH, body):
            show([_row(result) for result in found["data"]])
    notes = [f"{each['id']}: {each['error']}" for each in found["data"] if each["error"]]
    if not found["data"]:
        notes.append(f"No model that ringlet can load matches {found['query']!r}.")
    if count := found["left_out"]:
        notes.append(f"Left out, for a format or architecture that ringlet cannot load: {count}.")
    if notes:
        echo("\n".join(["", *notes] if found["data"] else notes))
    return None


def _row(result: dict[str, Any]) -> tuple[object, ...]:
    size, context, own = result["size"], result["context"], result["model_context"]
    tokens = context and (f"{context:,}" if context == own else f"{context:,} of {own:,}")
    shown = (result["kind"], size and format_size(size), tokens)
    return result["id"], f"{result['downloads']:,}", *shown, _fit(result)


def _fit(result: dict[str, Any]) -> str:
    if not result["checked"]:
        return "checking"
    if result["error"]:
        return "see below"
    fit = f"fits on {', '.join(result['nodes'])}" if result["fits"] else "does not fit"
    if result["has_update"]:
        return f"{fit}; has an update"
    return f"{fit}; in the cluster" if result["in_cluster"] else fit
