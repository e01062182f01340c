from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class Frame(_message.Message):
    __slots__ = ("header", "sizes", "chunk")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    header: bytes
    sizes: _containers.RepeatedScalarFieldContainer[int]
    chunk: bytes
    def __init__(self, header: _Optional[bytes] = ..., sizes: _Optional[_Iterable[int]] = ..., chunk: _Optional[bytes] = ...) -> None: ...
