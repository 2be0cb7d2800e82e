"""The `node` command line, built with typer.

The commands:

- start, status, chat, search, plan, bench, demo: the command of the same name
- models: `models`, `load`, `unload`, `pull`, `rm` and `clear-cache`
- pairing: `invite` and `join`, with their networking in invitations
- keys: `key`, with `add`, `list` and `revoke`
- requests: `requests` and `cancel`
- running: `stop` and `logs`
- launch: `launch`, with each agent's configuration in agents, and its way into TLS in tunnel
- service: `service`, with launchd and systemd in service_managers
- doctor: `doctor` and its checks

What they share:

- common: options, output and error handling
- client: the HTTP client, and finding a running node
- channels: whether the client speaks TLS, and how it verifies the node
- display: tables and progress bars

A command's docstring is its `--help` text. `--help` imports every command's module, so a command
imports what is slow only when it runs. That includes client, channels, display, invitations,
tunnel and service_managers. This package may import every other part of `node` but the launcher.
"""

from typing import Annotated

import typer

from node.cli import (
    bench,
    chat,
    demo,
    doctor,
    keys,
    launch,
    models,
    pairing,
    plan,
    requests,
    running,
    search,
    service,
    start,
    status,
)

app = typer.Typer(
    help="ringlet turns several Macs into one inference server.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        from networking import PROTOCOL_VERSION

        typer.echo(f"ringlet {version('ringlet')} (protocol {PROTOCOL_VERSION})")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show ringlet's version.")
    ] = False,
) -> None:
    pass


# In the order of --help. A new command also goes in `node.launcher.COMMANDS`.
for command in (
    start.start,
    running.stop,
    running.logs,
    demo.demo,
    status.status,
    requests.requests,
    requests.cancel,
    chat.chat,
    launch.launch,
    bench.bench,
    doctor.doctor,
    models.models,
    search.search,
    plan.plan,
    models.load,
    models.unload,
    models.pull,
    models.rm,
    models.clear_cache,
    pairing.invite,
    pairing.join,
):
    app.command()(command)
app.add_typer(keys.key, name="key")
app.add_typer(service.service, name="service")
