"""A process's limit on open files, and a node as a child process on loopback."""

import json
import os
import re
import resource
import signal
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from networking.discovery.interfaces import loopback_name

T = TypeVar("T")

# A urllib opener that ignores the proxy variables, which must not apply to requests to a node.
DIRECT_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def allow_open_files(count: int) -> None:
    """Raise the soft limit on open files towards `count`. macOS starts a process with 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))


def wait_for(probe: Callable[[], T | None], what: str, seconds: float = 60) -> T:
    """Poll `probe` until it returns something truthy. `what` names that in the TimeoutError."""
    deadline = time.monotonic() + seconds
    while not (found := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Gave up waiting for {what}.")
        time.sleep(0.05)
    return found


class NodeProcess:
    """A `node start` child process that writes its output to `log`. Leaving the block stops it."""

    def __init__(
        self,
        name: str,
        home: Path,
        log: Path,
        options: Sequence[str] = (),
        *,
        environment: Mapping[str, str] | None = None,
        prefix: Sequence[str] = (),
    ) -> None:
        """Start the node. `options` override the defaults; `prefix` is a wrapper command."""
        self.name, self._log = name, log
        command = [*prefix, sys.executable, "-m", "node", "start", "--name", name, "--port", "0"]
        command += ["--home", str(home), "--interface", loopback_name(), *options]
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("RINGLET_")}
        # Nodes share this machine's cores, and OpenBLAS's idle threads spin.
        variables = {"OPENBLAS_NUM_THREADS": "1", **inherited, **(environment or {})}
        self.process = self.spawn(command, variables, log)

    def spawn(
        self, command: Sequence[str], variables: Mapping[str, str], log: Path
    ) -> subprocess.Popen[bytes]:
        """Start the process. Tests override this to fork it instead."""
        with log.open("wb") as output:
            return subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=variables
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    @property
    def url(self) -> str:
        """The HTTP API's base URL. Blocks until the node is serving."""
        return self._wait_for_log(r"serving at (\S+)")

    @property
    def peer_port(self) -> int:
        return int(self._wait_for_log(r"peers: port (\d+)"))

    def open(self, path: str, body: object = None) -> Any:
        """GET `path`, or POST `body` to it as JSON, and return the open response."""
        data = None if body is None else json.dumps(body).encode()
        return DIRECT_OPENER.open(self.url + path, data)

    def ask(self, path: str, body: object = None) -> Any:
        """GET `path`, or POST `body` to it, and return the decoded JSON response."""
        with self.open(path, body) as response:
            return json.load(response)

    def wait_for_members(self, count: int) -> None:
        """Block until the node sees exactly `count` nodes, itself included."""
        wait_for(lambda: len(self.ask("/v1/cluster")["nodes"]) == count, f"{count} nodes")

    def stop(self) -> int:
        """Interrupt the node, kill it if it is slow to exit, and return its exit status."""
        self.process.send_signal(signal.SIGINT)
        try:
            return self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.process.kill()
            return self.process.wait()

    def _wait_for_log(self, pattern: str) -> str:
        """Wait until the log matches `pattern`, and return the match's first group."""

        def search() -> re.Match[str] | None:
            ended, match = self.process.poll() is not None, re.search(pattern, self.log)
            if ended and not match:
                raise ChildProcessError(f"The node {self.name!r} did not start:\n{self.log}")
            return match

        return wait_for(search, f"the node {self.name!r} to start")[1]
