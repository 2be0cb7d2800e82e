"""What others may tell this node about who is where. Anything else is dropped."""

import re
from collections.abc import Sequence
from ipaddress import IPv4Address

from networking.proto import peer_pb2 as pb

MAX_ADDRESSES = 32  # Of one node.
MAX_MEMBERS = 256
MAX_NAME = 256
MAX_STATE_BYTES = 4 * 2**20


def is_contact(node: str, addresses: Sequence[str]) -> bool:
    return (
        bool(re.fullmatch(r"[\w-]{1,63}", node, re.ASCII))
        and len(addresses) <= MAX_ADDRESSES
        and all(map(_is_address, addresses))
    )


def is_greeting(greeting: pb.Greeting) -> bool:
    return (
        len(greeting.name) <= MAX_NAME
        and len(greeting.state) <= MAX_STATE_BYTES
        and len(greeting.members) <= MAX_MEMBERS
        and all(is_contact(c.id, c.addresses) for c in (greeting.sender, *greeting.members))
    )


def _is_address(address: str) -> bool:
    """IPv4 and a port only: gRPC would as gladly dial a host name or `unix:/a/path`."""
    if not (match := re.fullmatch(r"([0-9.]{7,15}):([0-9]{1,5})", address)):
        return False
    try:
        host = IPv4Address(match[1])
    except ValueError:
        return False
    return 0 < int(match[2]) < 65536 and not (host.is_multicast or host.is_unspecified)
