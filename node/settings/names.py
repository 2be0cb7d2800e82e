"""Which model and profile a name stands for, in a request or as a table of settings.toml."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property

from inference.core.failures import Failure, FailureKind
from node.settings.schema import AllSettings, Defaults, ModelSettings

# The prefixes that are dropped from `prefix/name`. Any other may be the owner of a Hub repo.
PROVIDERS = frozenset(
    {"ringlet", "openai", "anthropic", "ollama", "ollama_chat", "hosted_vllm", "lm_studio", "local"}
)
# Names of hosted models that agents send however they are configured. These get the default
# model. gpt-oss is left out, since it can be downloaded.
HOSTED = re.compile(r"(?i)(claude|gpt-(?!oss)|o\d\b|codex)[^/]*|sonnet|opus|haiku|default")
HUB_URL = re.compile(
    r"(?i)(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/(?P<repo>[^/?#]+/[^/?#]+)"
    r"(?:/(?:tree|blob|resolve|commit)/(?P<revision>[^/?#]+))?(?:[/?#].*)?"
)
MAX_WARNINGS = 10


@dataclass(frozen=True)
class Named:
    """A model's id, and the profile that a `:profile` suffix asked for."""

    model: str
    profile: str | None = None

    @property
    def name(self) -> str:
        return f"{self.model}:{self.profile}" if self.profile else self.model


def match_ignoring_case(name: str, known: Iterable[str]) -> str | None:
    """The member of `known` that equals `name` in any letter case. An exact match wins."""
    matches = [each for each in known if each.casefold() == name.casefold()]
    return name if name in matches else next(iter(matches), None)


def without_latest(name: str) -> str:
    """`name` without the tag that Ollama's clients add."""
    return re.sub(r"(?i):latest$", "", name)


def without_hub_url(name: str) -> str:
    """The repo's id if `name` is the URL of one of its pages on Hugging Face, and else `name`."""
    if not (url := HUB_URL.fullmatch(name)):
        return name
    if url["repo"].partition("/")[0] in ("datasets", "spaces", "collections", "papers"):
        raise Failure(FailureKind.INVALID, f"{name[:200]!r} is not a model's page.", "model")
    if url["revision"] not in (None, "main"):
        message = f"Only a repo's main branch can be used, and not {url['revision'][:200]!r}."
        raise Failure(FailureKind.INVALID, message, "model")
    return url["repo"]


@dataclass(frozen=True)
class Names:
    """Resolves names against the known model ids, the aliases and the default model."""

    ids: Sequence[str]
    aliases: Mapping[str, str]
    default: str | None = None

    def find(self, name: str, visited: tuple[str, ...] = ()) -> Named:
        """Resolve `name`. One that matches nothing is taken for an id, which the Hub may know.

        Letter case, `:latest` and a provider's prefix are ignored. `visited` holds the aliases
        followed so far, to detect a cycle.
        """
        if name in self.ids:
            return Named(name)
        name = without_hub_url(name.strip())
        if name in visited:
            cycle = " -> ".join(repr(each) for each in (*visited, name))
            raise Failure(FailureKind.INVALID, f"The aliases go in a circle: {cycle}.", "model")
        visited = (*visited, name)
        name = without_latest(name)
        stem, colon, profile = name.rpartition(":")
        parses = [Named(name), Named(stem, profile)] if colon else [Named(name)]
        parses += [Named(bare, r.profile) for r in parses if (bare := _unprefixed(r.model))]
        for parse in parses:
            if model := match_ignoring_case(parse.model, self.ids):
                return Named(model, parse.profile)
            if (alias := self.alias_named(parse.model)) and self.aliases[alias]:
                return self._follow(self.aliases[alias], parse.profile, visited)
        # No id or alias matched, so fall back on the name without its prefix and profile.
        shortest = parses[-1]
        if (target := self._fallback(shortest.model)) and target not in visited:
            return self._follow(target, shortest.profile, visited)
        return shortest if "/" in shortest.model else parses[bool(colon)]

    def alias_named(self, name: str) -> str | None:
        """The alias that `name` spells, in any letter case and with or without `:latest`."""
        name = without_latest(name)
        return match_ignoring_case(name, self.aliases) or match_ignoring_case(
            f"{name}:latest", self.aliases
        )

    def dependents(self, name: str) -> list[str]:
        """The aliases that lead to `name`, which is a model's id or another alias."""
        others = {alias: target for alias, target in self.aliases.items() if alias != name}
        remaining, found = replace(self, aliases=others), []
        for alias, target in others.items():
            with suppress(Failure):  # A cycle of aliases leads nowhere.
                named = self.find(target)
                is_to_model = name not in self.aliases and named.model.casefold() == name.casefold()
                if is_to_model or named != remaining.find(target):
                    found.append(alias)
        return found

    def _fallback(self, name: str) -> str | None:
        """The target of the longest matching wildcard alias, or the default for a hosted name."""
        for pattern in sorted(self.aliases, key=len, reverse=True):
            same_kind = ("/" in name) == ("/" in pattern)  # Or "*" would match every repo.
            if "*" in pattern and same_kind and fnmatchcase(name.casefold(), pattern.casefold()):
                return self.aliases[pattern]
        return self.default if HOSTED.fullmatch(name) else None

    def _follow(self, target: str, profile: str | None, visited: tuple[str, ...]) -> Named:
        found = self.find(target, visited)
        return Named(found.model, profile or found.profile)


