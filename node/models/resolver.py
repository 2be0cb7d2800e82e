"""From the name that a client gives to a model's id, its settings and its draft model."""

from dataclasses import replace
from typing import Any

from inference.core.failures import Failure, FailureKind
from inference.core.request import Request
from inference.core.spec import Dtype, SpeculativeConfig
from inference.spec_decode.proposers import DRAFT_CONTEXT, reads_hidden_states
from node.cluster.view import ClusterView
from node.models.registry import ModelInfo, ModelRegistry
from node.models.storage.manifest import malformed_as_unusable
from node.settings.names import Named, Names, match_ignoring_case
from node.settings.schema import Defaults
from node.settings.sync import Settings, with_settings_problem

TOKENIZER_TEST_TEXT = "The quick brown fox,\n\tdef f(x): return x[1234] * 2.5  # naïve 数字 слова"


class ModelResolver:
    """Resolves aliases, `:profile` suffixes and the default model, and applies their settings."""

    def __init__(self, view: ClusterView, settings: Settings, registry: ModelRegistry) -> None:
        self._view, self._settings, self._registry = view, settings, registry

    def resolve(self, name: str | None) -> str:
        """The id of the model that `name` stands for. No name means the default model."""
        return self._look_up(name)[0]

    def defaults(self, name: str | None) -> Defaults:
        """The model's request defaults, overridden by the profile that `name` asks for."""
        return self._look_up(name)[1]

    def uses_sparse_prefill(self, model: str) -> bool:
        return bool(self._settings.of(model).sparse_prefill)

    def apply(self, request: Request) -> Request:
        """`request` with the model's id, and with its defaults wherever the client set nothing."""
        model, defaults = self._look_up(request.model)
        return replace(
            request,
            model=model,
            sampling=defaults.sampling | request.sampling,
            max_tokens=defaults.max_tokens if request.max_tokens is None else request.max_tokens,
            context=min(filter(None, (request.context, defaults.context)), default=None),
            template_arguments=defaults.template_arguments | request.template_arguments,
        )

    def _look_up(self, name: str | None) -> tuple[str, Defaults]:
        found = self.find(name)
        settings = self._settings.of(found.model)
        if not found.profile:
            return found.model, settings
        if profile := match_ignoring_case(found.profile, settings.profiles):
            return found.model, settings.overridden_by(settings.profiles[profile])
        known = ", ".join(map(repr, settings.profiles)) or "none"
        message = (
            f"There is no model {found.model[:200]!r} with a profile {found.profile[:200]!r}. "
            f"Its profiles in settings.toml: {known}. See /v1/models."
        )
        raise Failure(
            FailureKind.MODEL_NOT_FOUND, with_settings_problem(message, self._view), "model"
        )

    def find(self, name: str | None) -> Named:
        """Resolve `name`. The default is the alias `default`, a --model, or the one loaded."""
        aliases = self._settings.all.aliases
        loaded = sorted({placement.spec.model for placement in self._view.placements()})
        defaults = [
            aliases.get("default"),
            *(node.default_model for node in self._view.nodes.values()),
            loaded[0] if len(loaded) == 1 else None,
        ]
        default = next(filter(None, defaults), None)
        if not (name := (name or "").strip() or default):
            message = "model: name one (see /v1/models), or start the node with --model."
            raise Failure(
                FailureKind.MODEL_REQUIRED, with_settings_problem(message, self._view), "model"
            )
        return Names([*self._registry.ids(), *loaded], aliases, default).find(name)


class DraftResolver:
    """Finds the draft model that a model's settings name, checks it, and counts its memory."""

    def __init__(
        self, settings: Settings, resolver: ModelResolver, registry: ModelRegistry
    ) -> None:
        self._settings, self._resolver, self._registry = settings, resolver, registry

    def of(self, model: str) -> SpeculativeConfig:
        """How the settings say that `model` gets its draft tokens."""
        settings = self._settings.of(model)
        name = settings.draft.strip()
        if name.lower() in ("lookup", "off"):
            return SpeculativeConfig(
                lookup=name.lower() == "lookup", sparse_prefill=settings.sparse_prefill
            )
        return SpeculativeConfig(
            model=self._resolver.resolve(name), sparse_prefill=settings.sparse_prefill
        )

    async def with_draft(self, model: str, info: ModelInfo) -> ModelInfo:
        """`info` with its speculative config, and the draft model's memory added to the head's.

        Raises a Failure if the draft model does not suit `model`.
        """
        speculation, registry = self.of(model), self._registry
        if not info.kind.generates:
            return info
        if not (draft := speculation.model):
            if speculation.sparse_prefill:
                raise _draft_unusable(model, "sparse_prefill needs a language model as the draft")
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
        weights, profile = await registry.loaded_size(draft, info.dtype), info.profile
        with malformed_as_unusable():
            size = weights + _kv_bytes_per_token(config, info.dtype) * DRAFT_CONTEXT
        profile = replace(
            profile,
            head_weights=profile.head_weights + size,
            head_inactive=profile.head_inactive + size,
        )
        return replace(info, profile=profile, speculation=speculation)

    async def _check_tokenizers(self, model: str, draft: str) -> None:
        processors = [await self._registry.input_processor(each) for each in (model, draft)]
        encodings = {
            processor.tokenizer.encode(TOKENIZER_TEST_TEXT, add_special_tokens=False)
            for processor in processors
        }
        if len(encodings) > 1:
            raise _draft_unusable(model, f"its draft, {draft!r}, has another tokenizer")


def _kv_bytes_per_token(config: dict[str, Any], dtype: Dtype | None) -> int:
    """A draft's KV bytes per token, from its config: a draft head cannot be built alone."""
    text = config | (config.get("text_config") or {})
    hidden, heads = text.get("hidden_size") or 0, text.get("num_attention_heads") or 1
    width = (text.get("num_key_value_heads") or heads) * (text.get("head_dim") or hidden // heads)
    values = int(text.get("kv_lora_rank") or 2 * width) * int(text.get("num_hidden_layers") or 1)
    stored = dtype or text.get("dtype") or text.get("torch_dtype")
    return values * (4 if stored == "float32" else 2)


def _draft_unusable(model: str, why: str) -> Failure:
    message = f"{model!r} cannot be loaded as it is set: {why}. Change settings.toml."
    return Failure(FailureKind.DRAFT_UNUSABLE, message, "model")
