"""Which model, and which of its profiles, a name stands for."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from inference.failure import Failure, Kind

# Only these are dropped from `prefix/name`: with any other, that is somebody's repo.
PROVIDERS = frozenset(
    {"ringlet", "openai", "anthropic", "ollama", "ollama_chat", "hosted_vllm", "lm_studio", "local"}
)
# Hosted models that agents ask for whatever they are told. gpt-oss is a real download.
HOSTED = re.compile(r"(?i)(claude|gpt-(?!oss)|o\d\b|codex)[^/]*|sonnet|opus|haiku|default")


@dataclass(frozen=True)
class Named:
    model: str
    profile: str | None = None


def spelled(name: str, known: Iterable[str]) -> str | None:
    """`name` as `known` has it, in any letter case. An exact match wins."""
    alike = [each for each in known if each.casefold() == name.casefold()]
    return name if name in alike else next(iter(alike), None)


@dataclass(frozen=True)
class Names:
    ids: Sequence[str]
    aliases: Mapping[str, str]
    default: str | None = None

    def find(self, name: str, passed: tuple[str, ...] = ()) -> Named:
        """A name that stands for nothing here is taken for an id, which the Hub may know."""
        if name in self.ids:
            return Named(name)
        name = name.strip()
        if name in passed:
            circle = " -> ".join(repr(each) for each in (*passed, name))
            raise Failure(Kind.INVALID, f"The aliases go in a circle: {circle}.", "model")
        passed = (*passed, name)
        name = re.sub(r"(?i):latest$", "", name)
        stem, colon, profile = name.rpartition(":")
        readings = [Named(name), Named(stem, profile)] if colon else [Named(name)]
        readings += [Named(bare, r.profile) for r in readings if (bare := _unprefixed(r.model))]
        for reading in readings:
            if model := spelled(reading.model, self.ids):
                return Named(model, reading.profile)
            if target := self._alias(reading.model):
                return self._follow(target, reading.profile, passed)
        # From here on a guess, so the barest reading is the one to go by.
        barest = readings[-1]
        if (target := self._stand_in(barest.model)) and target not in passed:
            return self._follow(target, barest.profile, passed)
        return barest if "/" in barest.model else readings[bool(colon)]

    def _alias(self, name: str) -> str | None:
        alias = spelled(name, self.aliases) or spelled(f"{name}:latest", self.aliases)
        return self.aliases[alias] if alias else None

    def _stand_in(self, name: str) -> str | None:
        for pattern in sorted(self.aliases, key=len, reverse=True):
            same_kind = ("/" in name) == ("/" in pattern)  # Or "*" would swallow every repo.
            if "*" in pattern and same_kind and fnmatchcase(name.casefold(), pattern.casefold()):
                return self.aliases[pattern]
        return self.default if HOSTED.fullmatch(name) else None

    def _follow(self, target: str, profile: str | None, passed: tuple[str, ...]) -> Named:
        found = self.find(target, passed)
        return Named(found.model, profile or found.profile)


def _unprefixed(name: str) -> str | None:
    prefix, _, rest = name.partition("/")
    if prefix in ("", ".", "..", "~"):  # A path, which is no id.
        return None
    return rest if prefix.casefold() in PROVIDERS or "/" in rest else None
