"""`node status`, and the wording of placements that other commands share."""

import time
from typing import TYPE_CHECKING, Any

from node.base.config import format_size
from node.cli.common import AsJson, echo, echo_json, with_client
from node.cli.requests import print_requests

if TYPE_CHECKING:
    from node.cli.client import Client

EVENTS_SHOWN = 8
_STEP_PARTS = {"compute": "compute_ms", "network": "network_ms", "waiting": "wait_ms"}


@with_client
def status(node: "Client", as_json: AsJson = False) -> None:
    """Show the cluster's nodes, loaded models, running requests and recent events."""
    cluster = node.request_json("/v1/cluster")
    if as_json:
        return echo_json(cluster)
    _print_nodes(cluster)
    echo()
    _print_models(cluster)
    _print_step_times(cluster)
    _print_requests(cluster)
    _print_events(cluster)
    for rejected in cluster["left_out"]:
        echo("{who} {why}. {fix}".format(**rejected))
    for member in cluster["nodes"]:
        if problem := member["settings_problem"]:
            echo(f"The settings.toml of {member['name']} is not in use: {problem}")
    if cluster["caller"]["admin"]:
        for warning in node.request_json("/v1/settings")["warnings"]:
            echo(f"settings.toml: {warning}")
    if len(cluster["nodes"]) == 1 and not cluster["departed"]:
        echo("This node is alone. `node invite` adds another; `node doctor` finds a missing one.")
    return None


def _print_nodes(cluster: dict[str, Any]) -> None:
    from node.cli.display import print_table

    own_id = cluster["self"]
    rtt_ms = {link["to"]: link["rtt_ms"] for link in cluster["links"] if link["from"] == own_id}
    round_trips = {own_id: "this node"} | {peer: f"{ms:.1f} ms" for peer, ms in rtt_ms.items()}
    live = (
        (each["name"], each["device"]["name"], _format_memory(each), round_trips.get(each["id"]))
        for each in sorted(cluster["nodes"], key=lambda member: member["name"])
    )
    departed = (
        (each["name"], None, None, f"left at {_format_time(each['time'])}")
        for each in cluster["departed"]
    )
    print_table(("NODE", "DEVICE", "MEMORY", "ROUND TRIP"), (*live, *departed))


def _print_models(cluster: dict[str, Any]) -> None:
    from node.cli.display import bars, print_table

    if placements := cluster["placements"]:
        print_table(
            ("MODEL", "STATE", "LAYERS", "NOW"),
            (
                (
                    _format_model(p, cluster),
                    format_state(p),
                    format_layers(p, cluster),
                    _format_activity(p),
                )
                for p in sorted(placements, key=lambda p: (p["model"], p["replica"]))
            ),
        )
        for model, draft, why in sorted(
            {(p["model"], p["draft"], p["draft_why"]) for p in placements}
        ):
            if why:
                echo(f"Draft of {model}: {draft}. {why}")
    else:
        echo("No model is loaded. `node models` lists them, and a first request loads one.")
    if queue := cluster["queue"]:
        echo(f"Waiting for memory, in this order: {', '.join(queue)}")
    for bar in bars(cluster):
        echo(f"{bar.label}: {bar.fraction or 0:.0%}  {bar.detail}".rstrip())


def _print_step_times(cluster: dict[str, Any]) -> None:
    """Each stage's share of a decode step, for the placements that have decoded."""
    from node.cli.display import print_table

    names, rows = {member["id"]: member["name"] for member in cluster["nodes"]}, []
    for placement in sorted(cluster["placements"], key=lambda p: (p["model"], p["replica"])):
        timed = [
            [times[f] for f in _STEP_PARTS.values()] for times in placement["activity"]["stages"]
        ]
        step = sum(map(sum, timed))
        for stage, parts in zip(placement["stages"], timed if step else (), strict=False):
            shares = [f"{ms:.1f} ms ({ms / step:.0%})" for ms in parts]
            rows.append([_format_model(placement, cluster), names.get(stage["node"]), *shares])
    if rows:
        echo()
        print_table(("A STEP OF", "STAGE", *map(str.upper, _STEP_PARTS)), rows)


def _print_requests(cluster: dict[str, Any]) -> None:
    from node.cli.display import prompt_bar

    if not (active := [request for request in cluster["requests"] if not request["ended"]]):
        return
    echo()
    print_requests(active)
    if hidden := cluster["active_requests"] - len(active):
        echo(f"`node requests` lists {hidden} more.")
    for request in (request for request in active if request["prompt_progress"]):
        bar = prompt_bar(f"Reading the prompt of {request['id']}", request["prompt_progress"])
        echo(f"{bar.label}: {bar.detail}")


def _print_events(cluster: dict[str, Any]) -> None:
    if events := cluster["events"][-EVENTS_SHOWN:]:
        echo("\nRecent events:")
        for event in events:
            echo(f"  {_format_time(event['time'])}  {event['message']}")


def _format_time(unix_time: float) -> str:
    """The local time of day, after the date unless that is today's."""
    then = time.localtime(unix_time)
    return time.strftime("%H:%M:%S" if then[:3] == time.localtime()[:3] else "%b %d %H:%M", then)


def replicas_of(model: str, cluster: dict[str, Any]) -> list[dict[str, Any]]:
    """The placements of `model` that are not draining, with its first replica first."""
    own = (p for p in cluster["placements"] if p["model"] == model and p["state"] != "draining")
    return sorted(own, key=lambda p: (p["state"] != "ready", p["replica"]))


def _format_model(placement: dict[str, Any], cluster: dict[str, Any]) -> str:
    model, replicas = str(placement["model"]), replicas_of(placement["model"], cluster)
    if len(replicas) < 2 or placement not in replicas:
        return model
    return f"{model} (replica {replicas.index(placement) + 1} of {len(replicas)})"


def format_state(placement: dict[str, Any]) -> str:
    if placement.get("pinned"):
        return f"{placement['state']}, pinned"
    if (ttl := placement.get("ttl")) is not None:
        return f"{placement['state']}, until idle for {ttl:g} s"
    return str(placement["state"])


def format_layers(placement: dict[str, Any], cluster: dict[str, Any]) -> str:
    """Which node holds which layers of a placement, like `studio 0-15, mini 16-31`."""
    names = {member["id"]: member["name"] for member in cluster["nodes"]}
    if placement["mode"] == "tensor":
        ranks = " + ".join(names.get(stage["node"], stage["node"]) for stage in placement["stages"])
        return f"all, divided among {ranks} ({placement['backend']})"
    return ", ".join(
        f"{names.get(stage['node'], stage['node'])} {stage['layers'][0]}-{stage['layers'][1] - 1}"
        for stage in placement["stages"]
    )


def _format_memory(member: dict[str, Any]) -> str:
    return f"{format_size(member['memory']['used'])} of {format_size(member['memory']['budget'])}"


def _format_activity(placement: dict[str, Any]) -> str:
    activity = placement.get("activity")
    if not (activity and (activity["running"] or activity["waiting"])):
        return "idle"
    template = "{running} running, {waiting} waiting, {tokens_per_second:.0f} tokens/s"
    return template.format(**activity)
