"""The codec against msgpack, json and NumPy themselves."""

import base64
import hashlib
import io
import json
import struct
import sys
import threading
import tracemalloc

import msgpack
import numpy as np
import pytest

from opserve import Invalid, OpserveError, TooLarge, Unreadable, wire
from opserve.wire.pieces import PIECE

FORMATS = {wire.JSON: lambda value: json.dumps(value).encode(), wire.MSGPACK: msgpack.packb}
each_format = pytest.mark.parametrize("media", FORMATS)
rng = np.random.default_rng(0)


def read(value, media=wire.JSON, **options):
    return wire.tensor(wire.decode(FORMATS[media]({"x": value}), media)["x"], "inputs.x", **options)


def encoded(document, media):
    return b"".join(wire.encode(document, media))


def assert_same(got, expected):
    assert (got.dtype, got.shape, got.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


def f32(**fields):
    return {"dtype": "float32", **fields}


@each_format
@pytest.mark.parametrize("dtype", wire.DTYPES)
@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (2, 3), (300, 301)])
def test_round_trip(media, dtype, shape):
    array = np.asarray(rng.uniform(0, 100, shape) * rng.integers(0, 2, shape)).astype(wire.DTYPES[dtype])
    assert_same(wire.tensor(wire.decode(encoded([1, array], media), media)[1], "x"), array)


def test_other_libraries_read_what_is_written():
    array = rng.standard_normal((200, 100)).astype(">f4").T
    document = {"small": array[:2, :2], "large": [array, array], "ref": wire.Ref("r"), "bare": wire.Bare(np.arange(2))}
    packed, text = msgpack.unpackb(encoded(document, wire.MSGPACK)), json.loads(encoded(document, wire.JSON))
    assert packed["large"][1] == f32(shape=[100, 200], data=array.astype("<f4").tobytes())
    assert packed["small"] == f32(shape=[2, 2], data=array[:2, :2].astype("<f4").tobytes())
    assert np.array_equal(np.float32(text["large"][1]["data"]), array.ravel())
    assert (text["ref"], text["bare"]) == (packed["ref"], packed["bare"]) == ({"ref": "r"}, [0, 1])


def test_json_numbers_are_short_and_non_finite_ones_are_strings():
    array = np.float32([0.1, np.nan, 1e-8, np.inf, -np.inf])
    document = {"x": wire.Flat(array), "attr": [-np.inf, None]}
    assert encoded(document, wire.JSON) == b'{"x":[0.1,"NaN",1e-8,"Infinity","-Infinity"],"attr":["-Infinity",null]}'


@pytest.mark.parametrize("repeats", [1, 20_000])
def test_json_reads_non_finite_strings_and_tokens(repeats):
    values = [1, "NaN", "-Infinity", np.inf, np.nan, -np.inf] * repeats
    np.testing.assert_array_equal(read(f32(data=values)), np.array(values, float))


@pytest.mark.parametrize("name", ["x" * length for length in range(1, 9)])
def test_large_tensors_are_never_copied_and_lie_aligned(name):
    first, second = np.ones(100_001, np.uint8), rng.standard_normal(50_000)
    chunks = wire.encode({"first": first, name: second}, wire.MSGPACK)
    assert any(np.shares_memory(np.frombuffer(chunk, np.uint8), second) for chunk in chunks)
    body = np.frombuffer(b"".join(chunks), np.uint8).copy()
    for decode in wire.decode, wire.decode_light:
        got = wire.tensors(decode(body.data, wire.MSGPACK), "inputs")[name]
        assert np.shares_memory(got, body) and got.flags.aligned and np.array_equal(got, second)


@each_format
@pytest.mark.parametrize("value", [list(range(50_000)), "x" * 100_000, {str(i): i for i in range(20_000)}], ids=type)
def test_light_decoding_declines_real_parsing(media, value):
    assert wire.decode_light(FORMATS[media]({"x": value}), media) is None


@each_format
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (2.5, np.array(2.5)),
        ([[1, 2]], np.array([[1, 2]])),
        ([1, 2.0], np.array([1.0, 2.0])),
        ([True], np.array([True])),
        ([[], []], np.zeros((2, 0), np.int64)),
        ([2**63 - 1], np.array([2**63 - 1])),
    ],
)
def test_bare_values_keep_their_natural_type(media, value, expected):
    assert_same(read(value, media).array, expected)


