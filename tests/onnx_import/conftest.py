import importlib.util

import pytest

from opserve_engine import Engine

collect_ignore_glob = [] if importlib.util.find_spec("onnx") else ["*"]


@pytest.fixture(scope="session")
def engine():
    return Engine()
