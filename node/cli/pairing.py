"""`node invite` and `join`: sharing the cluster key."""

from collections.abc import Coroutine
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from node.base.config import DEFAULT_HOME, UsageError, machine_name, parse_peer, usable_addresses
from node.cli.common import (
    PORT_SETTINGS,
    Home,
    Interface,
    echo,
    env_option,
    one_line_errors,
)

T = TypeVar("T")


def invite(
    home: Home = DEFAULT_HOME,
    interface: Interface = None,
    port: Annotated[int, typer.Option(help="To wait on. 0 is any free.", **PORT_SETTINGS)] = 0,
    no_mdns: Annotated[bool, env_option("--no-mdns", "Do not announce the invitation.")] = False,
) -> None:
    """Show a one-time code for another machine to join with."""
    from networking.security.pairing import LIFETIME_SECONDS, Code, Invitation
    from node.base.home import cluster_key
    from node.cli.invitations import offering

    def on_wrong(tries_left: int) -> None:
        echo(f"Someone tried a wrong code. Tries left: {tries_left}.", err=True)

    async def run_invitation() -> str:
        code, hosts = Code.new(), usable_addresses(interface)
        cluster_key(home)  # A damaged key should fail now, not when the guest comes.
        invitation = Invitation(code, lambda: cluster_key(home), on_wrong)
        offer = offering(invitation, code.label, machine_name(), hosts, port, mdns=not no_mdns)
        async with offer as own:
            peer = f"--peer {own.addresses[0]}"
            echo(f"On the other machine, run:\n\n  node join {code}", end="")
            echo(f" {peer}\n" if no_mdns else f"\n\nIf it finds nothing, add {peer}")
            echo(f"The code works once, for {LIFETIME_SECONDS / 60:.0f} minutes. Waiting...")
            return await invitation.wait_for_guest()

    with one_line_errors():
        echo(f"{_run_pairing(run_invitation())[:100]!r} has the key.")


def join(
    code: Annotated[list[str], typer.Argument(help="What `node invite` shows.", metavar="CODE")],
    home: Home = DEFAULT_HOME,
    interface: Interface = None,
    peer: Annotated[
        str | None, typer.Option(help="The inviter, without multicast.", metavar="HOST:PORT")
    ] = None,
) -> None:
    """Get a cluster's key from a machine that runs `node invite`."""
    from networking.security.pairing import Code
    from node.base.home import cluster_key, running_nodes, set_cluster_key
    from node.cli.invitations import find_and_redeem, redeem_at

    async def get_key() -> str:
        parsed, addresses = Code.parse("".join(code)), usable_addresses(interface)
        cluster_key(home)  # A home that cannot keep the key should not use up the code.
        if peer:
            return await redeem_at(parsed, machine_name(), [parse_peer(peer)])
        return await find_and_redeem(parsed, machine_name(), addresses)

    with one_line_errors():
        received = _run_pairing(get_key())
        left_behind = _members_left_behind(home, interface) if received != cluster_key(home) else []
        set_cluster_key(home, received)
        if any(not node.open for node in running_nodes(home)):
            echo("Joined. The node that runs here takes up the key in a moment: see `node status`.")
        else:
            echo("Joined. Now run `node start`.")
        if left_behind:
            echo(
                f"It leaves {', '.join(left_behind)}. To bring them along, invite each of them too."
            )
        if peer:
            echo("Without multicast, a node also needs --peer, with the other's peer port.")


def _members_left_behind(home: Path, interface: str | None) -> list[str]:
    """The quoted names of the current members that keep the old key when this home changes it."""
    from node.base.home import running_nodes
    from node.cli.client import find_node

    moving = {node.id for node in running_nodes(home) if not node.open}
    if not moving:
        return []
    try:
        members = find_node(home, interface=interface).request_json("/v1/cluster")["nodes"]
    except UsageError:
        return []
    return sorted(repr(member["name"]) for member in members if member["id"] not in moving)


def _run_pairing(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` on an event loop, and raise its pairing errors as UsageError."""
    import asyncio

    from networking.security.pairing import PairingError

    try:
        return asyncio.run(work)
    except PairingError as error:
        raise UsageError(error) from error
    except TimeoutError as error:
        raise UsageError("The inviter stopped answering. Try again.") from error
