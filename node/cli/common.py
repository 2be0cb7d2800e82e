"""What commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from node.config import UsageError


def option(flag: str, about: str, **settings: Any) -> Any:
    """An option that is also a variable: --peer-port is RINGLET_PEER_PORT."""
    variable = "RINGLET_" + flag.removeprefix("--").replace("-", "_").upper()
    return typer.Option(flag, envvar=variable, help=about, **settings)


Home = Annotated[Path, option("--home", "Where the key, settings and caches are.", metavar="DIR")]


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except (UsageError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from error
