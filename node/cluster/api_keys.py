"""The named API keys that are valid on this node, and their replication to every other."""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from inference.core.concurrency import together, within
from inference.core.failures import Failure, FailureKind
from node.base import named_keys
from node.base.config import Config, UsageError
from node.base.named_keys import DEFAULT_NAME, NamedKey, Records, merged
from node.cluster.methods import Method
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
EXCHANGE_SECONDS = 5.0
CATCH_UP_SECONDS = 5.0  # A node that starts, and meets no peer in this time, trusts its own file.
# Sends the caller's records, and replies with the merge of both.
EXCHANGE = Method[Records, Records]("exchange_api_keys", Records, Records)


class ApiKeys:
    """This node's copy of the named keys. It follows the home's file, and the peers' copies.

    With --open anyone may be a peer, so nothing is exchanged, and each home has its own keys.
    """

    def __init__(self, config: Config, view: ClusterView, rpc: Rpc) -> None:
        self._config, self._view, self._rpc = config, view, rpc
        self.records: Records = ()
        self._valid: dict[str, NamedKey] = {}  # By hash.
        self._names: dict[str, str] = {}  # By id.
        self._revoked: set[str] = set()  # Ids.
        self._peer_records: dict[str, Records] = {}
        self._problem: str | None = None  # Why the file is behind `records`.
        self._changing, self._caught_up = asyncio.Lock(), asyncio.Event()
        self._adopt(self._save(()))  # Blocking, so that the first request has the keys.
        if config.open:
            self._caught_up.set()
        else:
            rpc.serve(EXCHANGE, self._exchange)

    @property
    def are_in_use(self) -> bool:
        return bool(self._valid)

    async def find(self, secret: str) -> NamedKey | None:
        """The record of a valid key. A node that has just started first hears from a peer."""
        await self._caught_up.wait()
        return self._valid.get(named_keys.hash_of(secret))

    def name_of(self, tenant: str) -> str:
        return self._names.get(tenant, tenant) if tenant else DEFAULT_NAME

    def is_revoked(self, tenant: str) -> bool:
        return tenant in self._revoked

    async def add(self, name: str, *, admin: bool) -> tuple[str, list[str]]:
        """Make a key. Return it, and the names of the members that did not take it."""
        async with self._changing:
            await self._catch_up()
            with _refusing(FailureKind.INVALID):
                secret, record = named_keys.new_named_key(self.records, name, admin=admin)
            stored = await asyncio.to_thread(self._save, (record,))
            if record not in stored:
                raise Failure(FailureKind.DISK_ERROR, f"{self._problem} No key was made.")
            self._adopt(stored)
        return secret, await self._replicate()

    async def revoke(self, name: str) -> list[str]:
        """Revoke a key, even if the disk fails. Return the members that did not hear of it."""
        await self._catch_up()
        with _refusing(FailureKind.NOT_FOUND):
            revocations = named_keys.revocations(self.records, name)
        await self._merge(revocations)
        missed = await self._replicate()
        if self._problem:
            message = (
                f"{self._problem} The key is revoked, but a restart may make this node forget."
            )
            raise Failure(FailureKind.DISK_ERROR, message)
        return missed

    async def run(self, end_requests: Callable[[Collection[str]], None]) -> None:
        """Keep up with the file and the peers. `end_requests` is given the revoked keys' ids."""
        asyncio.get_running_loop().call_later(CATCH_UP_SECONDS, self._caught_up.set)

        async def follow_file() -> None:
            while True:
                await self._merge(())
                end_requests(self._revoked)
                await asyncio.sleep(POLL_SECONDS)

        async def follow_peers() -> None:
            while True:
                members = set(self._view.nodes)
                await self._replicate()
                await within(POLL_SECONDS, self._until_members_differ(members))

        await together(follow_file(), follow_peers())

    async def _until_members_differ(self, members: set[str]) -> None:
        await self._view.until(lambda: self._view.nodes.keys() != members)

    async def _catch_up(self) -> None:
        await self._merge(())
        await self._replicate()

    async def _replicate(self) -> list[str]:
        """Exchange records with each member that may differ. Return those that failed, by name."""
        if self._config.open:
            return []
        peers = [node for node in self._view.nodes if node != self._view.own.id]
        self._peer_records = {n: r for n, r in self._peer_records.items() if n in peers}
        behind = [node for node in peers if self._peer_records.get(node) != self.records]
        answered = await together(*map(self._exchange_with, behind))
        if any(answered):
            self._caught_up.set()
        missed = (node for node, ok in zip(behind, answered, strict=True) if not ok)
        return sorted(map(self._view.name_of, missed))

    async def _exchange_with(self, node: str) -> bool:
        async def exchange() -> None:
            theirs = await self._rpc.call(node, EXCHANGE, self.records)
            await self._exchange(theirs)
            self._peer_records[node] = theirs

        try:
            return await within(EXCHANGE_SECONDS, exchange())
        except Failure as failure:
            log.debug("API keys did not reach %r: %s", self._view.name_of(node), failure)
            return False

    async def _exchange(self, theirs: Records) -> Records:
        if merged(self.records, theirs) != self.records:
            await self._merge(theirs)
        return self.records

    async def _merge(self, received: Records) -> None:
        self._adopt(received)  # First, so that a revocation does not wait for the disk.
        self._adopt(await asyncio.to_thread(self._save, ()))

    def _save(self, added: Records) -> Records:
        """Bring the file up to date, and return its records, or none if that fails. It blocks."""
        try:
            stored = named_keys.store_records(self._config.home, (*self.records, *added))
        except (UsageError, OSError) as error:
            why = f"{error.strerror}." if isinstance(error, OSError) else error
            problem = f"API keys cannot be stored on {self._config.name!r}: {why}"
            if problem != self._problem:
                log.warning("%s", problem)
            self._problem = problem
            return ()
        self._problem = None
        return stored

    def _adopt(self, received: Records) -> None:
        if (records := merged(self.records, received)) != self.records:
            self.records = records
            self._valid = {key.sha256: key for key in records if not key.revoked}
            self._names = {key.id: key.name for key in records}
            self._revoked = {key.id for key in records if key.revoked}


@contextmanager
def _refusing(kind: FailureKind) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise Failure(kind, str(error), "name") from error
