"""From a model's `draft` setting to the drafter that is loaded with it."""

from contextlib import suppress
from dataclasses import replace

from inference.core.failures import Failure, FailureKind
from inference.core.spec import SpeculativeConfig
from inference.spec_decode.proposers import reads_hidden_states
from node.models import draft_heads
from node.models.describer import ModelInfo
from node.models.registry import ModelRegistry
from node.models.resolver import ModelResolver
from node.models.sibling_heads import SiblingHeads
from node.models.storage.manifest import malformed_as_unusable
from node.models.updates import PullResult
from node.settings.sync import Settings

TOKENIZER_TEST_TEXT = "The quick brown fox,\n\tdef f(x): return x[1234] * 2.5  # naïve 数字 слова"


class DraftResolver:
    """Finds a model's drafter, named in its settings or its own head, and counts its memory."""

    def __init__(
        self, settings: Settings, resolver: ModelResolver, registry: ModelRegistry
    ) -> None:
        self._settings, self._resolver, self._registry = settings, resolver, registry
        self._siblings = SiblingHeads(registry)

    def of(self, model: str) -> SpeculativeConfig:
        """How the settings say that `model` gets its draft tokens."""
        settings = self._settings.of(model)
        name = settings.draft.strip()
        config = SpeculativeConfig(
            sparse_prefill=settings.sparse_prefill, why="Its settings say so."
        )
        if name.lower() == "auto":
            return replace(config, is_automatic=True, why="")
        if name.lower() in ("lookup", "off"):
            return replace(config, lookup=name.lower() == "lookup")
        return replace(config, model=self._resolver.resolve(name))

    async def pull(self, model: str, *, by_owner: bool = False, update: bool = False) -> PullResult:
        """Like the registry's, and then pull any sibling head that the model would use."""
        result = await self._registry.pull(model, by_owner=by_owner, update=update)
        if self._settings.of(model).draft.strip().lower() == "auto":
            await self._siblings.pull(model)
        return result

    async def with_draft(
        self, model: str, info: ModelInfo, *, may_fetch: bool = False
    ) -> ModelInfo:
        """`info` with its speculative config, and the draft model's memory added to the head's.

        Raises a Failure if the draft model does not suit `model`. With `may_fetch`, which is for a
        load, it looks on the Hub for a sibling head.
        """
        speculation, registry = self.of(model), self._registry
        if not info.kind.is_autoregressive:
            return replace(info, speculation=SpeculativeConfig(lookup=False))
        if not (draft := speculation.model):
            if speculation.sparse_prefill:
                raise _draft_unusable(model, "sparse_prefill needs a language model as the draft")
            if speculation.is_automatic:
                return await self._with_own_head(model, info, speculation, may_fetch)
            return replace(info, speculation=speculation)
        try:
            config = (await registry.summary(draft)).config
        except Failure as failure:
            raise replace(failure, message=f"The draft of {model!r}: {failure}") from failure
        if not reads_hidden_states(config):
            await self._check_tokenizers(model, draft)
        elif speculation.sparse_prefill:
            raise _draft_unusable(
                model, f"sparse_prefill needs a language model, and {draft!r} is none"
            )
        return _with_drafter(info, speculation, await self._size_of(draft, info))

    async def _with_own_head(
        self, model: str, info: ModelInfo, automatic: SpeculativeConfig, may_fetch: bool
    ) -> ModelInfo:
        """`info` with the model's head, bundled or in a sibling, or else with why it has none."""

        def lookup_only(why: str) -> ModelInfo:
            return replace(info, speculation=replace(automatic, why=why))

        if (head := info.head).tensors:
            why = "Its checkpoint has a multi-token prediction head."
            speculation, size = replace(automatic, has_bundled_head=True, why=why), head.size
        elif sibling := await self._sibling_head(model, info, may_fetch):
            why = f"{sibling[0]!r} is its draft head."
            speculation, size = replace(automatic, model=sibling[0], why=why), sibling[1]
        elif not head.is_declared:
            return lookup_only("It has no draft head.")
        elif not head.is_supported:
            return lookup_only("mlx-vlm cannot run the draft head of this architecture.")
        else:
            return lookup_only(
                "Its config declares a draft head, which its checkpoint lacks. No node had a "
                "sibling -MTP- repository when it was loaded."
            )
        without = lookup_only("Its draft head is left out, since the memory for it is not free.")
        return replace(_with_drafter(info, speculation, size), without_head=without)

    async def _sibling_head(
        self, model: str, info: ModelInfo, may_fetch: bool
    ) -> tuple[str, int] | None:
        """The id and bytes of a head for `model` that the cluster has, or will fetch with it."""
        coming = await self._siblings.before_load(model, info.head) if may_fetch else None
        if sibling := coming or await self._siblings.first_fitting(model, self._registry.ids()):
            with suppress(Failure):
                return sibling, await self._size_of(sibling, info)
        return None

    async def _size_of(self, draft: str, info: ModelInfo) -> int:
        config = (await self._registry.summary(draft)).config
        weights = await self._registry.loaded_size(draft, info.dtype)
        with malformed_as_unusable():
            if reads_hidden_states(config):
                return weights + draft_heads.head_bytes(config, info.dtype)
            return weights + draft_heads.draft_model_bytes(config, info.dtype)

    async def _check_tokenizers(self, model: str, draft: str) -> None:
        processors = [await self._registry.input_processor(each) for each in (model, draft)]
        encodings = {
            processor.tokenizer.encode(TOKENIZER_TEST_TEXT, add_special_tokens=False)
            for processor in processors
        }
        if len(encodings) > 1:
            raise _draft_unusable(model, f"its draft, {draft!r}, has another tokenizer")


def _with_drafter(info: ModelInfo, speculation: SpeculativeConfig, size: int) -> ModelInfo:
    """`info` with a drafter that takes `size` bytes on the head."""
    profile = info.profile.with_drafter(size)
    return replace(info, profile=profile, speculation=replace(speculation, size=size))


def _draft_unusable(model: str, why: str) -> Failure:
    message = f"{model!r} cannot be loaded as it is set: {why}. Change settings.toml."
    return Failure(FailureKind.DRAFT_UNUSABLE, message, "model")
