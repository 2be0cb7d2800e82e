"""`node models`, `load`, `unload`, `pull`, `rm` and `clear-cache`: managing a cluster's models."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from node.base.config import format_size
from node.cli.common import AsJson, checked_ttl, complete_model_ids, echo, echo_json, with_client
from node.cli.status import format_layers, format_state, replicas_of

if TYPE_CHECKING:
    from node.cli.client import Client

Model = Annotated[
    str,
    typer.Argument(
        help="A model's id, or a Hugging Face repo or its URL.", autocompletion=complete_model_ids
    ),
]
PLACES = {"model-dir": "in a --model-dir", "cache": "in the Hugging Face cache"}


@with_client
def models(node: "Client", as_json: AsJson = False) -> None:
    """List models, where each is or would fit, and what each node has on disk."""
    listed = node.request_json("/v1/models")
    if as_json:
        return echo_json(listed)
    from node.cli.display import print_table

    if listed["data"]:
        print_table(
            ("MODEL", "KIND", "SIZE", "CONTEXT", "STATE", "WHERE"), map(_model_row, listed["data"])
        )
    else:
        echo("There is no model yet. Fetch one with `node pull MODEL`, or start with --model-dir.")
        if suggested := listed.get("suggestions"):
            echo("These would fit this cluster:\n")
            rows = ((s["id"], format_size(s["size"]), s["note"]) for s in suggested)
            print_table(("MODEL", "SIZE", ""), rows)
    return _show_files(listed)


def _show_files(listed: dict[str, Any]) -> None:
    """Print each node's files of each model, and then whatever needs explaining."""
    from node.cli.display import print_table

    entries = [entry for entry in listed["data"] if not entry.get("alias_of")] + listed["unlisted"]
    stores = listed["stores"]
    if entries:
        echo()
        rows = [(entry["id"], *map(_format_copy, entry["copies"])) for entry in entries]
        totals = ("(removable)", *(format_size(store["disk"]) for store in stores))
        print_table(("FILES", *(store["name"] for store in stores)), [*rows, totals])
    notes = [
        f"The download of {entry['id']} failed on {copy['name']}. {copy['error']}"
        for entry in entries
        for copy in entry["copies"]
        if copy["error"]
    ]
    notes += [
        f"{entry['id']} is pinned, but no node has it. `node unload {entry['id']}` unpins it."
        for entry in listed["unlisted"]
        if entry["pinned"]
    ]
    notes += ["{path} on {name} was passed over. {reason}".format(**s) for s in listed["skipped"]]
    if notes:
        echo("\n".join(["", *notes]))


def _format_copy(copy: dict[str, Any]) -> str:
    """One node's files of a model, like `partial, 1 GB of 4 GB, removable`."""
    state, disk, size, removable = (copy[name] for name in ("state", "disk", "size", "removable"))
    if not disk:
        return str(state)
    text = f"{state}, {format_size(disk)}"
    if state != "whole" and disk < size:
        text += f" of {format_size(size)}"
    if removable == disk:
        return f"{text}, removable"
    text += f" {PLACES.get(copy['place'], 'in all')}"
    return f"{text}, {format_size(removable)} removable" if removable else text


def _model_row(entry: dict[str, Any]) -> tuple[object, ...]:
    """The table row for one entry of /v1/models."""
    from node.cli.display import format_time_left

    size, context, state = entry.get("size"), entry.get("context"), entry.get("state")
    where = ", ".join(entry.get("nodes") or ())
    if entry.get("alias_of"):
        where = f"stands for {entry['alias_of']}"
    elif entry.get("error"):
        where = entry["error"]
    elif entry.get("fits") is False:
        where = "would not fit"
    elif where and state not in ("ready", "loading", "draining", "outdated"):
        where = f"would fit on {where}"
    pinned, left = entry.get("pinned") and "pinned", format_time_left(entry.get("seconds_left"))
    state = ", ".join(filter(None, (state, pinned, left)))
    shown = (size and format_size(size), context and f"{context:,}")
    return entry["id"], entry.get("kind"), *shown, state, where