def _unprefixed(name: str) -> str | None:
    """`name` without its provider's prefix, such as `openai/`. None if it has no such prefix."""
    prefix, _, remainder = name.partition("/")
    if prefix in ("", ".", "..", "~"):  # A path, which is no id.
        return None
    return remainder if prefix.casefold() in PROVIDERS or "/" in remainder else None


class SettingsIndex:
    """Settings by model id. In the file, a model may have a table under each of its names."""

    def __init__(self, settings: AllSettings, ids: Collection[str]) -> None:
        self.settings, self.ids = settings, ids
        # No wildcards or default model: an absent model's settings are not meant for another.
        aliases = {name: target for name, target in settings.aliases.items() if "*" not in name}
        names = Names(sorted(ids), aliases)
        self._tables_by_model: dict[str, list[tuple[str, Named]]] = {}
        # A table under the id itself comes last, and so wins.
        for table in sorted(settings.models, key=lambda table: table in ids):
            with suppress(Failure):  # A cycle of aliases. Requests for the name get the error.
                found = names.find(table)
                self._tables_by_model.setdefault(found.model.casefold(), []).append((table, found))

    def tables(self, model: str) -> list[str]:
        """The names of the tables that configure `model` itself, the one that wins last."""
        return [
            table
            for table, found in self._tables_by_model.get(model.casefold(), ())
            if not found.profile
        ]

    def of(self, model: str) -> ModelSettings:
        """The settings of `model`, merged from all of its tables and its profiles' tables."""
        values, profiles = {}, dict[str, Defaults]()
        for table, found in self._tables_by_model.get(model.casefold(), ()):
            given = self.settings.models[table]
            if not found.profile:
                values.update(given.model_dump(exclude_unset=True))
            given_profiles = {found.profile: given} if found.profile else given.profiles
            for name, profile in given_profiles.items():
                profiles[name] = profiles.get(name, Defaults()).overridden_by(profile)
        return ModelSettings.model_validate(values | {"profiles": profiles})

    @cached_property
    def warnings(self) -> list[str]:
        """A sentence for each table whose model no node has. It may be misspelt, or yet to come."""
        ids, found = {model.casefold() for model in self.ids}, []
        names = {name.casefold(): name for name in (*self.settings.aliases, *self.ids)}
        for model in sorted(self._tables_by_model.keys() - ids)[:MAX_WARNINGS]:
            table, named = self._tables_by_model[model][0]
            nearest = get_close_matches(model[:200], names.keys() - {table.casefold()}, n=1)
            hint = f" Did you mean {names[nearest[0]]!r}?" if nearest else ""
            found.append(
                f'[models."{table[:200]}"] is unused: no node has {named.model[:200]!r}.{hint}'
            )
        return found

    def pinned(self) -> list[str]:
        models = (named[-1][1].model for named in self._tables_by_model.values())
        return [model for model in models if self.of(model).pin]
