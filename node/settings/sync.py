"""The settings in force on this node, and their replication to every other."""

import asyncio
import errno
import hashlib
import logging
from typing import Any

from inference.core.concurrency import race, together
from inference.core.failures import Failure, FailureKind
from node.base.config import Config
from node.cluster.methods import Method
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView
from node.settings.ledger import Ledger, edited, encoded, merged, settings_of, values_of
from node.settings.names import SettingsIndex
from node.settings.schema import AllSettings, BadSetting, Key, ModelSettings, flattened
from node.settings.store import SettingsStore

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
WARNING_SECONDS = 5.0  # By then a node that starts has heard which models its peers have.
MAX_SETTINGS_BYTES = 128 * 1024  # For changes over HTTP; well within the file's limit.
EXCHANGE_TIMEOUT_SECONDS = 10.0  # By then a silent node is no longer a member.
# Sends the caller's ledger, and replies with the merge of both.
EXCHANGE = Method[Ledger, Ledger]("exchange_settings", Ledger, Ledger)


def with_settings_problem(message: str, view: ClusterView) -> str:
    """`message` about an unknown name, and any rejected file in which that name may be."""
    for node in view.nodes.values():
        if problem := node.settings_problem:
            return f"{message} The settings.toml of {node.name!r} is not in use: {problem}"
    return message


