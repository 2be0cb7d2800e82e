"""The schema of settings.toml, and conversion between its tables and flat keys."""

import math
import re
from contextlib import suppress
from difflib import get_close_matches
from typing import Annotated, Any, Literal, cast

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from inference.core.footprint import KvBits
from inference.core.request import SamplingOptions
from node.settings.mistakes import number_cause

Key = tuple[str, ...]  # The path to one value, such as ("models", "org/name", "ttl").
MAX_REPLICAS = 256  # Each needs a node of its own.
_UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


class BadSetting(Exception):
    """A value that fails validation, with the key at which it is."""

    def __init__(self, key: Key, problem: str, advice: str = "") -> None:
        self.key, self.problem, self.advice = key, f"{'.'.join(key)[:200]}: {problem}", advice
        super().__init__(f"{self.problem}. {advice}" if advice else self.problem)


def _parse_duration(value: object) -> object:
    if not isinstance(value, str):
        return value
    if (text := value.strip().lower()) == "never":
        return math.inf
    if match := re.fullmatch(r"(\d+\.?\d*) ?([smhd]?)", text):
        return float(match[1]) * _UNIT_SECONDS[match[2]]
    raise ValueError('write seconds, a time like "10m" or "2h", or "never"')


def _lowercase(value: object) -> object:
    return value if value is None else str(value).strip().lower()


def _draft_from_bool(value: object) -> object:
    return ("auto" if value else "off") if isinstance(value, bool) else value


def _storable(value: Any) -> Any:
    """Accept only a value that both TOML and JSON can hold."""
    if isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            _storable(each)
    elif not isinstance(value, str | int | float):
        raise ValueError("write text, a number, true or false, or a list or table of those")
    return value


def _replica_count(value: object) -> object:
    if isinstance(value, str) and value.strip().isdecimal():
        value = int(value)
    if value == "auto" or (type(value) is int and 1 <= value <= MAX_REPLICAS):
        return value
    raise ValueError(f'write a number from 1 to {MAX_REPLICAS}, or "auto"')


ReplicaCount = Annotated[int | Literal["auto"], BeforeValidator(_replica_count)]


class _Table(BaseModel):
    # A field's `description` is the hint under its box in the viewer's editor.
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    @field_validator("*", mode="before")
    @classmethod
    def _unquote(cls, value: object, info: ValidationInfo) -> object:
        """Read a number, true or false that is in quotes, where no text would be valid."""
        if not isinstance(value, str) or info.field_name == "ttl":
            return value
        annotation, text = cls.model_fields[info.field_name or ""].annotation, value.strip()
        if annotation is bool:
            return {"true": True, "false": False}.get(text.lower(), value)
        if annotation not in (int | None, float | None):
            return value
        if cause := number_cause(text):
            raise ValueError(cause)
        for number in (int, float):
            with suppress(ValueError):
                return number(text)
        return value


class Defaults(_Table):
    """The values that a request gets where it sets none: a model's own, or a profile's."""

    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=0, lt=2**31)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, gt=0, le=10)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    max_tokens: int | None = Field(default=None, ge=1, lt=2**31)
    context: int | None = Field(default=None, ge=1, lt=2**31, description="Tokens, with the reply")
    ttl: Annotated[float | None, BeforeValidator(_parse_duration)] = Field(
        default=None, ge=0, description="Idle seconds, a time like 10m, or never"
    )
    adapter: str | None = Field(default=None, pattern=r"\S", description="An adapter's id")
    template_arguments: dict[str, Annotated[Any, BeforeValidator(_storable)]] = {}

    @property
    def sampling(self) -> SamplingOptions:
        names = set(SamplingOptions.__annotations__)
        return cast(SamplingOptions, self.model_dump(include=names, exclude_none=True))

    def overridden_by(self, other: "Defaults") -> "Defaults":
        """These defaults, with every value that `other` sets taking precedence."""
        arguments = {"template_arguments": self.template_arguments | other.template_arguments}
        given = other.model_dump(include=set(Defaults.model_fields), exclude_none=True)
        return self.model_copy(update=given | arguments)


class ModelSettings(Defaults):
    """One model's table: its request defaults, how it is loaded, and its named profiles."""

    pin: bool = False
    replicas: ReplicaCount = "auto"
    offload: bool = False
    kv_bits: Annotated[KvBits | Literal["off"] | None, BeforeValidator(_lowercase)] = None
    draft: Annotated[str, BeforeValidator(_draft_from_bool)] = Field(
        default="auto", pattern=r"\S", description="auto, lookup, off or a model"
    )
    sparse_prefill: float | None = Field(
        default=None, gt=0, lt=1, description="The share of a long prompt to keep"
    )
    profiles: dict[str, Defaults] = {}


class AllSettings(_Table):
    """All of settings.toml. The keys of `models` are names as written, not yet resolved to ids."""

    aliases: dict[str, Annotated[str, Field(pattern=r"\S")]] = {}
    models: dict[str, ModelSettings] = {}


def validate(tables: dict[str, Any]) -> AllSettings:
    """Validate parsed tables. Raises BadSetting for the first error, worded for the user."""
    try:
        return AllSettings.model_validate(tables)
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ")
        key, advice = tuple(map(str, first["loc"])), ""
        if first["type"] == "extra_forbidden":
            problem, advice = "there is no such setting", _advice_for_unknown(key)
        if first["type"] in ("dict_type", "model_type"):
            problem = "this should be a table, with its name in [brackets] above its values"
        if first["type"] == "string_pattern_mismatch":
            problem = "name a model"
        if isinstance(first["input"], dict) and key[1:] and not advice:
            advice = 'A name with a dot needs quotes, as in [models."Qwen2.5"]'
        raise BadSetting(key, problem, advice) from error


def _advice_for_unknown(key: Key) -> str:
    """Where the unknown `key` belongs, or the nearest name that its table has."""
    name = key[-1][:100].lower()
    known = {1: ["version", *AllSettings.model_fields], 3: list(ModelSettings.model_fields)}.get(
        len(key), list(Defaults.model_fields)
    )
    if name in ModelSettings.model_fields and name not in known:
        return 'It belongs in a model\'s own table, under [models."NAME"]'
    nearest = get_close_matches(name, known, n=1)
    return f"The nearest is {nearest[0]!r}" if nearest else ""


def flattened(tables: dict[str, Any], prefix: Key = ()) -> dict[Key, Any]:
    """Each value of `tables` by its key. A template argument is one value, even as a table."""
    values: dict[Key, Any] = {}
    for name, value in tables.items():
        if isinstance(value, dict) and not (prefix[2:] and prefix[-1] == "template_arguments"):
            values |= flattened(value, (*prefix, name))
        else:
            values[*prefix, name] = value
    return values


def nested(values: dict[Key, Any]) -> dict[str, Any]:
    """The inverse of `flattened`."""
    tables: dict[str, Any] = {}
    for key, value in values.items():
        table = tables
        for name in key[:-1]:
            table = table.setdefault(name, {})
        table[key[-1]] = value
    return tables
