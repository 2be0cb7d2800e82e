"""What commands share."""

import math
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


def checked_ttl(seconds: float | None) -> float | None:
    if seconds is not None and not 0 <= seconds < math.inf:
        raise UsageError(f"--ttl takes a number of seconds, like 300, not {seconds:g}.")
    return seconds


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except (UsageError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from error
