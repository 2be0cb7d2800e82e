"""The command line. Commands import what is heavy when they run, so that --help is quick."""

import typer

from node.cli.demo import demo
from node.cli.key import key
from node.cli.start import start

app = typer.Typer(
    help="ringlet turns several Macs into one inference server.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (start, demo, key):
    app.command()(command)
