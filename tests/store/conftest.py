import shutil

import pytest

from tests.store.helpers import Api
from tests.support import Server


@pytest.fixture(scope="session")
def store_servers(tmp_path_factory):
    """Two processes on one folder, and a third on a folder of its own."""
    shared, apart = tmp_path_factory.mktemp("shared"), tmp_path_factory.mktemp("apart")
    with Server(data_dir=shared) as first, Server(data_dir=shared) as second, Server(data_dir=apart) as third:
        yield first, second, third


def emptied(server):
    """Starting a server for each test would be slower, and this shows that none serves a folder that is gone."""
    for entry in server.data_dir.iterdir():
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    return Api(server)


@pytest.fixture
def api(store_servers):
    """A server with an empty store."""
    return emptied(store_servers[0])


@pytest.fixture
def peer(store_servers, api):
    """Another process on the same folder."""
    return Api(store_servers[1])


@pytest.fixture
def elsewhere(store_servers):
    """A server with another empty store."""
    return emptied(store_servers[2])
