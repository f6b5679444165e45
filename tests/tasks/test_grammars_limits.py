"""A schema's work keeps to its request's deadline and memory, and reaches nothing outside."""

import json
import socket

import numpy as np
import pytest

from opserve.context import Context
from opserve.errors import Cancelled, Invalid, TooLarge
from tests.support.grammars import Writer


@pytest.fixture(scope="module")
def writer():
    return Writer()


class Budget(Context):
    def __init__(self, max_bytes=1 << 40, checks=1 << 40):
        super().__init__()
        self.max_bytes, self.checks, self.nbytes = max_bytes, checks, 0

    def check(self):
        self.checks -= 1
        if self.checks < 0:
            raise Cancelled("out of time")

    def reserve(self, nbytes, flops=0):
        if self.nbytes + nbytes > self.max_bytes:
            raise TooLarge("out of memory")
        self.nbytes += nbytes

    def release(self, nbytes, flops=0):
        self.nbytes -= nbytes


def test_a_slow_schema_is_stopped_with_its_request(writer):
    slow = {"prefixItems": [{"type": "integer", "multipleOf": 100_001 + 2 * index} for index in range(1000)]}
    with Budget(checks=1), pytest.raises(Cancelled):
        writer.compile(slow)
    assert writer.walks({"const": "next"}, 1) == ['"next"']


def test_a_pattern_that_backtracks_without_end_fails_its_check(writer):
    grammar = writer.compile({"type": "string", "pattern": r"^(a|aa|\1)+(?=b)\1$"})
    with pytest.raises(Invalid, match="schema"):
        grammar.check(json.dumps("a" * 200))


def test_a_long_constant_is_written_whole(writer):
    def last(_, allowed):
        return int(np.flatnonzero(allowed)[-1])

    assert json.loads(writer.write({"const": "ab " * 20_000}, last, 70_000)) == "ab " * 20_000


def test_each_choice_reserves_its_memory_and_more_as_it_grows(writer):
    schema = {"type": "string", "minLength": 3000, "maxLength": 3000}
    grammar = writer.compile(schema)
    with Budget(16 << 20), pytest.raises(TooLarge):
        for _ in range(128):
            grammar.start()
    with Budget(2 << 20), pytest.raises(TooLarge):
        writer.walks(schema, 1, 3002)
    with Budget(128 << 20):
        assert len(json.loads(writer.walks(schema, 1, 12_002)[0])) == 3000


def test_a_pattern_that_is_too_costly_to_follow_is_dropped_alone(writer):
    items = [{"type": "string", "pattern": source} for source in ("[a-m].{200}$", "^[0-9]{3}$")]
    schema = {"type": "array", "prefixItems": items}
    text = "".join(np.random.default_rng(0).choice(list("az "), 3000)) + "z" * 201
    assert writer.can_write(schema, [text, "123"]) and not writer.can_write(schema, [text, "12"])
    with pytest.raises(Invalid, match="#/prefixItems/0/pattern"):
        writer.compile(schema).check(json.dumps([text, "123"]))


def test_a_schema_is_compiled_once(writer):
    assert writer.compile({"enum": [1, 2]}) is writer.compile({"enum": [1, 2]})
    assert writer.walks({"enum": [True]}, 1) + writer.walks({"enum": [1]}, 1) == ["true", "1"]


def test_a_reference_is_never_fetched(writer, tmp_path):
    (file := tmp_path / "schema.json").write_text('{"const": 1}')
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"
        for reference in file.as_uri(), address:
            with pytest.raises(Invalid, match=r"schema\.json"):
                writer.compile({"$ref": reference})
        assert writer.walks({"$schema": address, "$id": address, "enum": [2]}, 1) == ["2"]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_choice_reserves_nothing_once_its_request_has_ended(writer):
    with Budget() as budget:
        constraint = writer.compile({"const": 1}).start()
    budget.checks, reserved = 0, budget.nbytes
    with pytest.raises(Cancelled):
        constraint.accept(writer.spellings.index(b"1"))
    assert budget.nbytes == reserved
