"""`node status`, and the wording of placements that other commands share."""

from typing import TYPE_CHECKING, Any

from node.base.config import format_size
from node.cli.common import AsJson, echo, echo_json, with_client

if TYPE_CHECKING:
    from node.cli.client import Client


@with_client
def status(node: "Client", as_json: AsJson = False) -> None:
    """Show the cluster's nodes and loaded models."""
    cluster = node.request_json("/v1/cluster")
    if as_json:
        return echo_json(cluster)
    from node.cli.display import bars, print_table

    own_id = cluster["self"]
    rtt_ms = {link["to"]: link["rtt_ms"] for link in cluster["links"] if link["from"] == own_id}
    round_trips = {own_id: "this node"} | {peer: f"{ms:.1f} ms" for peer, ms in rtt_ms.items()}
    print_table(
        ("NODE", "DEVICE", "MEMORY", "ROUND TRIP"),
        (
            (
                member["name"],
                member["device"]["name"],
                _format_memory(member),
                round_trips.get(member["id"]),
            )
            for member in sorted(cluster["nodes"], key=lambda member: member["name"])
        ),
    )
    echo()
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
    else:
        echo("No model is loaded. `node models` lists them, and a first request loads one.")
    if queue := cluster["queue"]:
        echo(f"Waiting for memory, in this order: {', '.join(queue)}")
    for bar in bars(cluster):
        echo(f"{bar.label}: {bar.fraction or 0:.0%}  {bar.detail}".rstrip())
    for rejected in cluster["left_out"]:
        echo("{who} {why}. {fix}".format(**rejected))
    for member in cluster["nodes"]:
        if problem := member["settings_problem"]:
            echo(f"The settings.toml of {member['name']} is not in use: {problem}")
    for warning in node.request_json("/v1/settings")["warnings"]:
        echo(f"settings.toml: {warning}")
    if len(cluster["nodes"]) == 1:
        echo("This node is alone. `node invite` adds another; `node doctor` finds a missing one.")
    return None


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