@with_client
def load(
    node: "Client",
    model: Model,
    pin: Annotated[
        bool | None, typer.Option("--pin/--no-pin", help="Never evict it, and load it at start.")
    ] = None,
    ttl: Annotated[
        float | None, typer.Option(help="Unload it once idle this long.", metavar="SECONDS")
    ] = None,
    min_nodes: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Split over at least this many nodes.")
    ] = None,
    mode: Annotated[
        Literal["pipeline", "tensor"] | None,
        typer.Option(help="Give each node some layers, or a slice of all. Default: the quicker."),
    ] = None,
    replicas: Annotated[
        str | None,
        typer.Option(metavar="N|auto", help="Keep this many copies. Default: as the load needs."),
    ] = None,
    offload: Annotated[
        bool | None,
        typer.Option("--offload/--no-offload", help="If it does not fit, keep experts on disk."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Load a model, or change a loaded one's pin, TTL, mode or number of replicas."""
    wanted = int(replicas) if replicas and replicas.isdecimal() else 0
    if not wanted and replicas not in (None, "auto"):
        raise typer.BadParameter("give a number from 1 up, or auto.", param_hint="--replicas")
    body = {"model": model, "pin": pin, "ttl": checked_ttl(ttl), "min_nodes": min_nodes}
    body |= {"mode": mode, "replicas": wanted or replicas, "offload": offload}
    placement = _post_with_progress(node, "Loading", "/v1/cluster/load", body)
    cluster = node.request_json("/v1/cluster")
    copies = replicas_of(placement["model"], cluster)
    if as_json:
        echo_json(placement)
    else:
        layers = "; ".join(format_layers(each, cluster) for each in copies or [placement])
        label = f"Layers of its {len(copies)} replicas" if len(copies) > 1 else "Layers"
        echo(f"{placement['model']} is {format_state(placement)}. {label}: {layers}.")
        if why := placement.get("why"):
            echo(why)
    if len(copies) < wanted:
        why_not = (
            "A model that keeps experts on disk has only one."
            if "offload" in placement
            else "Each needs nodes of its own with free memory, and the rest are added when there "
            "is room."
        )
        echo(f"It has {len(copies)} of the {wanted} replicas asked for. {why_not}", err=True)
    if (count := len(placement["stages"])) < (min_nodes or 1):
        advice = f"to split it anew, run `node unload {placement['model']}` first"
        echo(
            f"It is on {count} of the {min_nodes} nodes asked for. A loaded model stays where it "
            f"is: {advice}. It splits only as far as live nodes and its layers allow.",
            err=True,
        )


@with_client
def unload(
    node: "Client",
    model: Model,
    force: Annotated[bool, typer.Option("--force", help="End its running requests.")] = False,
    as_json: AsJson = False,
) -> None:
    """Free a model's memory, once its requests have finished."""
    result = _post_with_progress(
        node, "Unloading", "/v1/cluster/unload", {"model": model, "force": force}
    )
    if as_json:
        echo_json(result)
    else:
        outcome = "is unloaded" if result["was_loaded"] else "was not loaded"
        echo(f"{result['model']} {outcome}{', and is unpinned' if result['was_pinned'] else ''}.")


@with_client
def pull(
    node: "Client",
    model: Model,
    cancel: Annotated[
        bool, typer.Option("--cancel", help="Stop every node's download of it instead.")
    ] = False,
    update: Annotated[
        bool, typer.Option("--update", help="Move every node to the repo's newest commit.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Fetch a whole copy of a model to this node, or update it."""
    if cancel:
        _cancel_download(node, model, as_json)
        return
    try:
        body = {"model": model, "update": update}
        result = _post_with_progress(node, "Fetching", "/v1/models/pull", body)
    except KeyboardInterrupt:
        echo("The node goes on downloading. To stop it, run this again with --cancel.", err=True)
        raise
    if as_json:
        echo_json(result)
    else:
        if old := result.get("previous"):
            new = result["commit"]
            change = "is at its newest commit," if old == new else f"moved from {old[:7]} to"
            echo(f"{result['model']} {change} {new[:7]}.")
        fetched = (
            f"Fetched {format_size(result['fetched'])}" if result["fetched"] else "Nothing to fetch"
        )
        echo(f"{fetched}: this node has all {format_size(result['size'])} of {result['model']}.")


def _cancel_download(node: "Client", model: str, as_json: bool) -> None:
    result = node.request_json("/v1/models/cancel", {"model": model})
    if as_json:
        echo_json(result)
    elif nodes := ", ".join(result["nodes"]):
        echo(f"Cancelled the download of {result['model']} on {nodes}. What has arrived is kept.")
    else:
        echo(f"No node is downloading {result['model']}.")


@with_client
def rm(node: "Client", model: Model, as_json: AsJson = False) -> None:
    """Unload a model, and delete it from every node's store."""
    result = _post_with_progress(node, "Removing", "/v1/models/remove", {"model": model})
    if as_json:
        echo_json(result)
    else:
        freed = format_size(result["freed"])
        summary = (
            f"Removed {result['model']}, freeing {freed}."
            if result["freed"]
            else "Nothing removed."
        )
        echo("\n".join([summary, *result["kept"]]))


@with_client
def clear_cache(node: "Client", as_json: AsJson = False) -> None:
    """Empty the prefix cache, in memory and on disk, on every node."""
    result = node.request_json("/clear-cache", {})
    if as_json:
        echo_json(result)
    else:
        count = result["nodes"]
        echo(f"Cleared the prefix cache on {count} node{'' if count == 1 else 's'}.")


def _post_with_progress(node: "Client", verb: str, path: str, body: dict[str, Any]) -> Any:
    from node.cli.display import progress

    with progress(node, f"{verb} {body['model']}"):
        return node.request_json(path, body)
