"""The cluster key of a running node. Its home has the last word, whoever wrote there."""

import asyncio
import hmac
import logging

from inference.failure import Failure, Kind
from networking.identity import OPEN_KEY, Identity
from node import home
from node.cluster.codec import Method
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView
from node.config import Config, UsageError

log = logging.getLogger(__name__)

ANSWER_SECONDS = 5.0
TAKE_KEY = Method[str, None]("take_key", str, None)


class Keyring:
    """What the node derives from the key in its home."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._complaint = ""
        if config.key is not None:
            home.set_cluster_key(config.home, config.key)
        self._adopt(home.cluster_key(config.home))

    def reread(self) -> None:
        """Blocks. A key file that is missing or damaged leaves the node as it is."""
        try:
            key = home.stored_key(self._config.home)
        except (UsageError, OSError) as error:
            if str(error) != self._complaint:
                log.warning("Keeping the key in use: %s", error)
            self._complaint = str(error)
            return
        if key and key != self.key:
            self._adopt(key)

    def _adopt(self, key: str) -> None:
        private = Identity(key)
        self.key = key
        self.identity = Identity(OPEN_KEY) if self._config.open else private
        # Everyone knows the open key, so the API key never comes from it.
        self.api_key = self._config.api_key or private.api_key


class Keys:
    """Moves the whole cluster to a new key."""

    def __init__(self, config: Config, keyring: Keyring, view: ClusterView, rpc: Rpc) -> None:
        self._config, self._keyring, self._view, self._rpc = config, keyring, view, rpc
        self.rotating = asyncio.Lock()
        rpc.serve(TAKE_KEY, self._take)

    async def rotate(self, old: str) -> tuple[list[str], list[str]]:
        """The names of the nodes that took the new key, and of those that did not answer."""
        if not hmac.compare_digest(old.encode(), self._keyring.key.encode()):
            message = "key: this is not the cluster key. Run `node key --rotate` on a member."
            raise Failure(Kind.FORBIDDEN, message, "key")
        async with self.rotating:
            key, view = home.new_key(), self._view
            await self._take(key)  # First, so that no member moves to a key that we failed to keep.
            names = {node: view.name_of(node) for node in view.nodes if node != view.own.id}
            took = await asyncio.gather(*(self._offer(node, key) for node in names))
        answers = [(view.own.name, True), *zip(names.values(), took, strict=True)]
        return sorted(n for n, ok in answers if ok), sorted(n for n, ok in answers if not ok)

    async def _offer(self, node: str, key: str) -> bool:
        try:
            await asyncio.wait_for(self._rpc.call(node, TAKE_KEY, key), ANSWER_SECONDS)
        except (Failure, TimeoutError):
            return False
        return True

    async def _take(self, key: str) -> None:
        if self._config.open:  # Or anyone on the network could choose this home's key.
            raise Failure(Kind.INVALID, "A cluster of --open nodes has no key to rotate.")
        await asyncio.to_thread(home.set_cluster_key, self._config.home, key)
