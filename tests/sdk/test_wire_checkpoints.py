"""The codec reaches its checkpoint throughout a long job, and stops there."""

import json
import tracemalloc

import numpy as np
import pytest

from opserve import wire
from opserve.context import Context
from opserve.wire.pieces import PIECE
from tests.sdk.test_wire import FORMATS, each_format, f32

LONG = {
    "keys": {f"k{i}": 0 for i in range(150_000)},
    "numbers": [0.5] * 300_000,
    "objects": [{"key": "value"}] * 100_000,
    "text": "é" * 600_000,
}


class Stopped(Exception):
    pass


def stop_at(count, work, *args):
    """Run the work with a checkpoint that raises when it is reached for the `count`th time."""
    left = iter(range(count - 1))

    class Stopping(Context):
        def check(self):
            if next(left, None) is None:
                raise Stopped

    with Stopping(), pytest.raises(Stopped):
        work(*args)


@each_format
@pytest.mark.parametrize("name", LONG)
def test_decoding_stops_before_most_of_a_body_is_read(media, name):
    body = FORMATS[media](LONG[name])
    stop_at(len(body) // PIECE, wire.decode, body, media)

    def peak_bytes():
        tracemalloc.start()
        try:
            stop_at(2, wire.decode, body, media)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # msgpack interns keys, so now and then Python's own table of such strings is made anew, which takes megabytes.
    assert min(peak_bytes(), peak_bytes()) < 32 * PIECE


def test_white_space_reaches_the_checkpoint():
    stop_at(8, wire.decode, b" " * 8 * PIECE + b"1", wire.JSON)


@pytest.mark.parametrize(
    "value",
    [LONG["numbers"], f32(data=[LONG["numbers"]]), [[None] * 1000] * 600, f32(shape=[300_000], base64="A" * 1_600_000)],
    ids=["bare", "typed", "not numbers", "base64"],
)
def test_reading_a_tensor_stops(value):
    stop_at(8, wire.tensor, wire.decode(json.dumps(value).encode(), wire.JSON), "x")


def test_reading_many_tensors_stops():
    stop_at(100, wire.tensors, {str(i): 1 for i in range(100)}, "inputs")
    stop_at(100, lambda: wire.tensors({"x": [1] * 100}, "inputs", lists={"x"}))


def test_encoding_stops():
    stop_at(8, wire.encode, np.broadcast_to(np.float32(1), (2**20, 2**20)), wire.JSON)
    stop_at(8, wire.encode, [np.ones(PIECE)] * 8, wire.MSGPACK)


@pytest.mark.parametrize("ensure_ascii", [False, True])
@pytest.mark.parametrize("letters", ["é", "漢😀", "😀", "\\", '\\"\n', "\\ud83d", "é1234", "abc"])
def test_long_text_in_any_script_is_cut_between_its_characters(letters, ensure_ascii):
    for lead in range(12):
        text = "x" * lead + letters * (PIECE // len(letters) + 50)
        assert wire.decode(json.dumps([text], ensure_ascii=ensure_ascii).encode(), wire.JSON) == [text]
