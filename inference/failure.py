"""The one error that users see, whichever node raised it."""

from dataclasses import dataclass
from enum import StrEnum


class Kind(StrEnum):
    INVALID = "invalid"
    UNAUTHORIZED = "unauthorized"
    FORBIDDEN = "forbidden"
    NOT_FOUND = "not_found"
    WRONG_METHOD = "wrong_method"
    TOO_LARGE = "too_large"
    BUSY = "busy"  # A queue is full; ask again shortly.
    INTERNAL = "internal"
    UNAVAILABLE = "unavailable"
    LOST = "lost"  # A node or pipeline went away; placing the model again may help.
    CANNOT_FIT = "cannot_fit"


@dataclass(eq=False)
class Failure(Exception):
    """`message` names the cause and the remedy; `param` is the request's field at fault."""

    kind: Kind
    message: str
    param: str | None = None
    code: str | None = None

    def __str__(self) -> str:
        return self.message


def as_failure(error: BaseException) -> Failure:
    if isinstance(error, Failure):
        return error
    return Failure(Kind.INTERNAL, f"{type(error).__name__}: {error}")
