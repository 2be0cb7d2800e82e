"""A client's JSON: parsing it within limits, and validating it into a `Body`."""

import json
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    ValidationError,
    model_validator,
)
from pydantic_core import CoreSchema, PydanticOmit, core_schema

from inference.core.failures import Failure, FailureKind
from node.base.validation import failing_fast

MAX_DEPTH = 128
MAX_VALUES = 2**21  # A parsed value takes many times the memory of its text.

Json = dict[str, Any]
B = TypeVar("B", bound="Body")


class Body(BaseModel):
    """The base of every request body. Nulls count as absent, and unknown fields are ignored.

    A documented field that would change the answer is never ignored: it is used, or `refused`.
    """

    model_config = ConfigDict(allow_inf_nan=False, frozen=True)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        schema = handler(source)
        failing_fast(handler.resolve_ref_schema(schema))
        return schema

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data

    @classmethod
    def parse(cls: type[B], data: Json) -> B:
        """Validate `data`, or raise a 400 that names the first field at fault."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            name = ".".join(str(part)[:60] for part in first["loc"])
            reason = first["msg"].removeprefix("Value error, ")
            message = f"{name}: {reason}." if name else f"{reason}."
            raise Failure(FailureKind.INVALID, message, name or None) from error


@dataclass(frozen=True)
class Refusal:
    """Marks a documented field that would change the answer, and that ringlet cannot honour.

    Any value is a 400, unless it is empty or one of `neutral`. /openapi.json omits the field.
    """

    reason: str
    neutral: tuple[object, ...] = field(compare=False)

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        return core_schema.no_info_plain_validator_function(self._check)

    def __get_pydantic_json_schema__(self, _: CoreSchema, handler: GetJsonSchemaHandler) -> Any:
        raise PydanticOmit

    def _check(self, value: Any) -> Any:
        # An empty object turns a feature on with its defaults.
        if (value or value == {}) and value not in self.neutral:
            raise ValueError(self.reason)
        return value


def refused(reason: str, *neutral: object) -> Refusal:
    return Refusal(reason, neutral)


def parse_json(body: bytes | bytearray) -> Json:
    """The JSON object in `body`. A large one takes long, so call this in a thread."""
    try:
        if len(body) > MAX_VALUES and _count_separators(body) > MAX_VALUES:
            raise Failure(
                FailureKind.TOO_LARGE, f"The body may have {MAX_VALUES} commas and brackets."
            )
        data = json.loads(body)
    except RecursionError as error:
        raise _depth_failure() from error
    except ValueError as error:
        raise Failure(FailureKind.INVALID, f"The body is not valid JSON: {error}.") from error
    if not isinstance(data, dict):
        raise Failure(FailureKind.INVALID, "The body must be a JSON object.")
    if is_too_deep(data):
        raise _depth_failure()
    return replace_lone_surrogates(data)


def _count_separators(body: bytes | bytearray) -> int:
    """The commas and opening brackets. NumPy is several times as quick as `bytes.count`."""
    data, step = np.frombuffer(body, np.uint8), 2**18  # Each part stays in the CPU's cache.
    parts = (data[start : start + step] for start in range(0, len(data), step))
    return sum(int(np.count_nonzero(part == byte)) for part in parts for byte in b",[{")


def is_too_deep(data: Json) -> bool:
    """Whether `data` is nested more than `MAX_DEPTH` deep."""
    level: list[Any] = [data]
    for _ in range(MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [value for values in inner for value in values if isinstance(value, dict | list)]
        if not level:
            return False
    return True


def replace_lone_surrogates(data: Json) -> Json:
    """`data` with U+FFFD for each unpaired surrogate, which a tokenizer would refuse.

    A client leaves one when it cuts a UTF-16 string in the middle of a character.
    """
    return {_well_formed(name): _well_formed(value) for name, value in data.items()}


def _well_formed(value: Any) -> Any:
    if isinstance(value, str) and not value.isascii():
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, list):
        return [_well_formed(each) for each in value]
    return replace_lone_surrogates(value) if isinstance(value, dict) else value


def _depth_failure() -> Failure:
    return Failure(FailureKind.INVALID, f"The body's JSON may be nested {MAX_DEPTH} deep at most.")
