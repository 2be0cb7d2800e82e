"""`node key`: showing and rotating the cluster key, and managing named API keys."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from node.base.config import DEFAULT_HOME, UsageError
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
    one_line_errors,
)

if TYPE_CHECKING:
    from node.cli.client import Client

key = typer.Typer(rich_markup_mode=None, subcommand_metavar="[COMMAND]")

Name = Annotated[str, typer.Argument(metavar="NAME", help="Whose key it is.")]


@key.callback(invoke_without_command=True)
def cluster_key_command(
    context: typer.Context,
    home: Home = DEFAULT_HOME,
    api: Annotated[bool, typer.Option("--api", help="Print the key for HTTP clients.")] = False,
    rotate: Annotated[
        bool, typer.Option("--rotate", help="First move the connected nodes to a new key.")
    ] = False,
    interface: Interface = None,
    api_key: ApiKey = None,
) -> None:
    """Print the cluster key, or manage named API keys."""
    from node.base.home import cluster_key

    with one_line_errors():
        if command := context.invoked_subcommand:
            sources = map(context.get_parameter_source, context.params)
            if any(source and source.name == "COMMANDLINE" for source in sources):
                raise UsageError(f"Put the options after `{command}`.")
            return
        if rotate:
            _rotate(home, interface, api_key)
        secret = cluster_key(home)
    if api:
        from networking.security.identity import Identity

        secret = Identity(secret).api_key
    typer.echo(secret)


@key.command()
def add(
    name: Name,
    admin: Annotated[
        bool, typer.Option("--admin", help="Let it also manage models, settings and keys.")
    ] = False,
    home: Home = DEFAULT_HOME,
    url: Url = None,
    port: Port = None,
    interface: Interface = None,
    api_key: ApiKey = None,
) -> None:
    """Make an API key, and print it. It is never shown again."""
    from node.base.named_keys import new_named_key, read_records, store_records

    with one_line_errors():
        if node := _node(home, url, port, interface, api_key):
            reply = node.request_json("/v1/keys", {"name": name, "admin": admin})
            secret = reply["key"]
            _warn_of_missed(reply)
        else:
            secret, record = new_named_key(read_records(home), name, admin=admin)
            store_records(home, (record,))
    typer.echo(secret)


@key.command("list")
def list_keys(
    as_json: AsJson = False,
    home: Home = DEFAULT_HOME,
    url: Url = None,
    port: Port = None,
    interface: Interface = None,
    api_key: ApiKey = None,
) -> None:
    """List the named API keys that are valid."""
    from node.base.named_keys import described, read_records
    from node.cli.display import print_table

    with one_line_errors():
        node = _node(home, url, port, interface, api_key)
        keys: Any = node.request_json("/v1/keys")["keys"] if node else described(read_records(home))
    if as_json:
        echo_json(keys)
    elif keys:
        print_table(("NAME", "RIGHTS", "CREATED"), map(_row, keys))
    else:
        echo("There are no named keys. `node key add NAME` makes one.")


@key.command()
def revoke(
    name: Name,
    home: Home = DEFAULT_HOME,
    url: Url = None,
    port: Port = None,
    interface: Interface = None,
    api_key: ApiKey = None,
) -> None:
    """Revoke a named API key for good, and end its requests."""
    from node.base.named_keys import read_records, revocations, store_records

    with one_line_errors():
        if node := _node(home, url, port, interface, api_key):
            _warn_of_missed(node.request_json("/v1/keys/revoke", {"name": name}))
            echo(f"Revoked {name}.")
        else:
            store_records(home, revocations(read_records(home), name))
            echo(f"Revoked {name} in this home. Other nodes accept it until a node starts here.")


def _node(
    home: Path, url: str | None, port: int | None, interface: str | None, api_key: str | None
) -> "Client | None":
    """The node to ask, or None if none is named or runs here. The home's file is then used."""
    from node.base.home import running_nodes

    is_there = url or port or running_nodes(home)
    return connect(home, url, port, interface, api_key) if is_there else None


def _warn_of_missed(reply: dict[str, Any]) -> None:
    if missed := ", ".join(reply["missed"]):
        echo(f"Did not answer, and will be told on doing so: {missed}.", err=True)


def _row(listed: dict[str, Any]) -> tuple[str, str, str]:
    created = time.strftime("%Y-%m-%d %H:%M", time.localtime(listed["created"]))
    return listed["name"], "admin" if listed["admin"] else "plain", created


def _rotate(home: Path, interface: str | None, api_key: str | None) -> None:
    """Move the cluster to a new key through the running node, or only this home if none runs."""
    from node.base.home import cluster_key, new_key, running_nodes, set_cluster_key

    if running_nodes(home):
        node = connect(home, interface=interface, api_key=api_key)
        result = node.request_json("/v1/cluster/rotate-key", {"key": cluster_key(home)})
        echo(f"Moved to the new key: {', '.join(result['moved'])}.", err=True)
        if result["missed"]:
            echo(f"Did not answer: {', '.join(result['missed'])}.", err=True)
    else:
        set_cluster_key(home, new_key())
        echo("No node is running here, so only this home has the new key.", err=True)
    echo("Any other needs `node invite`. The key for HTTP clients has changed too.", err=True)
