import gc
import signal
from contextlib import ExitStack

import pytest

import opserve
from tests.support import Server

# A run that is ended from outside still stops its servers.
signal.signal(signal.SIGTERM, signal.default_int_handler)
gc.set_threshold(20_000)  # compiling graphs makes many objects


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk the thousands of tests


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One keyless server with default settings, for tests that leave it as they found it or use names of their own."""
    with Server(data_dir=tmp_path_factory.mktemp("store")) as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    with opserve.Client(server.url) as connected:
        yield connected


@pytest.fixture
def start_server(tmp_path_factory):
    """Starts servers with flags of the test's own, each on a fresh store unless `data_dir` is given."""
    with ExitStack() as stack:

        def start(*flags, data_dir=None, **options):
            return stack.enter_context(Server(*flags, data_dir=data_dir or tmp_path_factory.mktemp("store"), **options))

        yield start
