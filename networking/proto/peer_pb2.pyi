from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Contact(_message.Message):
    __slots__ = ("id", "addresses")
    ID_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    id: str
    addresses: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, id: _Optional[str] = ..., addresses: _Optional[_Iterable[str]] = ...) -> None: ...

class Greeting(_message.Message):
    __slots__ = ("protocol", "name", "sender", "version", "state", "your_version", "roster", "members")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    YOUR_VERSION_FIELD_NUMBER: _ClassVar[int]
    ROSTER_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    name: str
    sender: Contact
    version: int
    state: bytes
    your_version: int
    roster: bytes
    members: _containers.RepeatedCompositeFieldContainer[Contact]
    def __init__(self, protocol: _Optional[int] = ..., name: _Optional[str] = ..., sender: _Optional[_Union[Contact, _Mapping]] = ..., version: _Optional[int] = ..., state: _Optional[bytes] = ..., your_version: _Optional[int] = ..., roster: _Optional[bytes] = ..., members: _Optional[_Iterable[_Union[Contact, _Mapping]]] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("method", "body", "caller")
    METHOD_FIELD_NUMBER: _ClassVar[int]
    BODY_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    method: str
    body: bytes
    caller: bytes
    def __init__(self, method: _Optional[str] = ..., body: _Optional[bytes] = ..., caller: _Optional[bytes] = ...) -> None: ...

class Renewal(_message.Message):
    __slots__ = ("caller",)
    CALLER_FIELD_NUMBER: _ClassVar[int]
    caller: bytes
    def __init__(self, caller: _Optional[bytes] = ...) -> None: ...
