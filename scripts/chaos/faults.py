"""Inject faults into a real cluster while it streams, and check that no reply changes.

    sudo python -m scripts.chaos.faults

Four nodes in network namespaces serve eight streams, greedy and seeded. Each reply whose ingress
survived must be answered, must equal the undisturbed text, and must resume in time. It needs Linux,
root, iproute2 and nftables.
"""

import argparse
import json
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from node.base.process import NodeProcess
from scripts.chaos.cluster import Cluster
from scripts.chaos.trial import Fault, Trial
from scripts.dev import namespaces

NODES, PORT = 4, 5280
LOSS_PERCENT, LOSS_SECONDS = 10, 2
DISK_BYTES = 4 * 10**9  # A tmpfs takes memory only for what it holds.


class LanCluster(Cluster):
    """Nodes on hosts of their own, each with a tmpfs as its home."""

    def __init__(self, hosts: list[namespaces.Host], folder: Path, stack: ExitStack) -> None:
        self._hosts = hosts
        super().__init__(len(hosts), folder, stack)

    @contextmanager
    def dropping_packets(self, index: int, percent: int = 100) -> Iterator[None]:
        """Drop packets from the other nodes. Clients still reach the node."""
        nft = [*self._hosts[index].prefix, "nft"]
        peers = ", ".join(host.address for host in self._hosts)
        condition = f"numgen random mod 100 < {percent}" if percent < 100 else ""
        rule = f"type filter hook input priority 0; ip saddr {{ {peers} }} {condition} drop;"
        subprocess.run([*nft, f"table ip chaos {{ chain input {{ {rule} }}; }}"], check=True)
        time.sleep(LOSS_SECONDS if percent < 100 else 0)
        yield
        subprocess.run([*nft, "delete table ip chaos"], check=True)

    @contextmanager
    def full_disk(self, index: int) -> Iterator[None]:
        """Shrink the node's tmpfs to a little over what it holds, and fill the rest."""
        home = self.home(index)
        _run("mount", "-o", f"remount,size={shutil.disk_usage(home).used + 10**7}", home)
        with suppress(OSError):
            (home / "filler").write_bytes(bytes(shutil.disk_usage(home).total))
        yield
        (home / "filler").unlink()
        _run("mount", "-o", f"remount,size={DISK_BYTES}", home)

    def _make_home(self, index: int) -> None:
        super()._make_home(index)
        _run("mount", "-t", "tmpfs", "-o", f"size={DISK_BYTES},mode=700", "home", self.home(index))
        self._stack.callback(_run, "umount", self.home(index))

    def _url(self, index: int) -> str:
        super()._url(index)  # Waits until it serves.
        return f"http://{self._hosts[index].address}:{PORT}"

    def _start(
        self, index: int, options: tuple[str, ...] = (), prefix: tuple[str, ...] = ()
    ) -> NodeProcess:
        options += "--interface", namespaces.INTERFACE, "--port", str(PORT)
        return super()._start(index, options, (*self._hosts[index].prefix, *prefix))


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


def run(hosts: list[namespaces.Host], count: int, kinds: list[str] | None, folder: Path) -> bool:
    """Inject `count` faults. Return whether all replies matched, and came in time."""
    with ExitStack() as stack:
        cluster = LanCluster(hosts, folder, stack)
        trial = Trial(cluster)
        trial.faults |= {
            "kill": Fault(partial(cluster.down, how=signal.SIGKILL), 5, stops_own_clients=True),
            "restart": Fault(partial(cluster.down, how=signal.SIGINT), 5, stops_own_clients=True),
            "partition": Fault(cluster.dropping_packets, 4, stops_own_clients=True),
            "loss": Fault(partial(cluster.dropping_packets, percent=LOSS_PERCENT), 5),
        }
        if unknown := set(kinds := kinds or list(trial.faults)) - trial.faults.keys():
            sys.exit(f"--kinds: {', '.join(unknown)} is not among {', '.join(trial.faults)}.")
        with trial.streaming():
            for kind in islice(cycle(kinds), count):
                trial.inject(kind)
    return trial.report()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=110, help="in all; the kinds take turns")
    parser.add_argument("--kinds", nargs="+", help="as the report names them; by default, all")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the nodes' logs")
    parser.add_argument("--hosts", help=argparse.SUPPRESS)
    args = parser.parse_args()
    # SIGTERM must unwind the stack too, or the nodes and namespaces would be left behind.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if not args.hosts:  # Make the network, and run this script again on a host inside it.
        with namespaces.lan(NODES + 1) as (*hosts, client):
            listed = json.dumps([vars(host) for host in hosts])
            again = [sys.executable, "-m", "scripts.chaos.faults", *sys.argv[1:], "--hosts", listed]
            sys.exit(subprocess.run([*client.prefix, *again]).returncode)
    with tempfile.TemporaryDirectory() as scratch:
        hosts = [namespaces.Host(**host) for host in json.loads(args.hosts)]
        sys.exit(0 if run(hosts, args.faults, args.kinds, args.keep or Path(scratch)) else 1)


if __name__ == "__main__":
    main()
