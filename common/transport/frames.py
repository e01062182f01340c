"""Cuts a Flower message into frames and joins it again. See grid.proto."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.message_pb2 import Message as MessageProto

from fedsieve.common.transport.buffers import gathered
from fedsieve.common.transport.grid_pb2 import Frame

SERVICE, METHOD = "fedsieve.Grid", "Connect"
WELCOME = ("fedsieve-admitted", "yes")  # the metadata with which a server accepts a stream

CHUNK_BYTES = 2**20
MAX_HEADER_BYTES = 2**22
MAX_ARRAYS = 10_000
MAX_RECORDS = 100

# Pings keep an idle link open through firewalls, and find a dead one within half a minute.
CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", CHUNK_BYTES + MAX_HEADER_BYTES + 16 * MAX_ARRAYS),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
)


class WireError(ValueError):
    """Frames that break the protocol or its limits."""


@dataclass(frozen=True)
class FullChunk:
    """A frame with only a full chunk, as most are. It is read where it lies."""

    chunk: memoryview
    header = b""
    sizes = ()


AnyFrame = Frame | FullChunk


def parse(serialized: bytes) -> AnyFrame:
    prefix = _chunk_prefix(CHUNK_BYTES)
    if len(serialized) == len(prefix) + CHUNK_BYTES and serialized.startswith(prefix):
        return FullChunk(memoryview(serialized)[len(prefix) :])
    return Frame.FromString(serialized)


def encode(message: Message) -> Iterator[bytes]:
    """Serialised frames, of the message as it is now: the caller may go on to change it."""
    arrays = _arrays(message)
    hollow = message
    if arrays:
        content = RecordDict(
            {
                key: _hollow(record) if isinstance(record, ArrayRecord) else record
                for key, record in message.content.items()
            }
        )
        hollow = Message(content=content, metadata=message.metadata)  # type: ignore[call-overload]
    header = message_to_proto(hollow).SerializeToString()
    chunks = _chunks([array.data for array in arrays])
    first = Frame(header=header, sizes=[len(array.data) for array in arrays]).SerializeToString()
    return _frames(first, chunks)


def _frames(first: bytes, chunks: Iterator[list[memoryview]]) -> Iterator[bytes]:
    yield _with_chunk(first, next(chunks, []))
    for pieces in chunks:
        yield _with_chunk(b"", pieces)


def _with_chunk(frame: bytes, pieces: list[memoryview]) -> bytes:
    """A field may be appended to a serialised message. Protobuf would copy it three times more."""
    return b"".join([frame, _chunk_prefix(sum(map(len, pieces))), *pieces])


@lru_cache(maxsize=256)
def _chunk_prefix(size: int) -> bytes:
    """The field's tag and length, as protobuf writes them."""
    return Frame(chunk=bytes(size)).SerializeToString()[: -size or None]


@dataclass(frozen=True)
class Incoming:
    """A message whose header has arrived. Its arrays take memory only as they follow."""

    hollow: Message
    first: AnyFrame

    @classmethod
    def start(cls, first: AnyFrame, max_bytes: int) -> "Incoming":
        if len(first.header) > MAX_HEADER_BYTES or len(first.sizes) > MAX_ARRAYS:
            raise WireError("the header is over the limit")
        size = len(first.header) + sum(first.sizes)
        if size > max_bytes:
            raise WireError(f"a message of {size} bytes is over the limit of {max_bytes}")
        try:
            proto = MessageProto.FromString(first.header)
            items = proto.content.items
            if len(items) > MAX_RECORDS or len(first.sizes) != sum(
                len(item.array_record.items) for item in items
            ):
                raise ValueError("too many records, or sizes that do not match the arrays")
            hollow = message_from_proto(proto)
        except Exception as error:  # Flower's records raise many kinds on hostile input
            raise WireError(f"malformed header: {error}") from error
        if len(_arrays(hollow)) != len(first.sizes):
            raise WireError("malformed header: a key is repeated")
        return cls(hollow, first)

    def finish(self, frames: Iterator[AnyFrame]) -> Message:
        chunks = self._checked_chunks(frames)
        rest = memoryview(next(chunks))

        def pieces(size: int) -> Iterator[memoryview]:
            nonlocal rest
            while size:
                rest = rest or memoryview(next(chunks))
                piece, rest = rest[:size], rest[size:]
                size -= len(piece)
                yield piece

        for array, size in zip(_arrays(self.hollow), self.first.sizes, strict=True):
            array.data = gathered(pieces(size), size)
        return self.hollow

    def _checked_chunks(self, frames: Iterator[AnyFrame]) -> Iterator[bytes | memoryview]:
        """Chunks must be full, or a peer could send a message one byte at a time."""
        due = sum(self.first.sizes)
        frame: AnyFrame | None = self.first
        while frame is not None:
            chunk = frame.chunk
            if len(chunk) != min(due, CHUNK_BYTES) or (frame is not self.first and frame.header):
                raise WireError("a chunk has the wrong length")
            due -= len(chunk)
            yield chunk
            frame = next(frames, None)
        raise WireError("the stream ended inside a message")


def _arrays(message: Message) -> list[Array]:
    records = message.content.values() if message.has_content() else ()
    return [a for record in records if isinstance(record, ArrayRecord) for a in record.values()]


def _hollow(record: ArrayRecord) -> ArrayRecord:
    return ArrayRecord({key: Array(a.dtype, a.shape, a.stype, b"") for key, a in record.items()})


def _chunks(blocks: list[bytes]) -> Iterator[list[memoryview]]:
    pieces: list[memoryview] = []
    room = CHUNK_BYTES
    for block in blocks:
        rest = memoryview(block)
        while rest:
            piece, rest = rest[:room], rest[room:]
            pieces.append(piece)
            room -= len(piece)
            if not room:
                yield pieces
                pieces, room = [], CHUNK_BYTES
    if pieces:
        yield pieces
