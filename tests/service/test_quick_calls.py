"""Which calls run on the event loop, with no server around the scheduler."""

import asyncio
import math
import threading

import numpy as np
import pytest

from opserve_engine import Call, Engine
from opserve_service.scheduler import Scheduler, scheduler
from opserve_service.scheduler.run_times import RunTimes
from opserve_service.settings import Settings
from tests.support.calls import node

GRAPH = {
    "inputs": {"x": {"dtype": "float32", "shape": ["batch", 2]}},
    "nodes": [node("neg", {"x": "x"}, "y")],
    "outputs": ["y"],
}


@pytest.fixture
def places(monkeypatch):
    """Runs a call that is known to take so long, and gives the places where it started."""
    engine, x, started, run = Engine(threads=1), np.float32([[1, 2]]), [], Call.run
    graph = engine.compile(GRAPH, batch=True)

    def watched(call, *arguments):
        started.append("loop" if threading.current_thread() is threading.main_thread() else "worker")
        return run(call, *arguments)

    async def schedule(seconds, others):
        running = Scheduler(Settings(), [engine])
        running.start(on_failure=None)
        running.workers[0].run_times.note(engine.bind(graph, {"x": x}), seconds)
        context, *_ = contexts = [running.new_context(asyncio.Event().wait) for _ in range(1 + others)]
        for each in contexts:
            each.reservation.admit(0)
        result = await running.run(context, lambda *_: engine.bind(graph, {"x": x}), None)
        context.close()
        running.stop()
        assert result["y"].tolist() == [[-1, -2]] and list(context.timings.runs) == [(1, 1)]
        return started

    monkeypatch.setattr(Call, "run", watched)
    monkeypatch.setattr(scheduler, "_LONGEST_ON_LOOP", 30)
    return lambda seconds, others=0: asyncio.run(schedule(seconds, others))


@pytest.mark.parametrize(
    ("seconds", "others", "place"), [(0.003, 0, "loop"), (0.01, 0, "worker"), (0.003, 1, "worker"), (1e-5, 1, "loop")]
)
def test_the_loop_runs_a_call_only_if_that_holds_nobody_up(places, seconds, others, place):
    assert places(seconds, others) == [place]


def test_a_run_that_outlasts_its_time_on_the_loop_is_answered_by_the_worker(places, monkeypatch):
    monkeypatch.setattr(scheduler, "_LONGEST_ON_LOOP", 0)
    assert places(0.003) == ["loop", "worker"]


def test_a_time_counts_for_calls_of_about_that_size():
    engine, times = Engine(threads=1), RunTimes()
    graph = engine.compile(GRAPH)
    timed, alike, larger = (engine.bind(graph, {"x": np.ones((rows, 2), np.float32)}) for rows in (100, 110, 150))
    times.note(timed, 0.001)
    assert (times.best(alike), times.best(larger)) == (0.001, math.inf)
