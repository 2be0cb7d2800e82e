"""Searches the Hub for models, and plans each on this cluster from its config and headers."""

import asyncio
import logging
import tempfile
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn, TypeVar, TypeVarTuple

from cachetools import LRUCache

from inference.core.concurrency import together
from inference.core.failures import Failure, FailureKind, as_failure
from inference.core.spec import ModelKind
from networking.transport.hub import FoundRepo, RepoListing
from node.base.config import Config
from node.cluster.inventory import ModelRevision
from node.cluster.messages import NodeState
from node.memory.pool import MemoryPool
from node.models import hub_results
from node.models.describer import ModelInfo
from node.models.registry import ModelRegistry
from node.models.storage import files
from node.models.storage.hub import Pause, list_commit
from node.models.storage.store import WeightStore
from node.placement.listing import ModelListing, ModelRequirements
from node.placement.policy.report import PlanReport

log = logging.getLogger(__name__)

T = TypeVar("T")
Args = TypeVarTuple("Args")

MAX_RESULTS = 30
MAX_SEARCHES = 4  # At once, on one node.
CHECKS_AT_ONCE = 3  # Repos being read, over all searches.
MAX_WEIGHT_FILES = 128  # Of a repo whose headers are read. Each takes two requests.
MAX_REMEMBERED = 256  # Commits whose profiles are kept.
LIST_SECONDS = 5.0  # Also bounds a name lookup, which no timeout of a socket does.
CHECK_SECONDS = 90.0  # For all the fits of one search.
MAX_SHRINKAGE = 2  # Weights may take this many times less memory than disk, as with --dtype.


@dataclass(frozen=True)
class SearchResult:
    """One repo, and how it would fit. Its fields are returned as JSON."""

    id: str
    downloads: int
    in_cluster: bool  # Whether some node has weights of it.
    checked: bool = False  # Until then, the fields below are unknown.
    has_update: bool = False  # Whether the cluster uses another commit than the newest.
    kind: ModelKind | None = None
    size: int | None = None  # Bytes of weights.
    fits: bool | None = None
    context: int | None = None  # The longest that the cluster could serve.
    model_context: int | None = None
    nodes: tuple[str, ...] = ()  # The names of those that it would run on.
    error: str | None = None  # Why it cannot be used, or could not be checked.


@dataclass(frozen=True)
class SearchResults:
    """A search's results so far."""

    query: str
    data: tuple[SearchResult, ...]
    left_out: int  # Matching repos whose format or architecture cannot be loaded.

    @property
    def is_complete(self) -> bool:
        return all(result.checked for result in self.data)


