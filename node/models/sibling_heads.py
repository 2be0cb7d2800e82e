"""Finds a model's draft head in a sibling repo on the Hub, and fetches it."""

import asyncio
import logging
from contextlib import suppress

from cachetools import TTLCache

from inference.core.concurrency import within
from inference.core.failures import Failure
from inference.spec_decode.proposers import reads_hidden_states
from networking.transport import hub
from node.base.tasks import SingleFlight
from node.models import draft_heads
from node.models.draft_heads import BundledHead
from node.models.registry import ModelRegistry
from node.models.storage.manifest import malformed_as_unusable

log = logging.getLogger(__name__)

SEARCH_SECONDS = 3.0  # The longest that a model's first download waits to learn of a sibling.
SEARCH_AGAIN_SECONDS = 24 * 3600.0
MODELS_REMEMBERED = 256
MAX_RESULTS = 50


class SiblingHeads:
    """Fetches the heads that are published apart from their models, where downloads are allowed.

    A head is optional, so nothing here raises a Failure.
    """

    def __init__(self, registry: ModelRegistry) -> None:
        self._registry = registry
        self._working = SingleFlight[str | None]()
        # By model: the sibling that was found as it began to download, if any.
        self._found: TTLCache[str, str | None] = TTLCache(MODELS_REMEMBERED, SEARCH_AGAIN_SECONDS)

    async def before_load(self, model: str, head: BundledHead) -> str | None:
        """The id of a sibling to download along with the model's own weights.

        A model that has weights on disk never waits: its head arrives in the background, in time
        for a later load.
        """

        async def find() -> str | None:
            self._found[model] = sibling = await self._find(model, head)
            return sibling

        if not head.sibling_mark:
            return None
        is_new = all(copy.share == "none" for _, copy in self._registry.copies(model))
        if model not in self._found:
            self._found[model] = None
            work = find if is_new else lambda: self._pull(model, head)
            await within(SEARCH_SECONDS * is_new, self._working.run(model, work))
        return self._found.get(model) if is_new else None

    async def pull(self, model: str) -> None:
        """Give this node a whole copy of the model's sibling head, if it has one."""
        try:
            await self._pull(model, await self._registry.bundled_head(model))
        except Failure as failure:
            log.info("No draft head is fetched for %r: %s", model, failure)

    async def _pull(self, model: str, head: BundledHead) -> None:
        if sibling := await self._find(model, head):
            try:
                await self._registry.pull(sibling)
            except Failure as failure:
                log.warning("The draft head of %r is not fetched: %s", model, failure)

    async def _find(self, model: str, head: BundledHead) -> str | None:
        """A sibling that suits the model. The Hub is asked only if the cluster has none."""
        registry, prefix = self._registry, f"{draft_heads.sibling_stem(model)}-{head.sibling_mark}"
        is_from_hub = any(copy.on_hub for _, copy in registry.copies(model))
        if not (head.sibling_mark and is_from_hub and registry.may_download(prefix)):
            return None
        try:
            if found := await self.first_fitting(model, registry.ids()):
                return found
            repos = await asyncio.to_thread(
                hub.search, prefix, "safetensors", MAX_RESULTS, SEARCH_SECONDS
            )
        except (hub.HubUnavailable, hub.HubRefused, hub.NoSuchRepo) as error:
            log.info("Looking for a draft head of %r failed: %s", model, error)
            return None
        # Whole models that keep their heads have such names too.
        return await self.first_fitting(
            model, [r.id for r in repos if reads_hidden_states(r.config)]
        )

    async def first_fitting(self, model: str, ids: list[str]) -> str | None:
        """The best of `ids` whose name and config are those of a head for `model`."""
        for sibling in draft_heads.sibling_heads(model, ids):
            with suppress(Failure), malformed_as_unusable():
                head, target = [(await self._registry.summary(m)).config for m in (sibling, model)]
                if reads_hidden_states(head) and draft_heads.fits_target(head, target):
                    return sibling
        return None
