"""Tables and progress bars. rich is slow to import, so commands import this only when they run."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn
from rich.table import Table
from rich.text import Text

from node.base.config import UsageError, format_size
from node.cli.client import Client
from node.cli.common import printable

POLL_SECONDS = 1.0
_PIPE_WIDTH = 1000  # Columns, so that a pipe gets one line a row.


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    (Console() if Console().is_terminal else Console(width=_PIPE_WIDTH)).print(
        _table(headings, rows)
    )


@contextmanager
def changing_table(
    headings: Sequence[str],
) -> Iterator[Callable[[Sequence[Sequence[object]]], None]]:
    """Give the block a function that sets the rows. A terminal shows each set, a pipe the last."""
    latest: list[Sequence[object]] = []
    live = Live(transient=True, auto_refresh=False)

    def show(rows: Sequence[Sequence[object]]) -> None:
        latest[:] = rows
        live.update(_table(headings, rows), refresh=True)

    with live if live.console.is_terminal else nullcontext():
        yield show
    if latest:
        print_table(headings, latest)


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable("-" if cell in (None, "") else cell)) for cell in row))
    return table


def format_time_left(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds:.0f} s left" if seconds < 100 else f"{seconds / 60:.0f} min left"


@dataclass(frozen=True)
class Bar:
    """One progress bar. `fraction` runs from 0 to 1, and is None while the total is unknown."""

    label: str
    fraction: float | None = None
    detail: str = ""


def prompt_bar(label: str, progress: dict[str, Any]) -> Bar:
    """A bar for a request's `prompt_progress`."""
    done, total, cached = progress["processed"], progress["total"], progress["cache"]
    parts = (
        f"{done:,} of {total:,} tokens",
        f"{cached:,} cached" if cached else "",
        format_time_left(progress["seconds_left"]),
    )
    return Bar(label, done / total, ", ".join(filter(None, parts)))


def bars(cluster: dict[str, Any]) -> list[Bar]:
    """A bar for each download and each model load under way in a /v1/cluster response."""
    found = []
    for node in cluster["nodes"]:
        for transfer in node.get("transfers", ()):
            done, total = transfer["done"], transfer["total"]
            detail = f"{format_size(done)} of {format_size(total)}" if total else ""
            detail += f"  {transfer.get('waiting') or format_time_left(transfer['seconds_left'])}"
            label = f"Fetching {transfer['model']} on {node['name']}"
            found.append(Bar(label, done / total if total else None, detail.strip()))
    for placement in cluster["placements"]:
        if placement["state"] == "loading":
            reported = placement.get("progress") or {}
            left = format_time_left(reported.get("seconds_left"))
            found.append(Bar(f"Loading {placement['model']}", reported.get("fraction"), left))
    return found


@contextmanager
def progress(node: Client, waiting_for: str) -> Iterator[Callable[[Bar], None]]:
    """On a terminal, show the cluster's downloads and loads until the block ends.

    While there are none, it shows a spinner labelled `waiting_for`. The block is given a
    function that shows a bar of its own in place of all those.
    """
    console, ended = Console(stderr=True), threading.Event()
    if not console.is_terminal:
        yield lambda _: None
        return
    display = Progress(
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
        console=console,
        transient=True,
        redirect_stdout=False,
    )

    own, drawing = list[Bar](), threading.Lock()

    def draw(current: list[Bar]) -> None:
        with drawing:
            for task in display.task_ids:
                display.remove_task(task)
            for bar in own or current or [Bar(waiting_for)]:
                total, done = (None, 0) if bar.fraction is None else (100, int(100 * bar.fraction))
                label = printable(bar.label)
                display.add_task(label, total=total, completed=done, detail=bar.detail)

    def show(bar: Bar) -> None:
        own[:] = [bar]
        draw([])

    def poll() -> None:
        while not ended.wait(POLL_SECONDS):
            with suppress(UsageError):  # The command's own request will say what is wrong.
                draw(bars(node.request_json("/v1/cluster")))

    with display:
        draw([])
        threading.Thread(target=poll, daemon=True).start()
        try:
            yield show
        finally:
            ended.set()
