"""`node requests` and `node cancel`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from node.cli.common import AsJson, echo, echo_json, with_client

if TYPE_CHECKING:
    from node.cli.client import Client

RECENT_SHOWN = 20
_TIMES = ("loading", "queued", "reading", "writing")


@with_client
def requests(node: "Client", as_json: AsJson = False) -> None:
    """List the cluster's running and recent requests."""
    listed = node.request_json("/v1/cluster/requests")["requests"]
    if as_json:
        return echo_json(listed)
    if not listed:
        return echo("No request has come since the nodes started.")
    shown = sum(not request["ended"] for request in listed) + RECENT_SHOWN
    print_requests(listed[:shown])
    if hidden := len(listed[shown:]):
        echo(f"--json also lists the {hidden} before these.")
    return None


@with_client
def cancel(
    node: "Client",
    request_id: Annotated[str, typer.Argument(metavar="ID", help="From `node requests`.")],
) -> None:
    """Stop one request, on any node."""
    request = node.request_json("/v1/cluster/cancel", {"id": request_id})
    what = f"{request['id']}, a request to {request['model']} from {request['client']}"
    is_cancelled = request["state"] == "cancelled"
    echo(f"Cancelled {what}." if is_cancelled else f"{what}, has ended: {request['state']}.")


def print_requests(listed: list[dict[str, Any]]) -> None:
    from node.cli.display import print_table

    headings = ("ID", "MODEL", "CLIENT", "STATE", "IN", "CACHED", "OUT", *map(str.upper, _TIMES))
    print_table(headings, map(_row, listed))


def _row(request: dict[str, Any]) -> list[object]:
    prompt, seconds = request["prompt_tokens"], request["seconds"]
    return [
        request["id"],
        request["model"],
        request["client"],
        _format_state(request),
        prompt,
        f"{request['cached_tokens'] / prompt:.0%}" if prompt else None,
        request["completion_tokens"],
        *(f"{seconds[name]:.1f} s" if seconds[name] >= 0.05 else None for name in _TIMES),
    ]


def _format_state(request: dict[str, Any]) -> str:
    state, detail = request["state"], request["detail"]
    if progress := request["prompt_progress"]:
        return f"{state}, {progress['processed'] / progress['total']:.0%}"
    return f"{state}: {detail}" if request["ended"] and detail else str(detail or state)
