"""Only time in which the server ran counts towards `--stuck-seconds`."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from opserve_service.hosting.supervisor import Supervisor
from opserve_service.scheduler import watchdog
from opserve_service.settings import Settings


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(watchdog, "monotonic", lambda: clock.now)
    return clock


@pytest.fixture(params=["a silent process", "cancelled work"])
def is_stuck(request, clock, tmp_path):
    if request.param == "cancelled work":
        (dog := watchdog.Watchdog(10)).expect_end(Future())
        yield dog.finds_stuck_work
        return
    supervisor = Supervisor(Settings(port=0, data_dir=tmp_path, stuck_seconds=10))
    supervisor._roster.heartbeats[0] = 1
    with supervisor._listener:
        yield lambda: supervisor._is_stuck(0, supervisor._slots[0])


def test_neither_quick_polls_nor_a_pause_raise_the_alarm(clock, is_stuck):
    def alarms(polls, seconds):
        found = []
        for _ in range(polls):
            clock.now += seconds
            found.append(is_stuck())
        return any(found)

    assert not alarms(10_000, 1e-5)  # the supervisor polls so fast while one of its other processes is dying
    assert not alarms(1, 3600)
    assert not alarms(90, 0.1)
    assert alarms(10, 0.1)
