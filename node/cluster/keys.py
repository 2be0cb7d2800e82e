"""The cluster key of a running node, and rejoining when the key or the network changes.

The key file in the node's home is the source of truth. Whatever changes the key writes it there,
and the node picks it up at its next poll.
"""

import asyncio
import hmac
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from inference.core.failures import Failure, FailureKind
from networking.discovery.interfaces import addresses_of
from networking.security.identity import OPEN_KEY, Identity, is_guessable
from node.base import home
from node.base.config import Config, UsageError
from node.cluster.methods import Method
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView

log = logging.getLogger(__name__)

TAKE_KEY_SECONDS = 5.0
TAKE_KEY = Method[str, None]("take_key", str, None)

POLL_SECONDS = 1.0
ASLEEP_SECONDS = 10.0  # A longer gap between two polls means that the machine slept.


class Keyring:
    """The cluster key in use, and the TLS identity and API key derived from it."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._last_warning = ""
        if config.key is not None and not home.adopt_given_key(config.home, config.key):
            log.warning(home.KEY_IGNORED)
        self._adopt(home.cluster_key(config.home))

    def reread(self) -> None:
        """Adopt the key on disk, unless its file is missing or damaged. This blocks on the disk."""
        try:
            key = home.stored_key(self._config.home)
        except (UsageError, OSError) as error:
            if str(error) != self._last_warning:
                log.warning("Keeping the key in use: %s", error)
            self._last_warning = str(error)
            return
        if key and key != self.key:
            self._adopt(key)

    def _adopt(self, key: str) -> None:
        if is_guessable(key) and not self._config.open:
            log.warning("%s %s", home.KEY_GUESSABLE, home.ROTATE_ADVICE)
        private = Identity(key)
        self.key = key
        self.identity = Identity(OPEN_KEY) if self._config.open else private
        # Everyone knows the open key, so the API key never comes from it.
        self.api_key = self._config.api_key or private.api_key


class KeyRotation:
    """Moves the whole cluster to a new key."""

    def __init__(self, config: Config, keyring: Keyring, view: ClusterView, rpc: Rpc) -> None:
        self._config, self._keyring, self._view, self._rpc = config, keyring, view, rpc
        self.rotating = asyncio.Lock()
        rpc.serve(TAKE_KEY, self._take_key)

    async def rotate(self, old: str) -> tuple[list[str], list[str]]:
        """Return the names of the nodes that took the new key, and of those that did not."""
        if not hmac.compare_digest(old.encode(), self._keyring.key.encode()):
            message = "key: this is not the cluster key. Run `node key --rotate` on a member."
            raise Failure(FailureKind.FORBIDDEN, message, "key")
        async with self.rotating:
            key, view = home.new_key(), self._view
            # Store it here first, so that no member moves to a key that this node failed to keep.
            await self._take_key(key)
            names = {node: view.name_of(node) for node in view.nodes if node != view.own.id}
            accepted = await asyncio.gather(*(self._send_key(node, key) for node in names))
        answers = [(view.own.name, True), *zip(names.values(), accepted, strict=True)]
        return sorted(n for n, ok in answers if ok), sorted(n for n, ok in answers if not ok)

    async def _send_key(self, node: str, key: str) -> bool:
        try:
            await asyncio.wait_for(self._rpc.call(node, TAKE_KEY, key), TAKE_KEY_SECONDS)
        except (Failure, TimeoutError):
            return False
        return True

    async def _take_key(self, key: str) -> None:
        if self._config.open:  # Otherwise anyone on the network could set this node's key.
            raise Failure(FailureKind.INVALID, "A cluster of --open nodes has no key to rotate.")
        await asyncio.to_thread(home.set_cluster_key, self._config.home, key)
        self._view.membership.expect_rotation()


@dataclass(frozen=True)
class NetworkState:
    """What a node's connections depend on: its key's fingerprint and its own addresses."""

    fingerprint: str
    addresses: tuple[str, ...]


def why_rejoin(before: NetworkState, now: NetworkState, seconds_between: float) -> str | None:
    """The reason to rejoin the cluster, if any, from two polls `seconds_between` apart."""
    if now.fingerprint != before.fingerprint:
        return "Taking up the new cluster key"
    if set(now.addresses) != set(before.addresses):
        return f"This node's addresses are now: {', '.join(now.addresses) or 'none'}"
    if seconds_between > ASLEEP_SECONDS:
        return f"Awake again after {seconds_between:.0f} s"
    return None


async def rejoin_on_change(
    known: NetworkState,
    interface: str | None,
    keyring: Keyring,
    rejoin: Callable[[NetworkState], Awaitable[None]],
) -> None:
    """Poll for ever, and call `rejoin` after a new key, new addresses or the machine's sleep."""

    def poll() -> NetworkState:
        keyring.reread()
        return NetworkState(keyring.identity.fingerprint, tuple(addresses_of(interface)))

    polled_at = time.time()  # The monotonic clock stands still while a machine sleeps.
    while True:
        await asyncio.sleep(POLL_SECONDS)
        now = await asyncio.to_thread(poll)
        if reason := why_rejoin(known, now, time.time() - polled_at):
            log.info("%s.", reason)
            await asyncio.sleep(POLL_SECONDS)  # Let every member get its TAKE_KEY call first.
            try:
                await rejoin(now)
            except OSError as error:  # An address may go as quickly as it came.
                log.warning("Could not rejoin yet: %s", error)
                continue
        known, polled_at = now, time.time()
