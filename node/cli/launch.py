"""`node launch`: runs a coding agent against the cluster."""

import os
import signal
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from node.base.config import UsageError
from node.cli.chat import default_model
from node.cli.common import complete_model_ids, echo, with_client

if TYPE_CHECKING:
    from node.cli.client import Client

SHORT_CONTEXT = 32_768  # An agent's own prompt and tools take up to 20,000 tokens.


@with_client
def launch(
    node: "Client",
    agent: Annotated[Literal["claude", "codex", "opencode"], typer.Argument(help="The agent.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(help="For the agent.", metavar="[-- ARGS]")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            help="Default: the cluster's.", metavar="ID", autocompletion=complete_model_ids
        ),
    ] = None,
) -> None:
    """Start a coding agent on the cluster. Its config files stay as they are."""
    import asyncio
    import shutil

    from node.cli.agents import AGENTS, Endpoint
    from node.cli.tunnel import url_for_others

    if not (program := shutil.which(agent)):
        raise UsageError(f"{agent} is not on PATH. Try: npm install -g {AGENTS[agent].package}")
    name, context = _model_and_context(node, model)
    advice = " That may be too few for an agent." if context < SHORT_CONTEXT else ""
    echo(f"Starting {agent} on {name}, with a context of {context:,} tokens.{advice}", err=True)

    async def run() -> int:
        channel = node.channel()
        async with url_for_others(node.url, channel) as url:
            endpoint = Endpoint(url, node.api_key or channel.api_key or "none", name, context)
            invocation = AGENTS[agent].invocation(endpoint, os.environ)
            command = [program, *invocation.arguments, *(arguments or ())]
            return await _run_in_foreground(command, invocation.variables)

    raise typer.Exit(asyncio.run(run()))


def _model_and_context(node: "Client", name: str | None) -> tuple[str, int]:
    """The name that the agent should ask for, and the longest context that the cluster serves."""
    from urllib.parse import quote

    from node.cli.client import NodeRefused

    try:
        entry = node.request_json(f"/v1/models/{quote(name or 'default', safe='')}")
    except NodeRefused as refusal:
        if refusal.status != 404:
            raise
        if not name:
            if only := default_model(node):
                return _model_and_context(node, only)
            message = "There is no default model. Name one with --model: `node models` lists them."
            raise UsageError(message) from refusal
        entry = {}  # It may be a repo that is not downloaded yet.
    name = name or entry["id"]
    if entry.get("error"):
        raise UsageError(f"{name} cannot be used: {entry['error']}")
    if entry.get("kind") not in (None, "text", "vision", "diffusion"):
        raise UsageError(f"{name} cannot chat: its kind is {entry['kind']}.")
    known = entry if entry.get("fits") else node.request_json("/v1/cluster/plan", {"model": name})
    if not (known["fits"] and known["context"]):
        raise UsageError(f"{name} does not fit this cluster. `node plan {name}` says why.")
    return name, min(known["context"], entry.get("context") or known["context"])


async def _run_in_foreground(command: list[str], variables: dict[str, str]) -> int:
    """Run `command` on this terminal, and return its exit status as a shell would give it."""
    import asyncio

    process = await asyncio.create_subprocess_exec(*command, env=variables)
    loop = asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGQUIT):  # The terminal sends these to the agent too.
        loop.add_signal_handler(number, lambda: None)
    for number in (signal.SIGTERM, signal.SIGHUP):
        loop.add_signal_handler(number, process.send_signal, number)
    status = await process.wait()
    return status if status >= 0 else 128 - status
