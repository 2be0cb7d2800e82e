"""From the name that a client gives to a model's id, and to the settings that go with it."""

from dataclasses import replace

from inference.failure import Failure, Kind
from inference.request import Request
from node.cluster.library import Library
from node.cluster.settings import Settings
from node.cluster.view import ClusterView
from node.policy.names import Named, Names, spelled
from node.settings.schema import Defaults


class Naming:
    def __init__(self, view: ClusterView, settings: Settings, library: Library) -> None:
        self._view, self._settings, self._library = view, settings, library

    def resolve(self, name: str | None) -> str:
        """The id to use for the name that a client gave, if it gave any."""
        return self._look_up(name)[0]

    def defaults(self, name: str | None) -> Defaults:
        """The model's settings, under those of the profile that `name` asks for."""
        return self._look_up(name)[1]

    def thins(self, model: str) -> bool:
        return bool(self._settings.of(model).sparse_prefill)

    def apply(self, request: Request) -> Request:
        """With the model's id, and its defaults wherever the client set nothing."""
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
        found = self._find(name)
        settings = self._settings.of(found.model)
        if not found.profile:
            return found.model, settings
        if profile := spelled(found.profile, settings.profiles):
            return found.model, settings.under(settings.profiles[profile])
        known = ", ".join(map(repr, settings.profiles)) or "none"
        message = (
            f"There is no model {found.model[:200]!r} with a profile {found.profile[:200]!r}. "
            f"Its profiles in settings.toml: {known}. See /v1/models."
        )
        raise Failure(Kind.NOT_FOUND, message, "model", "model_not_found")

    def _find(self, name: str | None) -> Named:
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
            raise Failure(Kind.INVALID, message, "model", "model_required")
        return Names([*self._library.ids(), *loaded], aliases, default).find(name)
