import mmap
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.common.serde import message_to_proto
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsieve.common.protocol.messages import arrays_of
from fedsieve.common.transport.flower_private import act_as_server, set_message_id
from fedsieve.common.transport.frames import CHUNK_BYTES, Incoming, WireError, encode, parse
from fedsieve.common.transport.grid_pb2 import Frame


def message_with(*sizes):
    act_as_server(7)
    rng = np.random.default_rng(0)
    arrays = {
        str(i): Array("uint8", (size,), "raw", rng.bytes(size)) for i, size in enumerate(sizes)
    }
    content = {
        "config": ConfigRecord({"a": [b"x"], "b": "é", "c": True}),
        "arrays": ArrayRecord(arrays),
        "metrics": MetricRecord({"m": [1.5, 2.5]}),
        "more": ArrayRecord([np.arange(3)]),
    }
    return Message(RecordDict(content), 5, "query.audit", group_id="g")


def frames_of(message):
    return map(Frame.FromString, encode(message))


def decode(frames, limit=2**30):
    frames = iter(frames)
    return Incoming.start(next(frames), limit).finish(frames)


def test_flowers_private_names_still_work():
    message = message_with()
    set_message_id(message, "abc")
    assert message.metadata.run_id == 7
    assert Message(RecordDict(), reply_to=message).metadata.reply_to_message_id == "abc"


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    st.lists(
        st.sampled_from([0, 1, CHUNK_BYTES - 152, CHUNK_BYTES, 2 * CHUNK_BYTES + 1]), max_size=4
    )
)
def test_round_trip_equals_flowers_own_serialisation(sizes):
    message = message_with(*sizes)
    expected = message_to_proto(message)
    assert message_to_proto(decode(frames_of(message))) == expected == message_to_proto(message)


def test_an_error_travels_too():
    error = Error(2, "why")
    assert decode(frames_of(Message(error, reply_to=message_with()))).error == error


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def test_a_claimed_size_allocates_nothing():
    (frame,) = frames_of(message_with(10))
    frame.sizes[0] = 2**29
    frame.chunk = bytes(CHUNK_BYTES)
    before = resident_bytes()
    with pytest.raises(WireError, match="over the limit"):
        decode([frame], limit=2**20)
    with pytest.raises(WireError, match="ended inside") as caught:  # which keeps the buffer alive
        decode([frame])
    assert caught.traceback
    assert resident_bytes() - before < 16 * CHUNK_BYTES


def test_a_message_cannot_be_dripped():
    first, second, _ = frames_of(message_with(2 * CHUNK_BYTES))
    with pytest.raises(WireError, match="wrong length"):
        decode([first, Frame(chunk=second.chunk[:1])])


def mutations(content, seed, count):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        mutant = bytearray(content)
        for _ in range(rng.integers(1, 4)):
            at = rng.integers(len(mutant))
            mutant[at : at + rng.integers(3)] = rng.bytes(rng.integers(3))
        yield bytes(mutant)


def test_fuzzed_frames_are_decoded_or_refused():
    (frame,) = frames_of(message_with(5, 0, 9))
    outcomes = {"decoded": 0, "refused": 0}
    for mutant in mutations(frame.SerializeToString(), 0, 20_000):
        try:
            decode([Frame.FromString(mutant)], limit=1000)
            outcomes["decoded"] += 1
        except (WireError, DecodeError):
            outcomes["refused"] += 1
    assert min(outcomes.values()) > 1000


@pytest.mark.filterwarnings("ignore")
def test_fuzzed_arrays_fit_the_layout_or_are_refused():
    layout, refused = {"a": (np.dtype("float32"), (6,))}, 0
    for mutant in mutations(Array(np.ones(6, dtype="float32")).data, 1, 10_000):
        record = ArrayRecord({"a": Array("float32", (6,), "numpy.ndarray", mutant)})
        try:
            array = arrays_of(RecordDict({"arrays": record}), layout)["a"]
        except ValueError:
            refused += 1
        else:
            assert (array.dtype, array.shape) == layout["a"]
    assert 1000 < refused < 10_000


def test_the_shortcut_for_full_chunks_is_what_protobuf_writes_and_reads():
    message = message_with(9 * CHUNK_BYTES + 5, 3)
    sent = list(encode(message))
    assert sent == [Frame.FromString(frame).SerializeToString() for frame in sent]
    for read in (parse, Frame.FromString):
        assert message_to_proto(decode(map(read, sent), 2**30)) == message_to_proto(message)
