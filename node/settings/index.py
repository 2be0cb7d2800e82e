"""Settings by model id. In the file, a model's table may go by any of its names, or by several."""

from collections.abc import Collection
from contextlib import suppress

from inference.failure import Failure
from node.policy.names import Named, Names
from node.settings.schema import AllSettings, Defaults, ModelSettings


class Index:
    def __init__(self, settings: AllSettings, ids: Collection[str]) -> None:
        self.settings, self.ids = settings, ids
        # No stand-ins: an absent model's settings are not meant for another.
        aliases = {name: target for name, target in settings.aliases.items() if "*" not in name}
        names = Names(sorted(ids), aliases)
        self._named: dict[str, list[tuple[str, Named]]] = {}
        # A table under the id itself comes last, and so wins.
        for table in sorted(settings.models, key=lambda table: table in ids):
            with suppress(Failure):  # A circle of aliases, which requests for it are told of.
                found = names.find(table)
                self._named.setdefault(found.model.casefold(), []).append((table, found))

    def tables(self, model: str) -> list[str]:
        return [
            table for table, found in self._named.get(model.casefold(), ()) if not found.profile
        ]

    def of(self, model: str) -> ModelSettings:
        values, profiles = {}, dict[str, Defaults]()
        for table, found in self._named.get(model.casefold(), ()):
            given = self.settings.models[table]
            if not found.profile:
                values.update(given.model_dump(exclude_unset=True))
            for name, profile in (
                {found.profile: given} if found.profile else given.profiles
            ).items():
                profiles[name] = profiles.get(name, Defaults()).under(profile)
        return ModelSettings.model_validate(values | {"profiles": profiles})

    def pinned(self) -> list[str]:
        models = (named[-1][1].model for named in self._named.values())
        return [model for model in models if self.of(model).pin]
