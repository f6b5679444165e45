"""Seeded fuzzing of the codec. Pieces are made tiny, so that small documents take the path of large bodies."""

import json
import os
from contextlib import suppress

import msgpack
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from opserve import Invalid, TooLarge, Unreadable, wire
from opserve.wire import json_body, msgpack_body, pieces
from opserve.wire.numbers import LongList
from tests.sdk.test_wire import FORMATS, each_format, encoded, npy

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 50))
fuzz = settings(
    max_examples=EXAMPLES, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)

words = st.sampled_from(["dtype", "shape", "data", "base64", "ref", "float32", "int8", "bool", "NaN", "AAAA"])
texts = words | st.text('[]{},:"\\ aé😀\n', max_size=3)
scalars = st.none() | st.booleans() | st.integers(-(2**53), 2**53) | st.floats(allow_nan=False) | texts
documents = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=20) | st.dictionaries(texts, inner), max_leaves=40
)
edits = st.lists(
    st.tuples(st.integers(0, 1000), st.integers(0, 2), st.binary(max_size=2) | texts.map(str.encode)), max_size=3
)


@pytest.fixture(autouse=True, params=[48, pieces.PIECE], ids=["pieces", "whole"])
def piece_size(request, monkeypatch):
    for module in pieces, json_body, msgpack_body:
        monkeypatch.setattr(module, "PIECE", request.param)


def listed(value):
    if isinstance(value, LongList):
        return [item for run in value.runs for item in listed(run)]
    if isinstance(value, dict):
        return {key: listed(item) for key, item in value.items()}
    if isinstance(value, list | np.ndarray):
        return [listed(item) for item in (value if isinstance(value, list) else value.tolist())]
    if isinstance(value, int) and abs(value) > 2**53:  # Next to a float, or past 64 bits, it is read as one.
        return float(value)
    return "NaN" if value != value else value


def edited(body, changes):
    for place, removed, inserted in changes:
        place %= len(body) + 1
        body = body[:place] + inserted + body[place + removed :]
    return body


@each_format
@fuzz
@given(documents)
def test_any_document_reads_as_written(media, document):
    assert listed(wire.decode(FORMATS[media](document), media, nesting=64)) == document


@fuzz
@given(documents, st.sampled_from([None, 0, 3]), edits)
def test_damaged_json_is_accepted_only_as_the_standard_library_reads_it(document, indent, changes):
    body = edited(json.dumps(document, indent=indent, ensure_ascii=False).encode(), changes)
    with suppress(Unreadable):
        assert listed(wire.decode(body, wire.JSON)) == listed(json.loads(body))


@each_format
@fuzz
@given(
    arrays.arrays(
        st.sampled_from(["f2", "f4", ">f8", "i1", "i8", "u1", "?"]), arrays.array_shapes(min_dims=0, min_side=0)
    )
)
def test_any_array_survives_in_every_form(media, array):
    nested = FORMATS[media]({"dtype": array.dtype.name, "shape": array.shape, "data": array.tolist()})
    for body in encoded(array, media), nested:
        got = wire.tensor(wire.decode(body, media), "x")
        np.testing.assert_array_equal(got, array.astype(array.dtype.name), strict=True)


@each_format
@fuzz
@given(st.fixed_dictionaries({"dtype": words, "data": documents}, optional={"shape": documents}) | documents, edits)
def test_bad_tensors_raise_only_the_codecs_errors(media, value, changes):
    with suppress(Unreadable, Invalid, TooLarge):
        got = wire.tensor(wire.decode(edited(FORMATS[media](value), changes), media), "x", specs=True)
        assert isinstance(got, np.ndarray | wire.Bare | wire.Spec)


@fuzz
@given(edits)
def test_damaged_binary_tensors_raise_only_the_codecs_errors(changes):
    array = np.arange(24, dtype=np.int16).reshape(2, 3, 4)
    with suppress(Unreadable, Invalid):
        assert wire.read_npy(edited(npy(array), changes)).nbytes <= 60
    with suppress(Unreadable, Invalid):
        body = edited(encoded(array, wire.MSGPACK), changes)
        assert wire.tensor(wire.decode(body, wire.MSGPACK), "x").tobytes() == msgpack.unpackb(body)["data"]
