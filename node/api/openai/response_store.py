"""Stored responses, for `previous_response_id` and `item_reference`.

A response stays in the memory of the node that made it. Its id, and those of its output items, name
that node, so any other node knows whom to ask. Everything is held and sent as JSON text.
To any key but the one that made it, a response does not exist.
"""

import json
import re
import secrets
import threading
from collections import Counter, OrderedDict
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from inference.core.failures import Failure, FailureKind
from node.api.common.body import Json
from node.cluster.methods import Method
from node.cluster.rpc import Rpc

MAX_RESPONSES = 1024
MAX_BYTES = 256 * 2**20

_ID = re.compile(r"[a-z]+_(?P<node>\w{1,32})_[0-9a-f]{32}")


@dataclass(frozen=True)
class Lookup:
    """A request for stored JSON. "items" takes ids of output items, and the others of responses."""

    action: Literal["get", "delete", "conversation", "items"]
    ids: tuple[str, ...]
    tenant: str = ""


# Replies with a response or an item at a time, since a conversation may not fit in one message.
LOOK_UP = Method[Lookup, str]("look_up_response", Lookup, str)


@dataclass(frozen=True)
class StoredResponse:
    """A finished response, with all that a request needs to continue from it."""

    response: str
    conversation: tuple[str, ...]  # From its start, since earlier responses may be evicted first.
    outputs: dict[str, str]  # The conversation's last items, by id.

    @cached_property
    def size(self) -> int:
        return len(self.response) + sum(map(len, self.conversation))


class ResponseStore:
    """One node's responses by id, in memory.

    The tenant with the largest share of a limit loses its least recently used response first.
    """

    def __init__(
        self, node: str = "local", max_responses: int = MAX_RESPONSES, max_bytes: int = MAX_BYTES
    ) -> None:
        self._node, self._max_responses, self._max_bytes = node, max_responses, max_bytes
        # By tenant and id, least recently used first.
        self._entries = OrderedDict[tuple[str, str], StoredResponse]()
        self._counts, self._sizes = Counter[str](), Counter[str]()  # By tenant.
        self._lock = threading.Lock()  # Replies that are not streamed are made in threads.

    def new_id(self, prefix: str) -> str:
        """An id for a response or an output item, which names this node."""
        return f"{prefix}_{self._node}_{secrets.token_hex(16)}"

    def put(self, response: Json, inputs: Sequence[str], tenant: str = "") -> bool:
        """Store a response to the items `inputs`. Returns False if it alone is over the limit."""
        outputs = {item["id"]: json.dumps(item) for item in response["output"]}
        entry = StoredResponse(json.dumps(response), (*inputs, *outputs.values()), outputs)
        if entry.size > self._max_bytes:
            return False
        with self._lock:
            self._remove(key := (tenant, response["id"]))
            self._entries[key] = entry
            self._counts[tenant] += 1
            self._sizes[tenant] += entry.size
            for held, limit in (
                (self._counts, self._max_responses),
                (self._sizes, self._max_bytes),
            ):
                while held.total() > limit:
                    older = (other for other in self._entries if other != key)
                    self._remove(max(older, key=lambda other: held[other[0]]))
        return True

    def find(self, lookup: Lookup) -> list[str]:
        """The JSON that `lookup` asks for, in order, or a 404."""
        with self._lock:
            if lookup.action == "items":
                return self._items(lookup)
            found: list[str] = []
            for name in lookup.ids:
                if not (entry := self._entries.get(key := (lookup.tenant, name))):
                    raise _not_found(lookup, name)
                self._entries.move_to_end(key)
                if lookup.action == "delete":
                    self._remove(key)
                found += entry.conversation if lookup.action == "conversation" else [entry.response]
            return found

    def _remove(self, key: tuple[str, str]) -> None:
        if entry := self._entries.pop(key, None):
            self._counts[key[0]] -= 1
            self._sizes[key[0]] -= entry.size

    def _items(self, lookup: Lookup) -> list[str]:
        entries = (entry for (tenant, _), entry in self._entries.items() if tenant == lookup.tenant)
        items = {name: item for entry in entries for name, item in entry.outputs.items()}
        if missing := [name for name in lookup.ids if name not in items]:
            raise _not_found(lookup, missing[0])
        return [items[name] for name in lookup.ids]


class ClusterResponses:
    """The stored responses of every node. It also answers peers' lookups from this node's store."""

    def __init__(self, node: str, rpc: Rpc) -> None:
        self.store, self._rpc = ResponseStore(node), rpc
        rpc.serve_stream(LOOK_UP, self._answer)

    async def find(self, lookup: Lookup) -> AsyncGenerator[str]:
        """The JSON that `lookup` asks for, from the one node that made all of its ids, or a 404."""
        if not (node := node_of(lookup.ids[0])):
            raise _not_found(lookup, lookup.ids[0])
        try:
            async with aclosing(self._rpc.stream(node, LOOK_UP, lookup)) as texts:
                async for text in texts:
                    yield text
        except Failure as failure:
            if failure.kind is not FailureKind.NODE_LOST:
                raise
            raise _not_found(lookup, lookup.ids[0]) from failure

    async def _answer(self, lookup: Lookup) -> AsyncGenerator[str]:
        for text in self.store.find(lookup):
            yield text


def node_of(name: str) -> str | None:
    """The id of the node that made a response or an item, if `name` is the id of one."""
    return match["node"] if (match := _ID.fullmatch(name)) else None


def _not_found(lookup: Lookup, name: str) -> Failure:
    param = {"items": "input", "conversation": "previous_response_id"}.get(lookup.action, "id")
    message = (
        f"{param}: no node holds {name[:100]!r}. A node keeps only its latest responses, until it "
        "stops. Send the whole conversation as input."
    )
    is_item = lookup.action == "items"
    kind = FailureKind.ITEM_NOT_FOUND if is_item else FailureKind.RESPONSE_NOT_FOUND
    return Failure(kind, message, param)
