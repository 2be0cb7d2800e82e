"""`node stop` and `node logs`: for a node on this machine, whether or not it is a service."""

import time
from typing import Annotated

import typer

from node.base.config import DEFAULT_HOME, UsageError
from node.cli.common import ApiKey, Home, Interface, Port, Url, connect, echo, one_line_errors

STOP_SECONDS = 60  # Longer than a node takes to drain.


def stop(
    home: Home = DEFAULT_HOME,
    url: Url = None,
    port: Port = None,
    interface: Interface = None,
    api_key: ApiKey = None,
) -> None:
    """Stop this machine's node. Its requests get 30 s to finish."""
    from node.base.home import running_nodes

    def is_running() -> bool:
        if own_id in recorded:
            return any(each.id == own_id for each in running_nodes(home))
        try:
            channel.connect().close()
        except OSError:
            return False
        return True

    with one_line_errors():
        recorded = {each.id: each for each in running_nodes(home)}
        choices = [
            n for n in recorded.values() if not interface or n.interface in (None, interface)
        ]
        if len(choices) > 1 and not (url or port):
            listed = ", ".join(f"{each.name!r} on {each.port}" for each in choices)
            raise UsageError(f"Several nodes run in {home}: {listed}. Choose one with --port.")
        node = connect(home, url, port, interface, api_key)
        cluster = node.request_json("/v1/cluster")
        own_id, channel = cluster["self"], node.channel()
        name = next(member["name"] for member in cluster["nodes"] if member["id"] == own_id)
        node.request_json("/shutdown", {})
        deadline = time.monotonic() + STOP_SECONDS
        while is_running():
            if time.monotonic() > deadline:
                raise UsageError(
                    f"{name} is still running after {STOP_SECONDS} s. See `node logs`."
                )
            time.sleep(0.1)
        echo(f"{name} has stopped.")


def logs(
    home: Home = DEFAULT_HOME,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep showing new lines.")] = False,
    lines: Annotated[
        int, typer.Option("--lines", "-n", min=0, max=10**9, metavar="N", help="How many to show.")
    ] = 200,
    # All of a home's nodes share its log. A script may still give every command the same options.
    interface: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    """Show the end of this machine's log."""
    from node.base.log_file import log_path, read_log

    with one_line_errors():
        if not (follow or any(home.glob(f"{log_path(home).name}*"))):
            raise UsageError(f"No node has written a log in {home}. Name another with --home.")
        for line in read_log(home, lines, follow=follow):
            echo(line, end="")
