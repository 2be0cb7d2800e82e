"""node key"""

from typing import Annotated

import typer

from node.cli.common import Home, plain_errors
from node.config import DEFAULT_HOME
from node.home import cluster_key


def key(
    home: Home = DEFAULT_HOME,
    api: Annotated[bool, typer.Option("--api", help="Print the key for HTTP clients.")] = False,
) -> None:
    """Print the cluster key, making it if needed."""
    with plain_errors():
        secret = cluster_key(home.expanduser())
    if api:
        from networking.identity import Identity

        secret = Identity(secret).api_key
    typer.echo(secret)
