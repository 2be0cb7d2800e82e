"""What every dialect has in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from inference.events import Event
from inference.failure import Failure, Kind
from inference.request import Request

Json = dict[str, Any]
B = TypeVar("B", bound="Body")

STATUS = {
    Kind.INVALID: 400,
    Kind.UNAUTHORIZED: 401,
    Kind.FORBIDDEN: 403,
    Kind.NOT_FOUND: 404,
    Kind.WRONG_METHOD: 405,
    Kind.TOO_LARGE: 413,
    Kind.INTERNAL: 500,
    Kind.UNAVAILABLE: 503,
    Kind.LOST: 503,
    Kind.CANNOT_FIT: 507,
}


class Body(BaseModel):
    """JSON from a client. Nulls count as absent, and unknown fields are ignored."""

    model_config = ConfigDict(allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data

    @classmethod
    def parse(cls: type[B], data: Json) -> B:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            field = ".".join(str(part)[:60] for part in first["loc"])
            reason = first["msg"].removeprefix("Value error, ")
            message = f"{field}: {reason}." if field else f"{reason}."
            raise Failure(Kind.INVALID, message, field or None) from error


class Exchange(ABC):
    """One request in one dialect: what it asks, and how its reply is written."""

    stream_type = "text/event-stream"

    def __init__(self, request: Request, streams: bool) -> None:
        self.request, self.streams = request, streams
        self.model = ""  # The id that the request resolved to, set before anything is written.

    @abstractmethod
    def whole(self, events: Iterable[Event]) -> Json: ...

    @abstractmethod
    def opening(self) -> str: ...

    @abstractmethod
    def frames(self, event: Event) -> str: ...

    @abstractmethod
    def failure_frames(self, failure: Failure) -> str:
        """Ends a stream that has begun."""
