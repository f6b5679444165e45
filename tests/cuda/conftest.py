"""`make test-cuda`: on the first GPU if there is one, else with tensors on the host and kernels interpreted."""

import pytest
import torch

from opserve_engine import Engine

ON_HOST = not torch.cuda.is_available()
if ON_HOST:
    from . import simulator  # noqa: F401 (before any test's module imports Triton)

    torch.set_num_threads(1)


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "ignore:All-NaN slice")  # the interpreter's, on a row of NaN


def pytest_terminal_summary(terminalreporter):
    where = "NO GPU: tensors on the host, kernels interpreted" if ON_HOST else torch.cuda.get_device_name(0)
    terminalreporter.write_line(f"cuda:0 was {where}")


@pytest.fixture(scope="session")
def engine():
    return Engine("cuda", threads=1)


@pytest.fixture(scope="session")
def default_engine(engine):
    return engine


@pytest.fixture(scope="session")
def cpu():
    return Engine(threads=1)


@pytest.fixture(scope="session")
def gpu(engine):
    return engine._backend.gpu


@pytest.fixture(scope="session")
def deal(engine):
    return lambda *key: [engine]


@pytest.fixture
def memory(gpu, monkeypatch):
    """The device's caches, empty."""
    from opserve_engine.backends.cuda.memory import Memory

    monkeypatch.setattr(gpu, "memory", Memory(4 << 30))
    return gpu.memory


@pytest.fixture
def uploads(monkeypatch):
    """The shape of each array that is sent to the device."""
    from opserve_engine.backends.cuda.device import Transfers

    shapes, upload = [], Transfers.upload
    monkeypatch.setattr(Transfers, "upload", lambda self, x: shapes.append(x.shape) or upload(self, x))
    return shapes


@pytest.fixture(autouse=True)
def dirty_memory(monkeypatch):
    """New tensors start as garbage, so an element that a kernel skips is seen."""

    def dirtied(allocate):
        def allocating(*args, **options):
            tensor = allocate(*args, **options)
            return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

        return allocating

    if ON_HOST:
        for name in ("empty", "empty_like", "empty_permuted"):
            monkeypatch.setattr(torch, name, dirtied(getattr(torch, name)))
