"""The one error that users see, whichever node raised it, and what may be done about each kind."""

import errno
import re
from dataclasses import dataclass
from enum import IntEnum
from http import HTTPStatus


class FailureKind(IntEnum):
    """What went wrong. Each kind knows its HTTP status, and how the cluster may react to it.

    A member is given by its status, and by the `code` that clients see, if it has one.
    """

    status: HTTPStatus
    code: str | None

    def __new__(cls, status: int, code: str | None = None) -> "FailureKind":
        # Peers send each other this number, so adding a member changes the protocol.
        number = len(cls.__members__) + 1
        member = int.__new__(cls, number)
        member._value_, member.status, member.code = number, HTTPStatus(status), code
        return member

    # The request or the model is at fault.
    INVALID = 400
    CONTEXT_LENGTH_EXCEEDED = 400, "context_length_exceeded"
    INVALID_IMAGE = 400, "invalid_image"
    UNSUPPORTED_SCHEMA = 400, "unsupported_schema"
    MODEL_REQUIRED = 400, "model_required"
    MODEL_UNUSABLE = 400, "model_unusable"
    DRAFT_UNUSABLE = 400, "draft_unusable"
    WRONG_MODEL_KIND = 400, "wrong_model_kind"
    NOT_IN_STORE = 400, "not_in_store"
    TENSOR_MODE_UNAVAILABLE = 400, "tensor_mode_unavailable"
    IMAGES_NEED_PIPELINE = 400, "images_need_pipeline"
    NOT_FOUND = 404
    MODEL_NOT_FOUND = 404, "model_not_found"
    ITEM_NOT_FOUND = 404, "item_not_found"
    RESPONSE_NOT_FOUND = 404, "previous_response_not_found"
    WRONG_METHOD = 405
    SETTINGS_CHANGED = 412, "settings_changed"
    TOO_LARGE = 413

    # A user has stopped the work. Not a 409 or a 503, which the vendors' SDKs would send again.
    DOWNLOAD_CANCELLED = 424, "download_cancelled"

    # Someone stopped it. SDKs would send it again after a 409 or a 5xx.
    CANCELLED = 400, "request_cancelled"

    # The client may not ask.
    INVALID_API_KEY = 401, "invalid_api_key"
    FORBIDDEN = 403
    HOST_NOT_ALLOWED = 403, "host_not_allowed"
    ORIGIN_NOT_ALLOWED = 403, "origin_not_allowed"

    # There is no room, for now (429, 503) or at all (507).
    BUSY = 429
    QUEUE_FULL = 429, "queue_full"
    MEMORY_IN_USE = 503, "memory_in_use"
    OUT_OF_MEMORY = 503, "out_of_memory"
    LEASE_REFUSED = 503, "lease_refused"
    INSUFFICIENT_MEMORY = 507, "insufficient_memory"
    INSUFFICIENT_DISK = 507, "insufficient_disk"

    # Something went away. The request is replayed on another pipeline.
    LOST = 503
    NODE_LOST = 503, "node_lost"
    PIPELINE_LOST = 503, "pipeline_lost"
    RANK_LOST = 503, "rank_lost"

    # The cluster cannot serve it now.
    UNAVAILABLE = 503
    NODE_MISSING = 503, "node_lost"  # Unlike NODE_LOST, a replay would not help.
    MODEL_UNLOADED = 503, "model_unloaded"
    MODEL_CHANGED = 503, "model_changed"
    WEIGHTS_UNAVAILABLE = 503, "weights_unavailable"
    DOWNLOADS_OFF = 503, "downloads_off"
    HUB_UNAVAILABLE = 503, "hub_unavailable"
    DISK_ERROR = 503, "disk_error"
    GROUP_FAILED = 503, "group_failed"

    INTERNAL = 500

    @property
    def is_loss(self) -> bool:
        """Whether a node, rank or pipeline went away, so that failover replays the request."""
        return self in (self.LOST, self.NODE_LOST, self.PIPELINE_LOST, self.RANK_LOST)

    @property
    def is_retryable(self) -> bool:
        """Whether placing the model again may succeed at once, with a newer view of the cluster."""
        return self.is_loss or self is FailureKind.LEASE_REFUSED

    @property
    def is_remembered(self) -> bool:
        """Whether a load that failed so would fail again, until the model's files change."""
        return self.status in (HTTPStatus.BAD_REQUEST, HTTPStatus.INTERNAL_SERVER_ERROR)

    @property
    def is_disk_fault(self) -> bool:
        """Whether one node's disk is full or failing, so that another node may do the work."""
        return self in (self.INSUFFICIENT_DISK, self.DISK_ERROR)

    @property
    def needs_more_memory(self) -> bool:
        """Whether the sequence outgrew its pipeline, so that a roomier placement may serve it."""
        return self in (self.OUT_OF_MEMORY, self.CONTEXT_LENGTH_EXCEEDED)

    @property
    def may_clear_when_a_node_returns(self) -> bool:
        """Whether what was lacking, memory or files, may be on a node that is away."""
        lacks = self.status in (404, 503, 507) or self.needs_more_memory
        return lacks and self is not FailureKind.MODEL_UNLOADED