class HubSearch:
    """Runs this node's searches. They leave nothing in the store, and fetch no model's weights."""

    def __init__(
        self, config: Config, pool: MemoryPool, registry: ModelRegistry, listing: ModelListing
    ) -> None:
        self._config, self._pool, self._view = config, pool, pool.view
        self._registry, self._listing = registry, listing
        self._searches = 0
        self._checking, self._building = asyncio.Semaphore(CHECKS_AT_ONCE), asyncio.Lock()
        # A thread outlives a search that is given up, so there are more than can be in use.
        self._threads = ThreadPoolExecutor(4 * MAX_SEARCHES + CHECKS_AT_ONCE, "search")
        self._described = LRUCache[object, tuple[ModelInfo, int]](MAX_REMEMBERED)

    async def run(self, query: str, limit: int, *, by_owner: bool) -> AsyncGenerator[SearchResults]:
        """Yield the results at once, and again as fits are found. Closing this ends the work."""
        if not (by_owner or self._config.download):
            message = "Downloads on request are off. Run `node search` on a node's own machine."
            raise Failure(FailureKind.DOWNLOADS_OFF, message)
        if self._searches >= MAX_SEARCHES:
            message = f"This node is running {MAX_SEARCHES} searches, its limit. Try again soon."
            raise Failure(FailureKind.BUSY, message)
        self._searches += 1
        checks: list[asyncio.Task[SearchResult]] = []
        try:
            repos, left_out = await self._find(query, limit)
            known, deadline = (
                self._registry.ids(),
                asyncio.get_running_loop().time() + CHECK_SECONDS,
            )
            found = [SearchResult(repo.id, repo.downloads, repo.id in known) for repo in repos]
            yield SearchResults(query, tuple(found), left_out)
            pairs = zip(repos, found, strict=True)
            checks = [asyncio.create_task(self._check(*pair, deadline)) for pair in pairs]
            pending = set(checks)
            while pending:
                _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                found = [
                    f if c in pending else c.result() for c, f in zip(checks, found, strict=True)
                ]
                yield SearchResults(query, tuple(found), left_out)
        finally:
            self._searches -= 1
            for check in checks:
                check.cancel()

    async def _find(self, query: str, limit: int) -> tuple[list[FoundRepo], int]:
        lists = (self._call(hub_results.find_repos, query.split(), t) for t in hub_results.TAGS)
        try:
            async with asyncio.timeout(LIST_SECONDS):
                found = [repo for repos in await together(*lists) for repo in repos]
        except TimeoutError:
            raise hub_results.cannot_search(f"no answer came in {LIST_SECONDS:.0f} s") from None
        return await self._call(hub_results.choose, found, query, limit)

    async def _check(self, repo: FoundRepo, result: SearchResult, deadline: float) -> SearchResult:
        """`result` with its fit, or with the reason that it has none."""
        result = replace(result, checked=True)
        try:
            async with asyncio.timeout_at(deadline), self._checking:
                return await self._fit(repo, result)
        except TimeoutError:
            return replace(result, error="Checking it took too long. `node plan` has no limit.")
        except Exception as error:  # One repo's files must not end the search.
            if not isinstance(error, Failure):
                log.exception("Checking %r failed", repo.id)
            return replace(result, error=as_failure(error).message)

    async def _fit(self, repo: FoundRepo, result: SearchResult) -> SearchResult:
        model = repo.id
        listing = await self._call(lambda: list_commit(model, None, _give_up, with_metadata=True))
        if not listing:
            raise files.unusable(f"Hugging Face does not show {model!r} to this node.")
        if chosen := self._registry.preferred_copy(model):  # Its id would load this copy.
            report, summary = await self._listing.plan(model), await self._registry.summary(model)
            has_update = ModelRevision(model, chosen[1].stamp).commit not in (None, listing.commit)
            result = replace(result, kind=await self._registry.kind(model), has_update=has_update)
            return _with_report(replace(result, size=summary.size), report)
        size, memory = hub_results.weights_size(listing), sum(n.budget for n in self._nodes)
        if size and size > MAX_SHRINKAGE * memory:
            return replace(result, size=size, fits=False)
        if sum(map(files.is_weights, listing.files)) > MAX_WEIGHT_FILES:
            why = f"It has over {MAX_WEIGHT_FILES} weight files, so check it with `node plan`."
            return replace(result, size=size, error=why)
        key = model, listing.commit, frozenset((n.dtype, n.device.kind) for n in self._nodes)
        if key not in self._described:
            self._described[key] = await self._describe(listing, repo)
        info, size = self._described[key]
        profile = info.profile
        profile = profile.with_kv_bits(
            self._pool.kv_bits(model) if profile.can_quantize_kv else None
        )
        report = await self._listing.report(model, ModelRequirements(profile, info.context))
        return _with_report(replace(result, kind=info.kind, size=size), report)

    @property
    def _nodes(self) -> list[NodeState]:
        return list(self._view.nodes.values())

    async def _describe(self, listing: RepoListing, repo: FoundRepo) -> tuple[ModelInfo, int]:
        """Build the model from its headers, in a temporary store. Also returns its bytes."""
        manifest = await self._call(hub_results.manifest_to_plan, listing, repo, _give_up)
        with tempfile.TemporaryDirectory(prefix="ringlet-", ignore_cleanup_errors=True) as scratch:
            store = WeightStore(Path(scratch))
            entry = await self._call(lambda: store.add(manifest, is_staged=True))
            folder = await self._call(store.without_code, entry.path, entry.names, entry.stamp)
            async with self._building:  # Each build takes the MLX thread from the replies.
                build = self._registry.describe_copy(entry, entry.revision, folder)
                try:
                    info = await asyncio.shield(task := asyncio.create_task(build))
                finally:  # A build cannot be stopped, and needs its files to the end.
                    await asyncio.gather(task, return_exceptions=True)
        return info, sum(file.size for file in manifest.files if files.is_weights(file.name))

    async def _call(self, job: Callable[[*Args], T], *args: *Args) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, job, *args)


def _give_up(pause: Pause) -> NoReturn:
    """A search never waits for the Hub to recover."""
    raise Failure(FailureKind.HUB_UNAVAILABLE, f"It was not checked: {pause.reason}.")


def _with_report(result: SearchResult, report: PlanReport) -> SearchResult:
    result = replace(result, fits=bool(report.roomiest), model_context=report.model_context or None)
    if not (layout := report.roomiest):
        return result
    nodes = tuple(stage.node for stage in layout.stages)
    return replace(result, context=layout.context or None, nodes=nodes)
