"""Real nodes under test, the models that they serve, and the faults that strike one node."""

import json
import shutil
import signal
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil

from node.base.home import cluster_key, new_key, set_cluster_key
from node.base.process import DIRECT_OPENER, NodeProcess, wait_for
from scripts.dev.checkpoints import write_tokenizer, write_weights

API_KEY = "chaos"
MEMORY = 80 * 10**6  # Bytes, over all nodes.
REPLY_SECONDS = 120
_TINY = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 32,
    "vocab_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 2048,
}
_LARGE = _TINY | {"hidden_size": 64, "intermediate_size": 4400, "num_hidden_layers": 12}
MODELS = {
    "model": _TINY,
    "other": _TINY,  # What the folder of "model" is replaced with.
    "mixed": _TINY | {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4},
    # Each has 41 MB of weights, so MEMORY holds only one at a time.
    "large-1": _LARGE,
    "large-2": _LARGE,
}


def write_models(folder: Path, nodes: int) -> None:
    # A node's share of MEMORY holds one of its two layers, and that layer's KV for 3,500 tokens.
    wide = _TINY | {"num_key_value_heads": 4, "head_dim": 640 // nodes}
    for seed, (name, config) in enumerate((MODELS | {"wide": wide}).items()):
        write_tokenizer(write_weights(folder / name, config, seed=seed), 512)
    # Other words too, so that one revision's tokenizer with the other's weights would show.
    words = folder / "other" / "tokenizer.json"
    words.write_text(words.read_text().replace("Ġw", "Ġv"))


class Cluster:
    """Nodes on loopback, each with a home of its own. They stop when `stack` closes.

    A node is given by its index. A fault lasts as long as its `with` block.
    """

    def __init__(self, count: int, folder: Path, stack: ExitStack) -> None:
        self.folder, self._count, self._stack = folder, count, stack
        # How often each node has gone down or come back. An odd count means that it is down.
        self.transitions = [0] * count
        self.revision = "model"  # The model whose files the folder of "model" has.
        write_models(folder / "originals", count)
        shutil.copytree(folder / "originals", folder / "models")
        key = new_key()
        for index in range(count):
            self.own_models(index).mkdir()
            self._make_home(index)
            set_cluster_key(self.home(index), key)
        self.nodes = [self._start(index) for index in range(count)]
        self._urls = [self._url(index) for index in range(count)]
        self.wait_for_all_nodes()

    def home(self, index: int) -> Path:
        return self.folder / f"home-{index}"

    def own_models(self, index: int) -> Path:
        """A model folder that only this node reads. The others must fetch what it holds."""
        return self.folder / f"models-{index}"

    def open(self, index: int, path: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._urls[index] + path, data, {"X-Api-Key": API_KEY})
        return DIRECT_OPENER.open(request, timeout=REPLY_SECONDS)

    def ask(self, index: int, path: str, body: object = None) -> Any:
        with self.open(index, path, body) as response:
            return json.load(response)

    def stages(self) -> list[int]:
        """The nodes that hold a stage of a ready pipeline of "model"."""
        state = self.ask(0, "/v1/cluster")
        names = {node["id"]: int(node["name"]) for node in state["nodes"]}
        ready = (p for p in state["placements"] if (p["model"], p["state"]) == ("model", "ready"))
        return [names[s["node"]] for p in ready for s in p["stages"] if s["node"] in names]

    def wait_for_all_nodes(self) -> None:
        def sees_all(index: int) -> bool:
            return len(self.ask(index, "/v1/cluster")["nodes"]) == self._count

        wait_for(lambda: all(map(sees_all, range(self._count))), "all nodes")

    def change_key(self, index: int) -> None:
        body = {"key": cluster_key(self.home(index))}
        missed = self.ask(index, "/v1/cluster/rotate-key", body)["missed"]
        assert not missed, f"These nodes did not take the new key: {missed}"

    def replace_folder(self, revision: str) -> None:
        """Put the files of the model `revision` in the folder of "model"."""
        folder, old = self.folder / "models" / "model", self.folder / "old"
        new = shutil.copytree(self.folder / "originals" / revision, self.folder / "new")
        self.revision = revision
        folder.rename(old)
        new.rename(folder)
        shutil.rmtree(old)

    @contextmanager
    def down(self, index: int, how: signal.Signals) -> Iterator[None]:
        self.transitions[index] += 1
        self.nodes[index].process.send_signal(how)
        yield
        self.nodes[index].stop()
        self.nodes[index] = self._start(index)
        self._urls[index] = self._url(index)
        self.transitions[index] += 1

    @contextmanager
    def frozen(self, index: int) -> Iterator[None]:
        self.nodes[index].process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.nodes[index].process.send_signal(signal.SIGCONT)

    @contextmanager
    def full_disk(self, index: int) -> Iterator[None]:
        """No file of the node can grow, not even its log. It needs Linux."""
        process = psutil.Process(self.nodes[index].process.pid)
        limits = process.rlimit(psutil.RLIMIT_FSIZE)
        process.rlimit(psutil.RLIMIT_FSIZE, (0, limits[1]))
        yield
        process.rlimit(psutil.RLIMIT_FSIZE, limits)

    def _make_home(self, index: int) -> None:
        self.home(index).mkdir(mode=0o700)

    def _url(self, index: int) -> str:
        return self.nodes[index].url

    def _start(
        self, index: int, options: tuple[str, ...] = (), prefix: tuple[str, ...] = ()
    ) -> NodeProcess:
        options += "--api-key", API_KEY, "--min-nodes", "2", "--disk-cache", "20MB"
        options += "--memory", f"{MEMORY // self._count // 10**6}MB"
        for folder in self.folder / "models", self.own_models(index):
            options += "--model-dir", str(folder)
        log = self.folder / f"{index}-{time.time():.0f}.log"
        node = NodeProcess(str(index), self.home(index), log, options, prefix=prefix)
        self._stack.callback(node.process.wait)
        self._stack.callback(node.process.kill)
        return node
