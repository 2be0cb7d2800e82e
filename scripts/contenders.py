"""The servers that benchmarks compare, each on loopback."""

import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from node.process import NodeProcess, wait_for


@dataclass(frozen=True)
class Contender:
    name: str
    url: str
    model: str
    peak_memory: Callable[[], int]  # MLX's count since the start, summed over processes.
    nodes: Sequence[NodeProcess] = ()  # The head first.


def _on_core(core: int, pinned: bool) -> list[str]:
    return ["taskset", "--cpu-list", str(core)] if pinned else []


@contextmanager
def ringlet(
    folder: Path,
    scratch: Path,
    count: int,
    *,
    pinned: bool = False,
    options: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
    name: str | None = None,
) -> Iterator[Contender]:
    """A cluster of its own, asked through its head. One of the same name finds the same home."""
    name = name or f"ringlet, {count} node{'s' * (count > 1)}"
    home = scratch / name
    home.mkdir(exist_ok=True)
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(
                NodeProcess(
                    f"n{index}",
                    home,
                    home / f"n{index}.log",
                    ["--model-dir", str(folder), *options],
                    environment=environment,
                    prefix=_on_core(index, pinned),
                )
            )
            for index in range(count)
        ]
        for node in nodes:
            node.wait_for_members(count)
        placed = nodes[0].ask("/v1/cluster/load", {"model": folder.name, "min_nodes": count})
        assert len(placed["stages"]) == count, placed
        head = next(n for n in nodes if n.ask("/v1/cluster")["self"] == placed["stages"][0]["node"])

        def peak_memory() -> int:
            return sum(node["memory"]["peak"] for node in head.ask("/v1/cluster")["nodes"])

        nodes.sort(key=lambda node: node is not head)
        yield Contender(name, head.url, folder.name, peak_memory, nodes)


@contextmanager
def mlx_lm_server(folder: Path, scratch: Path, *, pinned: bool = False) -> Iterator[Contender]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    peak = scratch / "mlx_lm.peak"
    command = [*_on_core(0, pinned), sys.executable, "-m", "scripts.baseline_server", str(peak)]
    command += ["--model", str(folder), "--host", "127.0.0.1", "--port", str(port)]

    def listens() -> bool:
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    variables = {"OPENBLAS_NUM_THREADS": "1", **os.environ}
    with (
        (scratch / "mlx_lm.log").open("wb") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=variables) as server,
    ):
        try:
            wait_for(listens, "mlx_lm.server", seconds=300)
            url = f"http://127.0.0.1:{port}"
            yield Contender("mlx_lm.server", url, str(folder), lambda: int(peak.read_text()))
        finally:
            server.kill()