class Settings:
    """The current settings. Polls settings.toml for edits, and exchanges ledgers with peers."""

    def __init__(self, config: Config, view: ClusterView, rpc: Rpc) -> None:
        self._name, self._view, self._rpc = config.name, view, rpc
        self._store = SettingsStore(config.home)
        self.path = self._store.path
        self._ledger: Ledger = ()
        self._disk_problem: str | None = None  # Why the files are behind the settings in force.
        self._peer_ledgers: dict[str, Ledger] = {}
        self._syncing, self._changed = asyncio.Lock(), asyncio.Event()
        self._patching = asyncio.Lock()
        self.all = AllSettings()
        self._cached_index = SettingsIndex(self.all, ())
        self._apply(self._save((), {}))  # Blocking, so that the first request has the settings.
        rpc.serve(EXCHANGE, self._exchange)

    @property
    def problem(self) -> str | None:
        """Why this node's settings.toml is not in use or not up to date. None if all is well."""
        return self._disk_problem or self._store.problem

    @property
    def warnings(self) -> list[str]:
        """What is valid in the settings, and yet has no effect."""
        return self._index().warnings

    @property
    def version(self) -> str:
        """A digest of the values in force, on which all nodes that have them agree."""
        return hashlib.sha256(repr(values_of(self._ledger)).encode()).hexdigest()[:32]

    async def run(self) -> None:
        await together(self._watch_file(), self._watch_members(), self._log_warnings())

    async def changed(self) -> None:
        """Wait for the next change to any setting."""
        await self._changed.wait()

    def of(self, model: str) -> ModelSettings:
        return self._index().of(model)

    def pinned(self) -> list[str]:
        return self._index().pinned()

    async def set(self, model: str, **fields: Any) -> None:
        """Set fields of `model`; None deletes one. Returns once the live members have them."""
        *overridden, table = self._index().tables(model) or [model]
        cleared = {other: dict.fromkeys(fields) for other in overridden}
        await self.patch({"models": cleared | {table: fields}})

    async def patch(self, tables: dict[str, Any], if_version: str | None = None) -> None:
        """Change the values that `tables` has. None deletes a value, or a whole table.

        Raises a Failure, and changes nothing, if this node cannot store the result, or if the
        settings' `version` is not `if_version`.
        """
        async with self._patching:
            await self._sync((), {})
            if if_version not in (None, self.version):
                message = "The settings have changed since you read them. Read them again."
                raise Failure(FailureKind.SETTINGS_CHANGED, message)
            await self._sync((), self._validated_changes(tables))
        await self._replicate()

    def _validated_changes(self, tables: dict[str, Any]) -> dict[Key, Any]:
        given, known = flattened(tables), values_of(self._ledger)
        replaced = (key for key in known if any(key[: n + 1] in given for n in range(len(key))))
        changes = dict.fromkeys(replaced) | {k: v for k, v in given.items() if v is not None}
        after = edited(self._ledger, encoded(changes), 0)
        if len(repr(values_of(after))) > MAX_SETTINGS_BYTES:
            raise Failure(
                FailureKind.TOO_LARGE, f"Settings may be {MAX_SETTINGS_BYTES // 1024} KiB in all."
            )
        try:
            settings_of(after)
        except BadSetting as error:
            raise Failure(FailureKind.INVALID, f"{error}.", ".".join(error.key)[:200]) from error
        return changes

    def _index(self) -> SettingsIndex:
        ids = {model for node in self._view.nodes.values() for model in node.inventory.models}
        if self._cached_index.settings is not self.all or self._cached_index.ids != ids:
            self._cached_index = SettingsIndex(self.all, ids)
        return self._cached_index

    async def _watch_file(self) -> None:
        seen = None
        while True:
            stamp = await asyncio.to_thread(self._store.stamp)
            if stamp != seen or self._disk_problem:
                seen = stamp
                await self._sync((), {})
            self._view.update(settings_problem=self.problem)
            await asyncio.sleep(POLL_SECONDS)

    async def _log_warnings(self) -> None:
        logged: list[str] = []
        while True:
            await asyncio.sleep(WARNING_SECONDS)
            for warning in self.warnings:
                if warning not in logged:
                    log.warning("settings.toml: %s", warning)
            logged = self.warnings

    async def _watch_members(self) -> None:
        while True:
            await self._replicate()
            await race(asyncio.sleep(POLL_SECONDS), self.changed())

    async def _replicate(self) -> None:
        """Exchange ledgers with each member whose last known ledger differs from this node's."""
        members = self._view.membership.members
        self._peer_ledgers = {
            node: ledger for node, ledger in self._peer_ledgers.items() if node in members
        }
        behind = [node for node in members if self._peer_ledgers.get(node, ()) != self._ledger]
        await together(*map(self._exchange_with, behind))

    async def _exchange_with(self, node: str) -> None:
        try:
            async with asyncio.timeout(EXCHANGE_TIMEOUT_SECONDS):
                theirs = await self._rpc.call(node, EXCHANGE, self._ledger)
            await self._exchange(theirs)
            self._peer_ledgers[node] = theirs
        except (Failure, TimeoutError) as error:
            log.debug("Settings did not reach %r: %r", self._view.name_of(node), error)

    async def _exchange(self, theirs: Ledger) -> Ledger:
        """Merge a peer's ledger into this node's, and return the result."""
        if (both := merged(self._ledger, theirs)) != self._ledger:
            try:
                settings_of(both)
            except (BadSetting, ValueError, TypeError) as error:
                raise Failure(
                    FailureKind.INTERNAL, f"A peer sent a bad setting: {error}"
                ) from error
            await self._sync(theirs, {})
        return self._ledger

    async def _sync(self, received: Ledger, changes: dict[Key, Any]) -> None:
        async with self._syncing:
            self._apply(await asyncio.to_thread(self._save, received, changes))

    def _save(self, received: Ledger, changes: dict[Key, Any]) -> Ledger:
        """Merge and save, blocking. If the disk fails, `changes` are refused with a Failure.

        What was `received` holds even then: the peer that accepted it has stored it.
        """
        known = merged(self._ledger, received)
        try:
            saved = self._store.sync(known, encoded(changes))
        except OSError as error:
            problem = f"Settings cannot be saved on {self._name!r}: {error.strerror or error}"
            if changes:
                is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
                kind = FailureKind.INSUFFICIENT_DISK if is_full else FailureKind.DISK_ERROR
                raise Failure(kind, f"{problem}. Nothing was changed.") from error
            if problem != self._disk_problem:
                log.warning("%s", problem)
            self._disk_problem = problem
            return known
        self._disk_problem = None
        return saved

    def _apply(self, ledger: Ledger) -> None:
        if ledger != self._ledger:
            self._ledger, self.all = ledger, settings_of(ledger)
            changed, self._changed = self._changed, asyncio.Event()
            changed.set()
