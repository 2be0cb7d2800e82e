"""A method's calls as bytes, typed by its annotations, so that no list of messages is kept."""

import inspect
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, get_args, get_origin, get_type_hints

from node.cluster.codec import Codec

Arguments = dict[str, bytes]


class Signature:
    def __init__(self, method: Callable[..., Any], codecs: Mapping[Any, Any] | None = None) -> None:
        """`codecs` replace the usual ones for some types of argument."""
        hints = get_type_hints(method)
        self._returns, self._parameters = hints.pop("return"), inspect.signature(method)
        self._codecs = {
            name: (codecs or {}).get(hint) or Codec[Any](hint) for name, hint in hints.items()
        }
        self.awaits = inspect.iscoroutinefunction(method)
        self.streams = get_origin(self._returns) is AsyncGenerator

    @cached_property
    def answer(self) -> Codec[Any]:
        return Codec(get_args(self._returns)[0] if self.streams else self._returns)

    def encode(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Arguments:
        _self, *given = self._parameters.bind(None, *args, **kwargs).arguments.items()
        return {name: self._codecs[name].encode(value) for name, value in given}

    def decode(self, arguments: Arguments) -> dict[str, Any]:
        return {name: self._codecs[name].decode(value) for name, value in arguments.items()}
