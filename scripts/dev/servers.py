"""Starts the servers that benchmarks and checks run, each on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from inference.core.spec import Mode
from node.base.process import NodeProcess, wait_for

LOOPBACK = ("127.0.0.1", 0)


@dataclass(frozen=True)
class Server:
    """A running server: where to send requests, and how to read its CPU and memory use."""

    name: str
    url: str
    model: str  # The `model` field of a request.
    # MLX's peak since the start, in bytes, summed over the server's processes.
    peak_memory: Callable[[], int] = lambda: 0
    nodes: Sequence[NodeProcess] = ()  # The head comes first. Empty for a baseline.
    # Entered around each measurement. Outside it, the server's processes may be suspended.
    running: Callable[[], AbstractContextManager[None]] = nullcontext
    pids: Sequence[int] = ()
    is_chat_only: bool = False  # Whether it lacks /v1/completions.

    def cpu_seconds(self) -> float:
        """The user and system time so far of the server's processes and their children."""
        parents = list(map(psutil.Process, self.pids))
        children = [child for parent in parents for child in parent.children()]
        return sum(sum(process.cpu_times()[:2]) for process in (*parents, *children))

    def draft_tokens(self) -> tuple[int, int]:
        """The draft tokens accepted, and those proposed, since the model was loaded."""
        time.sleep(2.5)  # The counts are reported once a second, and then relayed.
        placements = self.nodes[0].ask("/v1/cluster")["placements"] if self.nodes else ()
        activities = [each["activity"] for each in placements if each["model"] == self.model]
        accepted = sum(activity["accepted_tokens"] for activity in activities)
        return accepted, sum(activity["drafted_tokens"] for activity in activities)


def on_core(core: int, pinned: bool = True) -> list[str]:
    """The prefix that pins a command to one core, on Linux."""
    return ["taskset", "--cpu-list", str(core)] if pinned else []


@contextmanager
def ringlet_cluster(
    folder: Path,
    scratch: Path,
    count: int,
    *,
    pinned: bool = False,
    options: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
    name: str | None = None,
    mode: Mode = "pipeline",
    split: bool = True,
) -> Iterator[Server]:
    """A new cluster of `count` nodes, with the model in `folder` loaded across all of them.

    Without `split`, the cluster places the model as it likes.
    Requests go to the head. Clusters of the same `name` share a home, and so a disk cache.
    """
    name = name or f"ringlet, {count} node{'s' * (count > 1)}"
    if mode == "tensor":
        name, options = f"{name}, tensor", [*options, "--allow-tensor-parallel"]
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
                    prefix=on_core(index, pinned),
                )
            )
            for index in range(count)
        ]
        for node in nodes:
            node.wait_for_members(count)
        how = {"min_nodes": count, "mode": mode} if split else {}
        placed = nodes[0].ask("/v1/cluster/load", {"model": folder.name, **how})
        assert len(placed["stages"]) == (count if split else 1), placed
        head = next(n for n in nodes if n.ask("/v1/cluster")["self"] == placed["stages"][0]["node"])

        def peak_memory() -> int:
            return sum(node["memory"]["peak"] for node in head.ask("/v1/cluster")["nodes"])

        nodes.sort(key=lambda node: node is not head)
        pids = [node.process.pid for node in nodes]
        yield Server(name, head.url, folder.name, peak_memory, nodes, pids=pids)


@contextmanager
def baseline_server(
    folder: Path,
    scratch: Path,
    library: Literal["mlx_lm", "mlx_vlm"] = "mlx_lm",
    *,
    pinned: bool = False,
    ranks: int = 1,
    mode: Mode = "pipeline",
    hinted: bool = False,
) -> Iterator[Server]:
    """A library's server on the model in `folder`. mlx-lm's ranks communicate over MLX's ring.

    `hinted` gives it the thread-scheduling hints that ringlet's tensor workers use.
    """
    name = f"{library}.server" + f", {ranks} ranks" * (ranks > 1) + ", hinted" * hinted
    with ExitStack() as probes:
        sockets = [probes.enter_context(socket.create_server(LOOPBACK)) for _ in range(ranks + 1)]
        port, *rank_ports = (each.getsockname()[1] for each in sockets)
    hostfile = scratch / f"{port}.json"
    hostfile.write_text(json.dumps([[f"127.0.0.1:{p}"] for p in rank_ports]))
    peaks = [scratch / f"{port}-{rank}.peak" for rank in range(ranks)]
    processes: list[subprocess.Popen[bytes]] = []

    def is_listening() -> bool:
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    def peak_memory() -> int:
        return sum(int(peak.read_text()) for peak in peaks)

    @contextmanager
    def running() -> Iterator[None]:
        """Suspend the ranks between measurements: idle ones spin on the other servers' cores."""
        for process in processes:
            process.send_signal(signal.SIGCONT)
        yield
        for process in processes if ranks > 1 else ():
            process.send_signal(signal.SIGSTOP)

    with ExitStack() as stack:
        log = stack.enter_context((scratch / f"{name}.log").open("wb"))
        for rank, peak in enumerate(peaks):
            command = [
                *on_core(rank, pinned),
                sys.executable,
                "-m",
                "scripts.bench.baseline_server",
            ]
            command += [library, str(peak), "--model", str(folder)]
            command += ["--host", "127.0.0.1", f"--port={port}"]
            command += ["--hinted"] if hinted else []
            variables = {"OPENBLAS_NUM_THREADS": "1", **os.environ}
            if ranks > 1:
                variables |= {"MLX_HOSTFILE": str(hostfile), "MLX_RANK": str(rank)}
                command += ["--pipeline"] if mode == "pipeline" else []
            processes.append(subprocess.Popen(command, stdout=log, stderr=log, env=variables))
            stack.enter_context(processes[-1])
            stack.callback(processes[-1].kill)
        wait_for(is_listening, name, seconds=300)
        url, pids = f"http://127.0.0.1:{port}", [process.pid for process in processes]
        yield Server(name, url, str(folder), peak_memory, (), running, pids, library == "mlx_vlm")
