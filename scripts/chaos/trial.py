"""Injects faults into a real cluster while clients stream, and measures how long they pause."""

import json
import random
import shutil
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from threading import Event, Thread
from typing import Any

from node.base.process import wait_for
from scripts.chaos.cluster import REPLY_SECONDS, Cluster
from scripts.chaos.traffic import Clients, Stream, request

STREAMS_PER_NODE = 2
SLOW_SECONDS, STOPPED_SECONDS, RUNNING_SECONDS = 5, 0.4, 0.1  # A slow node's duty cycle.
REJOIN_SECONDS = 4  # A node takes up a new key within two of its polls.
TURNS = 3  # Requests by each client of the two large models.
# Batched replies of "wide" lease 1,000 tokens each at first, and 1,600 at this length. So two or
# three start together, and those do not all fit to the end.
CROWD, CROWD_TOKENS = 3, 560
OVERTAKEN = 20  # A reply was preempted if it paused while another got this many pieces.


@dataclass(frozen=True)
class Fault:
    """A kind of fault, and the longest that it may pause a stream, in seconds."""

    inject: Callable[[int], AbstractContextManager[None]]  # Takes the node to strike.
    longest_pause: float
    stops_own_clients: bool = False  # Whether the streams through that node must wait for it.


class Trial:
    """Streams through every node of a cluster, with the faults that need no root.

    It first records the undisturbed reply to every request that it will send.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._count, self.clients = cluster, len(cluster.nodes), Clients(cluster)
        self._rng, self._pauses = random.Random(0), defaultdict[str, list[float]](list)
        self._turns = [request(f"large-{1 + n // 2}", n, "turn", 4) for n in range(4)]
        self._crowd = [request("wide", n, f"{n}", CROWD_TOKENS) for n in range(CROWD)]
        self._fetched, self._copies = request("other", 0, "fetch", 20), 0
        bodies = *self._turns, *self._crowd, self._fetched
        self._texts = {json.dumps(body): self.clients.reply(0, body) for body in bodies}
        self._streams = [Stream(n, self.clients) for n in range(STREAMS_PER_NODE * self._count)]
        self.faults: dict[str, Fault] = {
            "freeze": Fault(cluster.frozen, 4, stops_own_clients=True),
            "slow": Fault(self._slow_node, 5),
            "disk": Fault(self._full_disk, 5),
            "key": Fault(self._new_key, 5),
            "turns": Fault(self._two_models, 5),
            "pressure": Fault(self._memory_pressure, 5),
            "folder": Fault(self._new_folder, 10),  # New requests wait for the running replies.
        }

    @contextmanager
    def streaming(self) -> Iterator[None]:
        stop = Event()
        threads = [Thread(target=s.run, args=[stop], daemon=True) for s in self._streams]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            stop.set()
        for thread in threads:
            thread.join()

    def inject(self, kind: str) -> None:
        """Strike a node that holds a stage, wait for every stream to go on, and repair it."""
        fault, victim = (
            self.faults[kind],
            self._rng.choice(wait_for(self._cluster.stages, "stages")),
        )
        streams = [s for s in self._streams if s.ingress != victim or not fault.stops_own_clients]
        self._wait_for_text(self._streams)  # The last fault's pause is over.
        for stream in self._streams:
            stream.arrivals.clear()
        began = time.monotonic()
        with fault.inject(victim):
            self._wait_for_text(streams)
            times = [[began, *stream.arrivals] for stream in streams]
        self._cluster.wait_for_all_nodes()
        pause = max(b - a for arrivals in times for a, b in pairwise(arrivals))
        self._pauses[kind].append(pause)
        number, took = sum(map(len, self._pauses.values())), time.monotonic() - began
        print(f"{number}: {kind} {victim}: paused {pause:.1f} s of {took:.0f} s", flush=True)

    def report(self) -> bool:
        """Print the pauses by kind. Return whether every reply was right, and resumed in time."""
        late = [k for k, seen in self._pauses.items() if max(seen) > self.faults[k].longest_pause]
        for kind, seen in self._pauses.items():
            pauses = f"median pause {statistics.median(seen):.1f} s, longest {max(seen):.1f} s"
            limit = f", OVER THE LIMIT of {self.faults[kind].longest_pause} s" * (kind in late)
            print(f"{kind}: {len(seen)} faults; {pauses}{limit}")
        print(dict(self.clients.outcomes))
        return self.clients.all_answered and not late

    def _wait_for_text(self, streams: list[Stream]) -> None:
        since = time.monotonic() + 0.5  # Tokens that are on their way already prove nothing.
        what = "text on every stream"
        try:
            wait_for(lambda: all(s.arrivals[-1:] > [since] for s in streams), what, REPLY_SECONDS)
        except TimeoutError as error:
            raise TimeoutError(f"{error} The replies: {dict(self.clients.outcomes)}") from None

    def _check(
        self, ingress: int, body: Mapping[str, Any], model: str | None = None
    ) -> list[float]:
        """Send a recorded request, to `model` if that is given. Return when its pieces came."""
        arrivals, text = list[float](), self._texts[json.dumps(body)]
        body = {**body, "model": model or body["model"]}
        self.clients.check(ingress % self._count, body, lambda: [text], arrivals)
        return arrivals

    @contextmanager
    def _slow_node(self, index: int) -> Iterator[None]:
        for _ in range(round(SLOW_SECONDS / (STOPPED_SECONDS + RUNNING_SECONDS))):
            with self._cluster.frozen(index):
                time.sleep(STOPPED_SECONDS)
            time.sleep(RUNNING_SECONDS)
        yield

    @contextmanager
    def _full_disk(self, index: int) -> Iterator[None]:
        """Meanwhile ask for a new model on all nodes, though this one cannot store its part."""
        cluster, other = self._cluster, (index + 1) % self._count
        self._copies += 1
        name, staged = f"copy-{self._copies}", cluster.folder / "staged"
        shutil.copytree(cluster.folder / "originals" / "other", staged)
        config = json.loads((staged / "config.json").read_text())
        (staged / "config.json").write_text(json.dumps(config | {"copy": name}))  # A new revision.
        with cluster.full_disk(index):
            folder = staged.rename(cluster.own_models(other) / name)
            wait_for(lambda: name in str(cluster.ask(other, "/v1/models")), f"{name} to be listed")
            try:
                cluster.ask(other, "/v1/cluster/load", {"model": name, "min_nodes": self._count})
            except OSError as error:
                self.clients.count(f"FAILED to load beside a full disk: {error}")
            self._check(other, self._fetched, name)
            yield
        cluster.ask(other, "/v1/cluster/unload", {"model": name})
        shutil.rmtree(folder)

    @contextmanager
    def _new_key(self, index: int) -> Iterator[None]:
        self._cluster.change_key(index)
        time.sleep(REJOIN_SECONDS)
        yield

    @contextmanager
    def _two_models(self, index: int) -> Iterator[None]:
        """Two clients keep asking for each of two models, of which memory holds one."""

        def client(number: int) -> None:
            for _ in range(TURNS):
                self._check(index + number, self._turns[number])

        with ThreadPoolExecutor(len(self._turns)) as pool:
            list(pool.map(client, range(len(self._turns))))
        yield

    @contextmanager
    def _memory_pressure(self, index: int) -> Iterator[None]:
        """Start replies that each fit, and that outgrow the memory together."""
        self._cluster.ask(index, "/v1/cluster/load", {"model": "wide", "replicas": 1})
        # Whether they overlap enough depends on timing, so it may take more than one crowd.
        if not any(self._crowd_is_preempted(index) for _ in range(3)):
            self.clients.count("NOT PREEMPTED, so the fault proved nothing")
        yield

    def _crowd_is_preempted(self, index: int) -> bool:
        with ThreadPoolExecutor(CROWD) as pool:
            replies = list(pool.map(self._check, range(index, index + CROWD), self._crowd))
        gaps = (gap for arrivals in replies for gap in pairwise(arrivals))
        overtaken = (sum(a < t < b for t in other) for a, b in gaps for other in replies)
        return max(overtaken, default=0) >= OVERTAKEN

    @contextmanager
    def _new_folder(self, _: int) -> Iterator[None]:
        revision = "other" if self._cluster.revision == "model" else "model"
        self._cluster.replace_folder(revision)
        wait_for(lambda: all(s.revision == revision for s in self._streams), "the new revision")
        yield
