import os
import zlib
from functools import partial

import pytest

from opserve_engine import Engine, _native

# What an Engine is made with, for each way that this machine can run one.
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
def engines():
    return [Engine(threads=2, **options) for options in TARGETS.values()]


@pytest.fixture(scope="session")
def engine(engines, target):
    return engines[list(TARGETS).index(target)]


@pytest.fixture(scope="session")
def deal(engines):
    """The engines that a variation runs on: one, as compiling is what takes the time, or all with FULL_TABLE=1."""
    if "FULL_TABLE" in os.environ:
        return lambda *key: engines
    return lambda *key: [engines[zlib.crc32(f"{key}".encode()) % len(engines)]]


@pytest.fixture(scope="session")
def default_engine():
    """For what no kernel has a part in, and so needs testing once."""
    return Engine(threads=2)
