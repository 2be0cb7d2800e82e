"""Typed RPC over any byte transport: declaring a method, answering it, and calling it.

A call is one request and a stream of replies. Each reply is a tag byte and a msgpack body: `+` and
a result, or `-` and the Failure that ended the call. A result that holds tensors or weights has the
tag `*`, and those bytes follow as a message of their own, so that they are not copied. There are
two transports: gRPC between nodes (rpc.py), and a socket between a node and its rank's process
(node/workers/tensor/channel.py).
"""

import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from typing import Any, Generic, TypeVar, cast

import msgpack
from pydantic import TypeAdapter
from pydantic_core import SchemaValidator

from inference.core.failures import Failure, FailureKind, as_failure
from networking.transport.framing import INLINE_BYTES
from node.base.validation import failing_fast

log = logging.getLogger(__name__)

T = TypeVar("T")
RequestT = TypeVar("RequestT")
ReplyT = TypeVar("ReplyT")

# Takes a method's name and an encoded request, and yields the encoded replies.
# Closing the iterator cancels the handler at the other end.
Transport = Callable[[str, bytes], AsyncGenerator[bytes]]


class Codec(Generic[T]):
    """Converts values of one declared type to msgpack and back, validating what it decodes."""

    def __init__(self, declared: Any) -> None:
        self._adapter: TypeAdapter[T] = TypeAdapter(declared)
        self._validate = SchemaValidator(failing_fast(self._adapter.core_schema)).validate_python

    def encode(self, value: T) -> bytes:
        encoded: bytes = msgpack.packb(self._adapter.dump_python(value))
        return encoded

    def decode(self, encoded: bytes) -> T:
        with _refusing_malformed():
            return cast(T, self._validate(msgpack.unpackb(encoded, strict_map_key=False)))

    def encode_apart(self, value: T) -> tuple[bytes, bytes | None]:
        """Encode `value`, but if it or one of its fields is large bytes, return those apart.

        The first result then holds that field's name, or None for the whole, and the other fields.
        """
        plain = self._adapter.dump_python(value)
        fields = plain if isinstance(plain, dict) else {None: plain}
        for name, payload in fields.items():
            if isinstance(payload, bytes) and len(payload) > INLINE_BYTES:
                return msgpack.packb((name, fields | {name: None})), payload
        return msgpack.packb(plain), None

    def decode_apart(self, encoded: bytes, payload: bytes | None) -> T:
        with _refusing_malformed():
            name, fields = msgpack.unpackb(encoded, strict_map_key=False)
            return cast(T, self._validate(payload if name is None else fields | {name: payload}))


@contextmanager
def _refusing_malformed() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise Failure(FailureKind.INTERNAL, "A peer sent a malformed message.") from error


class Method(Generic[RequestT, ReplyT]):
    """An RPC method: its name on the wire, and the types of its request and of each reply."""

    def __init__(self, name: str, request_type: Any, reply_type: Any) -> None:
        self.name = name
        self.request = Codec[RequestT](request_type)
        self.reply = Codec[ReplyT](reply_type)


_RESULT_TAG, _LARGE_RESULT_TAG, _FAILURE_TAG = b"+", b"*", b"-"
_FAILURE_CODEC = Codec[Failure](Failure)


class RpcServer:
    """A table of handlers by method, which answers the calls that a transport delivers."""

    def __init__(self) -> None:
        self._methods: dict[str, Method[Any, Any]] = {}
        self._handlers: dict[str, Callable[[Any], AsyncGenerator[Any]]] = {}

    def serve(
        self, method: Method[RequestT, ReplyT], handler: Callable[[RequestT], Awaitable[ReplyT]]
    ) -> None:
        """Register the handler of a method that replies once."""

        async def once(request: RequestT) -> AsyncGenerator[ReplyT]:
            yield await handler(request)

        self.serve_stream(method, once)

    def serve_stream(
        self,
        method: Method[RequestT, ReplyT],
        handler: Callable[[RequestT], AsyncGenerator[ReplyT]],
    ) -> None:
        """Register the handler of a method that replies any number of times."""
        self._methods[method.name], self._handlers[method.name] = method, handler

    async def answer(self, name: str, body: bytes) -> AsyncGenerator[bytes]:
        """Run the handler of an incoming call. An error becomes the last reply."""
        try:
            if not (method := self._methods.get(name)):
                message = f"A peer called the unknown method {name[:40]!r}."
                raise Failure(FailureKind.INTERNAL, message)
            async with aclosing(self._handlers[name](method.request.decode(body))) as replies:
                async for reply in replies:
                    encoded, payload = method.reply.encode_apart(reply)
                    yield (_LARGE_RESULT_TAG if payload else _RESULT_TAG) + encoded
                    if payload:
                        yield payload
        except Exception as error:
            if not isinstance(error, Failure):
                log.exception("The handler of %r failed", name)
            yield _FAILURE_TAG + _FAILURE_CODEC.encode(as_failure(error))


async def stream_over(
    transport: Transport, method: Method[RequestT, ReplyT], request: RequestT
) -> AsyncGenerator[ReplyT]:
    """Call `method` and yield its replies. A Failure raised by the handler is raised here."""
    async with aclosing(transport(method.name, method.request.encode(request))) as replies:
        async for reply in replies:
            if reply.startswith(_FAILURE_TAG):
                raise _FAILURE_CODEC.decode(reply[1:])
            if reply.startswith(_LARGE_RESULT_TAG):
                yield method.reply.decode_apart(reply[1:], await anext(replies, None))
            else:
                yield method.reply.decode(reply[1:])


async def single_reply(replies: AsyncGenerator[ReplyT]) -> ReplyT:
    (reply,) = [reply async for reply in replies]
    return reply
