"""From the name that a client gives to a model's id, its settings and any adapter."""

from contextlib import suppress
from dataclasses import dataclass, replace

from inference.core.adapters import AdapterRevision
from inference.core.failures import Failure, FailureKind
from inference.core.request import Request
from inference.processing.input_processor import InputProcessor
from node.cluster.inventory import ModelRevision
from node.cluster.view import ClusterView
from node.models.adapter_files import base_of
from node.models.registry import ModelRegistry
from node.settings.names import Named, Names, match_ignoring_case
from node.settings.schema import Defaults
from node.settings.sync import Settings, with_settings_problem


@dataclass(frozen=True)
class Target:
    """What a name runs on: the model whose weights are loaded, and the id of any adapter."""

    model: str
    adapter: str | None = None


class ModelResolver:
    """Resolves aliases, `:profile` suffixes and the default model, and applies their settings."""

    def __init__(self, view: ClusterView, settings: Settings, registry: ModelRegistry) -> None:
        self._view, self._settings, self._registry = view, settings, registry

    def resolve(self, name: str | None) -> str:
        """The id of the model that `name` stands for. No name means the default model."""
        return self._look_up(name)[0]

    async def target(self, name: str | None) -> Target:
        """Like `resolve`, but an adapter's id leads to its base. It may fetch a manifest."""
        model, defaults = self._look_up(name)
        base = await self.base_of(model)
        if not defaults.adapter:
            return Target(base, model) if base else Target(model)
        adapter = self.resolve(defaults.adapter)
        if base:
            raise _adapter_unusable(f"{model!r} is an adapter, and cannot take another")
        if not (await self._registry.summary(adapter)).is_adapter:
            raise _adapter_unusable(f"{adapter!r}, set as the adapter of {model!r}, is no adapter")
        return Target(model, adapter)

    async def base_of(self, model: str) -> str | None:
        """The id of the base that `model` names, or None if it is no adapter."""
        if not (summary := await self._registry.summary(model)).is_adapter:
            return None
        # Without wildcards or the default model, which are not meant for an absent base.
        aliases = {name: to for name, to in self._settings.all.aliases.items() if "*" not in name}
        ids = [each for each in self._ids() if each != model]
        return Names(ids, aliases).find(base_of(model, summary.config, [*ids, *aliases])).model

    async def loaded_as(self, name: str | None) -> str:
        """The id to load or unload for `name`: for an adapter, its base's."""
        model = self.resolve(name)
        with suppress(Failure):  # Whoever goes on to use the model will report what is wrong.
            return (self._registry.copies(model) and await self.base_of(model)) or model
        return model

    async def checked_base(self, name: str | None) -> str:
        """Like `loaded_as`, but it raises a Failure for an adapter that cannot be used."""
        model = self.resolve(name)
        if not (target := await self.target(name)).adapter:
            return model
        await self.input_processor(name)
        return target.model

    async def adapter_of(self, target: Target) -> AdapterRevision | None:
        """The current files of the target's adapter, if it has one and they suit its base."""
        if not target.adapter:
            return None
        try:
            summary = await self._registry.summary(target.model)
        except Failure as failure:
            raise replace(failure, message=f"The base of {target.adapter!r}: {failure}") from None
        kind = await self._registry.kind(target.model)
        if summary.is_adapter or not kind.is_autoregressive:
            what = "an adapter" if summary.is_adapter else f"of the kind {kind}"
            raise _adapter_unusable(f"{target.model!r} is {what}, and takes no adapter")
        return await self._registry.adapter_revision(target.adapter)

    async def input_processor(self, name: str | None) -> InputProcessor:
        """The input processor for `name`, which has the tokenizer of any adapter with its own."""
        target = await self.target(name)
        adapter = await self.adapter_of(target)
        fingerprint, processor = await self._registry.current_input_processor(target.model)
        base = ModelRevision(target.model, fingerprint)
        return await self._registry.adapters.input_processor(adapter, base, processor)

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
        loaded = self._loaded()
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
        return Names(self._ids(), aliases, default).find(name)

    def _loaded(self) -> list[str]:
        return sorted({placement.spec.model for placement in self._view.placements()})

    def _ids(self) -> list[str]:
        return [*self._registry.ids(), *self._loaded()]


def _adapter_unusable(why: str) -> Failure:
    return Failure(FailureKind.MODEL_UNUSABLE, f"The adapter cannot be used: {why}.", "model")
