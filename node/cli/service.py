"""`node service install`, `uninstall` and `status`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from node.base.config import DEFAULT_HOME
from node.cli.common import ApiKey, AsJson, Home, echo, echo_json, env_option, one_line_errors

# A service inherits only PATH and the variables with these prefixes. The cluster key is stored in
# the home instead, where a rotation can replace it.
_INHERITED_PREFIXES = ("RINGLET_", "HF_")
_NOT_INHERITED = ("RINGLET_KEY", "RINGLET_HOME")

service = typer.Typer(help="Run a node at login, under launchd or systemd.", no_args_is_help=True)


@service.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def install(
    context: typer.Context,
    home: Home = DEFAULT_HOME,
    key: Annotated[str | None, env_option("--key", "Join this key's cluster.")] = None,
    api_key: ApiKey = None,
    daemon: Annotated[
        bool, typer.Option("--daemon", help="On macOS: start at boot. Uses sudo.")
    ] = False,
) -> None:
    """Install and start the service. Takes every option of `node start`."""
    from node.base.home import KEY_IGNORED, adopt_given_key, cluster_key
    from node.base.log_file import log_path
    from node.cli.service_managers import ServiceSpec, installed_service, service_manager
    from node.cli.start import check_options

    home = home.resolve()
    arguments = ["--home", str(home), *context.args]
    variables = {
        name: value
        for name, value in os.environ.items()
        if name == "PATH" or (name.startswith(_INHERITED_PREFIXES) and name not in _NOT_INHERITED)
    }
    secrets = {"--key": key, "--api-key": api_key}
    with one_line_errors():
        # A mistake should show now, and not in the log of a service that keeps restarting.
        check_options([*arguments, *(f"{k}={v}" for k, v in secrets.items() if v is not None)])
        manager, earlier = service_manager(daemon=daemon), installed_service()
        if key is not None and not adopt_given_key(home, key):
            echo(KEY_IGNORED, err=True)
        cluster_key(home)
        if api_key:
            variables["RINGLET_API_KEY"] = api_key  # Arguments are visible to every user.
        if earlier and earlier.path != manager.path:
            earlier.uninstall()
        # -P: a folder named `node` in the working directory must not shadow this package.
        command = [sys.executable, "-P", "-m", "node", "start", *arguments]
        advice = manager.install(ServiceSpec(command, variables, Path.cwd(), log_path(home)))
        echo(f"Installed {manager.path}, and started it.\n{advice}")


@service.command()
def uninstall() -> None:
    """Stop and remove the service. Keys and models stay."""
    from node.cli.service_managers import installed_service

    with one_line_errors():
        if found := installed_service():
            found.uninstall()
        echo(f"Stopped the service, and removed {found.path}." if found else "None is installed.")


@service.command()
def status(as_json: AsJson = False) -> None:
    """Say whether the service is installed and running."""
    from node.cli.service_managers import installed_service

    with one_line_errors():
        found = installed_service()
        running = bool(found and found.is_running())
    if as_json:
        echo_json({"installed": bool(found), "running": running, "path": found and str(found.path)})
    elif found:
        echo(f"Installed as {found.path}, and {'running' if running else 'not running'}.")
    else:
        echo("Not installed. `node service install` takes the options of `node start`.")
