"""`node plan`: where a model would go, on the running cluster or on hypothetical Macs."""

from pathlib import Path
from typing import Annotated, Any

import typer

from node.base.config import DEFAULT_HOME, UsageError, format_size, parse_size
from node.cli.common import (
    ApiKey,
    AsJson,
    Home,
    Interface,
    Port,
    Url,
    connect,
    echo,
    echo_json,
    env_option,
    one_line_errors,
)
from node.cli.models import Model
from node.cli.start import checked_folder

MAX_MACHINES = 64


def plan(
    model: Model,
    budgets: Annotated[
        str | None,
        typer.Option(
            "--budgets",
            help="Plan for imagined Macs with this much --memory each, like 48GB,48GB.",
            metavar="SIZES",
        ),
    ] = None,
    model_dir: Annotated[
        list[Path] | None, env_option("--model-dir", "Local models. Repeatable.", metavar="DIR")
    ] = None,
    as_json: AsJson = False,
    home: Home = DEFAULT_HOME,
    url: Url = None,
    port: Port = None,
    interface: Interface = None,
    api_key: ApiKey = None,
) -> None:
    """See whether a model fits, and with what context, before downloading it."""
    with one_line_errors():
        model, folders = model.strip(), [checked_folder(each) for each in model_dir or ()]
        if budgets is not None:
            report = _plan_offline(model, _parse_budgets(budgets), folders, home)
        else:
            node = connect(home, url, port, interface, api_key)
            listed = node.request_json("/v1/models")["data"] if folders else ()
            if folders and all(entry["id"] != model for entry in listed):
                # The cluster does not have this local model, so plan here with its nodes' budgets.
                members = node.request_json("/v1/cluster")["nodes"]
                sizes = [member["memory"]["budget"] for member in members]
                report = _plan_offline(model, sizes, folders, home)
            else:
                report = node.request_json("/v1/cluster/plan", {"model": model})
        if as_json:
            echo_json(report)
        else:
            _show(report)


def _parse_budgets(budgets: str) -> list[int]:
    sizes = [parse_size(each) for each in budgets.strip(", ").split(",")]
    if len(sizes) > MAX_MACHINES:
        raise UsageError(f"--budgets takes {MAX_MACHINES} machines at most.")
    return sizes


def _plan_offline(model: str, sizes: list[int], folders: list[Path], home: Path) -> dict[str, Any]:
    """Plan in this process, for Macs of an assumed speed with `sizes` bytes of memory each."""
    from inference.core.failures import Failure
    from node.placement.offline import MAC_SPEED, plan_for

    try:
        return plan_for(model, sizes, folders, home) | {"assumed_speed": MAC_SPEED}
    except Failure as failure:
        raise UsageError(failure.message) from failure


def _show(report: dict[str, Any]) -> None:
    from node.cli.display import print_table

    model, context, model_context = report["model"], report["context"], report["model_context"]
    if not report["fits"]:
        needs, memory = format_size(report["needs"]), format_size(report["memory"])
        echo(f"{model} does not fit: it needs {needs} and room to work in, and there is {memory}.")
        if report["needs"] <= report["memory"]:
            echo("No split at whole layers leaves every node that room.")
        if layout := report.get("with_offload"):
            echo(
                f"With `node load --offload` it would run with {layout['resident_share']:.0%} of "
                f"its experts in memory, for at most {layout['tokens_per_second']:.1f} tokens/s."
            )
    else:
        held = (
            f"its whole context of {model_context:,}"
            if context == model_context
            else f"{context:,} of its {model_context:,}"
        )
        echo(f"{model} fits, with {held} tokens.\n" if model_context else f"{model} fits.\n")
        print_table(("NODE", "LAYERS", "WEIGHTS"), map(_stage_row, report["stages"]))
        echo()
        if (share := report.get("resident_share")) is not None:
            echo(f"It offloads: {share:.0%} of its experts are in memory, beside these weights.")
        _show_speed(report)
    download = report["download"]
    echo(f"Download: {format_size(download)}." if download else "Download: none.")


def _stage_row(stage: dict[str, Any]) -> tuple[str, str, str]:
    start, stop = stage["layers"]
    return stage["node"], f"{start}-{stop - 1}", format_size(stage["weights"])


def _show_speed(report: dict[str, Any]) -> None:
    speeds = report["tokens_per_second"], report["tokens_per_second_at_context"]
    short, full = (f"{each:.{1 if each < 10 else 0}f}" for each in speeds)
    if initial := report["at_first"]:
        nodes = ", ".join(stage["node"] for stage in initial["stages"])
        echo(f"It starts on {nodes}, and moves for a prompt of over {initial['context']:,} tokens.")
    if report["context"]:
        speed = report.get("assumed_speed")
        assuming = f", if each Mac reads {format_size(speed)}/s" if speed else ""
        echo(f"Speed: at best {short} tokens/s, and {full} at the longest context{assuming}.")