@each_format
@pytest.mark.parametrize("large", [2**53 + 1, -(2**53) - 1, 2**60 + 1, 2**63 - 1])
@pytest.mark.parametrize("between", [[], [7] * 150_000], ids=["short", "long"])
def test_integers_beside_whole_floats_stay_exact(media, large, between):
    for values in [large, *between, 1.0], [[1.0, *between, large]]:
        assert read(values, media).array.tolist() == values
        assert read({"dtype": "int64", "data": values}, media).tolist() == values
    for other in 0.5, 1e30, np.inf:
        assert_same(read([large, *between, other], media).array, np.float64([large, *between, other]))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("repeats", [1, PIECE // 2], ids=["small", "large"])
def test_json_is_read_in_the_same_encodings_at_every_size(encoding, repeats):
    document = {"text": "é😀." * repeats, "x": [1, 2]}
    body = json.dumps(document, ensure_ascii=False).encode(encoding)
    assert wire.decode(body, wire.JSON) == document
    with pytest.raises(Unreadable):
        wire.decode(body[:-1], wire.JSON)


@each_format
@pytest.mark.parametrize("shape", [(90_000,), (3, 40_000), (30_000, 3), (1, 1, 2, 30_000, 1), (9, 90, 90)])
def test_long_nested_lists(media, shape):
    array = rng.standard_normal(shape)
    assert_same(read(array.tolist(), media).array, array)
    assert_same(read(f32(data=array.tolist(), shape=shape), media), array.astype(np.float32))


@each_format
def test_a_long_list_input_may_mix_shapes_and_forms(media):
    arrays = [rng.standard_normal(shape) for shape in [(2, 2), (300, 200), *[(8, 8)] * 600, (1, 3)]]
    value = [*(array.tolist() for array in arrays), f32(data=[1])]
    *bare, typed = wire.tensors(wire.decode(FORMATS[media]({"a": value}), media), "inputs", lists={"a"})["a"]
    for got, array in zip(bare, arrays, strict=True):
        assert_same(got.array, array)
    assert_same(typed, np.float32([1]))


@pytest.mark.parametrize("count", [5, 200_000])
@pytest.mark.parametrize("spell", [base64.b64encode, base64.encodebytes])
def test_base64_plain_wrapped_and_escaped(count, spell):
    array = rng.standard_normal(count).astype(np.float32)
    body = (
        json.dumps(f32(shape=[count], base64=spell(array.tobytes()).decode()))
        .replace("/", "\\/")
        .replace("+", "\\u002B")
    )
    assert_same(wire.tensor(wire.decode(body.encode(), wire.JSON), "x"), array)


def test_refs_and_specs():
    array = np.arange(6, dtype=">i4").reshape(3, 2).T
    ref = "sha256:" + hashlib.sha256(b"int32:2,3:" + struct.pack("<6i", 0, 2, 4, 1, 3, 5)).hexdigest()
    assert wire.ref_of(array) == ref
    assert read({"ref": ref}) == wire.Ref(ref)
    assert read(f32(shape=[2, 3]), specs=True) == wire.Spec("float32", (2, 3))


LONG = [0.5] * 50_000
BAD_TENSORS = {
    "one is null": [None, [1, None], f32(data=[*LONG, None])],
    "one is '3'": ["3", f32(data=["3"])],
    "ragged": [[[1], [1, 2]], [1, [2]], [LONG, [*LONG, 1]], [*LONG, [1]]],
    "mixed": [[True, 1], [*LONG, True], [*[True] * 200_000, *LONG]],
    "cannot hold": [
        {"dtype": "int32", "data": [1.9]},
        {"dtype": "int32", "data": LONG},
        {"dtype": "uint8", "data": [-1]},
        {"dtype": "int64", "data": [2**63]},
        {"dtype": "int64", "data": [2**60 + 1, 1.5]},
        {"dtype": "int64", "data": [2.0**60, 1]},
        {"dtype": "int8", "data": ["NaN"]},
        {"dtype": "bool", "data": [2]},
        f32(data=[1e39]),
    ],
    "not float32 values": [f32(data=[True])],
    "whole numbers": [f32(shape=shape, data=[1]) for shape in ([-1, 4], [1.5], ["3"], [True])],
    "list of sizes": [f32(shape="3", data=[1, 2, 3])],
    "larger than any": [f32(shape=[2**32, 2**32], data=[]), f32(shape=[0, 2**62, 2**62], data=[])],
    "takes 4 values": [f32(shape=[2, 2], data=[1, 2, 3])],
    "nested as": [f32(shape=[2, 3], data=np.ones((3, 2)).tolist())],
    "rank": [f32(shape=[1] * 13, data=[1]), np.ones([1] * 13).tolist(), np.ones([1] * 12 + [50_000]).tolist()],
    "takes 8 bytes": [f32(shape=[2], base64="AAAAAA==")],
    "not valid base64": [f32(shape=[1], base64=text) for text in ("AAAAAA=", "AAAA!A==", "é")],
    "0 or 1": [{"dtype": "bool", "shape": [1], "base64": "Ag=="}],
    'Did you mean "float32"': [{"dtype": "flaot32", "data": 1}],
    'Did you mean "shape"': [f32(shap=[1], data=[1])],
    "dtype cannot be": [{"data": [1]}, {"dtype": ["float32"], "data": [1]}, {"dtype": "object", "data": [1]}],
    "needs": [f32(shape=[1]), f32(base64="")],
    "not both": [f32(shape=[0], data=[], base64="")],
    "64 lower-case hex": [{"ref": "sha256:../x"}, {"ref": 3}],
}


@each_format
@pytest.mark.parametrize("words", BAD_TENSORS)
def test_bad_tensors_are_named(media, words):
    for value in BAD_TENSORS[words]:
        with pytest.raises(Invalid, match=rf"^inputs\.x: .*{words}") as caught:
            read(value, media)
        assert caught.value.where == "inputs.x"
        assert len(caught.value.message) < 250


@each_format
@pytest.mark.parametrize("padding", ["", "x" * PIECE], ids=["small", "large"])
def test_nesting_limit_is_exact(media, padding):
    value = [[[[1]]]]
    body = FORMATS[media]({"padding": padding, "x": value})
    assert wire.decode(body, media, nesting=5)["x"] == value
    with pytest.raises(Unreadable, match="more than 4 levels"):
        wire.decode(body, media, nesting=4)


HOSTILE = {
    "empty": (wire.JSON, b""),
    "empty msgpack": (wire.MSGPACK, b""),
    "deep": (wire.JSON, b"[" * 50_000 + b"]" * 50_000),
    "deep and long": (wire.JSON, b'{"a":' * 500_000),
    "deep msgpack": (wire.MSGPACK, b"\x91" * 500_000),
    "a list that claims 4G items": (wire.MSGPACK, b"\xdd\xff\xff\xff\xff\x01"),
    "a bin that claims 4 GiB": (wire.MSGPACK, b"\xc6\xff\xff\xff\xff\x01"),
    "lists that each claim the body": (wire.MSGPACK, b"\xdc\xff\x00" * 1000 + b"\x00" * 0xFF00),
    "an extension": (wire.MSGPACK, msgpack.packb([msgpack.Timestamp(1)])),
    "an empty extension": (wire.MSGPACK, b"\x91\xc7\x00\x01"),
    "a list as a key": (wire.MSGPACK, b"\x81\x90\x00"),
    "two documents": (wire.MSGPACK, b"\x80\x80"),
    "half a surrogate pair": (wire.JSON, b'{"\\ud800": 1}'),
    "a giant integer": (wire.JSON, b"1" * 100_000),
    "a trailing comma": (wire.JSON, b"[" + b"1," * 100_000 + b"]"),
    "an endless string": (wire.JSON, b'"' + b"\\" * 1_000_000),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_bodies_are_unreadable_in_little_memory(name):
    media, body = HOSTILE[name]
    tracemalloc.start()
    try:
        with pytest.raises(Unreadable):
            wire.decode(body, media)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_a_flood_of_objects_is_too_large():
    with pytest.raises(TooLarge):
        wire.decode(b"[" + b"{}," * 3_000_000 + b"{}]", wire.JSON)


def test_other_threads_get_turns_while_large_json_is_parsed():
    body = encoded(rng.standard_normal(1_000_000), wire.JSON)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        parser, turns = threading.Thread(target=wire.decode, args=(body, wire.JSON)), 0
        parser.start()
        while parser.is_alive():
            parser.join(1e-4)
            turns += 1
    finally:
        sys.setswitchinterval(interval)
    assert turns > 10  # One call to a library's parser allows two or three.


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize(
    "array", [np.float32(3), np.arange(6).reshape(2, 3).T, np.ones(3, ">f2"), np.ones((0, 2), bool)]
)
def test_npy(array):
    got = wire.read_npy(npy(array))
    assert got.flags.c_contiguous
    assert_same(got, np.asarray(array).astype(array.dtype.newbyteorder("=")))


@pytest.mark.parametrize(
    "body",
    [npy(np.array([print])), npy(np.array(["a"])), npy(np.zeros(2, "i4,f4")), npy(np.ones(3))[:-1], b"\x93NUMPY"],
)
def test_npy_holds_only_numbers(body):
    with pytest.raises(OpserveError) as caught:
        wire.read_npy(body)
    assert caught.value.status in (400, 422)


@pytest.mark.parametrize(
    ("content_type", "accept", "expected"),
    [
        (None, None, wire.JSON),
        ("application/x-www-form-urlencoded", "*/*", wire.JSON),
        ("Application/X-Msgpack; charset=binary", "text/html", wire.MSGPACK),
        ("application/vnd.msgpack", "application/json", wire.JSON),
        ("application/json", "text/plain, application/msgpack;q=0.9", wire.MSGPACK),
        ("application/json", "application/msgpack, application/json", wire.JSON),
    ],
)
def test_reply_format(content_type, accept, expected):
    assert wire.reply_type(accept, wire.media_type(content_type)) == expected


def test_a_pooled_buffer_is_reused_only_after_its_last_view_and_idle_memory_is_bounded():
    pool, size = wire.BufferPool(3 << 20), 1 << 20
    view = np.frombuffer(pool.take(size), np.uint8)[10:20]
    address = view.ctypes.data
    others = [pool.take(size) for _ in range(5)]
    assert pool.idle_bytes == 0
    del others
    assert pool.idle_bytes == 3 << 20
    del view
    assert np.frombuffer(pool.take(size - 1), np.uint8)[10:].ctypes.data == address