@dataclass(eq=False)
class Failure(Exception):
    """An error with a message for the user. It crosses from node to node as it is."""

    kind: FailureKind
    message: str  # Names the cause and the remedy.
    param: str | None = None  # The request's field that is at fault.
    node: str | None = None  # The id of the node that could not load its stage.

    @property
    def code(self) -> str | None:
        """The `code` of an error's JSON. To decide anything, use `kind`."""
        return self.kind.code

    def __str__(self) -> str:
        return self.message


# MLX and the libraries written in Rust have no exception types for these, only their words.
_NATIVE_ERRORS = {
    r"bad_alloc|malloc|out of memory|insufficient memory|resource limit": FailureKind.OUT_OF_MEMORY,
    r"\[read\] Unable to read|os error (?!2\))\d+": FailureKind.DISK_ERROR,
    r"timed out|GPU Timeout": FailureKind.UNAVAILABLE,
}
_MISSING_FILE = (None, errno.ENOENT, errno.ENOTDIR, errno.EISDIR)  # That is the model's fault.


def as_failure(error: BaseException) -> Failure:
    """Any other exception is a 503 if it is transient, and otherwise a fault of ours, a 500."""
    if isinstance(error, Failure):
        return error
    kind = transient_kind(error) or FailureKind.INTERNAL
    return Failure(kind, f"{type(error).__name__}: {error}")


def transient_kind(error: BaseException) -> FailureKind | None:
    """The kind of an error that memory, a disk or a timeout caused. None for any other."""
    if isinstance(error, Failure):
        return None if error.kind.is_remembered else error.kind
    if isinstance(error, MemoryError):
        return FailureKind.OUT_OF_MEMORY
    if isinstance(error, TimeoutError | ConnectionError):
        return FailureKind.UNAVAILABLE
    if isinstance(error, OSError) and error.errno not in _MISSING_FILE:
        is_memory = error.errno == errno.ENOMEM
        return FailureKind.OUT_OF_MEMORY if is_memory else FailureKind.DISK_ERROR
    is_native = isinstance(error, RuntimeError | OSError) or type(error) is Exception
    if is_native and (kind := native_error_kind(str(error))):
        return kind
    return transient_kind(error.__cause__) if error.__cause__ else None


def native_error_kind(text: str) -> FailureKind | None:
    """Like `transient_kind`, for the text of an error from MLX or another native library."""
    found = (kind for words, kind in _NATIVE_ERRORS.items() if re.search(words, text, re.I))
    return next(found, None)


def too_long(tokens: int, longest: int) -> Failure:
    """A prompt of `tokens` tokens, where memory allows `longest`."""
    message = (
        f"This model's maximum context length is {longest} tokens in the memory that it can "
        f"have, and the prompt has {tokens}. Send fewer, raise --memory or unpin a model."
    )
    return Failure(FailureKind.CONTEXT_LENGTH_EXCEEDED, message, "prompt")


def out_of_memory() -> Failure:
    message = "Memory ran short, so this request, the newest, was stopped. Ask again later."
    return Failure(FailureKind.OUT_OF_MEMORY, message)


def pipeline_gone() -> Failure:
    return Failure(FailureKind.PIPELINE_LOST, "The model's pipeline has ended.")


def lease_refused(why: str) -> Failure:
    return Failure(FailureKind.LEASE_REFUSED, f"{why} Ask again shortly.")
