import os
import zlib
from functools import partial

import pytest

from opserve_engine import Engine, _native

# What an Engine is made with, for each way that this machine can run one. Every table test runs on all of them.
TARGETS = {isa: {"device": "cpu", "isa": isa} for isa in _native.instruction_sets()}


@pytest.fixture(autouse=True)
def dirty_memory():
    """Outputs and scratch start as garbage, so an element that a kernel skips is seen."""
    _native.poison_memory(True)
    yield
    _native.poison_memory(False)


@pytest.fixture(scope="session", params=TARGETS)
def target(request):
    return request.param


@pytest.fixture(scope="session")
def make_engine(target):
    return partial(Engine, **TARGETS[target])


@pytest.fixture(scope="session")
def my_turn(target):
    """Deals variations out among the targets, so that each runs on one of them, or with `one_in` only that share of
    them does. Compiling is what takes the time. FULL_TABLE=1 runs every variation on every target."""
    place = list(TARGETS).index(target)

    def is_mine(*key, one_in=1):
        return "FULL_TABLE" in os.environ or zlib.crc32(f"{key}".encode()) % (len(TARGETS) * one_in) == place

    return is_mine


@pytest.fixture(scope="session")
def engine(make_engine):
    return make_engine(threads=2)


@pytest.fixture(scope="session")
def default_engine():
    """For what no kernel has a part in, and so needs testing once."""
    return Engine(threads=2)
