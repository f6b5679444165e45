"""The order of a worker's runs, played out with no worker and no clock."""

import asyncio
from types import SimpleNamespace

from opserve_service.scheduler.jobs import CallJob
from opserve_service.scheduler.queue import FairQueue

CAP = 1000


def job(cost, rows=None):
    async def make():
        batchable = rows and SimpleNamespace(key="graph", rows=rows, length=1)
        return CallJob(SimpleNamespace(flops=cost - 1, peak_bytes=0), False, batchable, cost / CAP, None)

    return asyncio.run(make())


def run_next(queue, arriving=()):
    """The jobs of the next run, during which others arrive."""
    run = queue.take(queue.waiting[0])
    for other in arriving:
        queue.add(other)
    queue.advance(run)
    for member in run.jobs:
        member.rows_done += member.slice_rows
        if member.slice_rows and member.rows_done < member.batchable.rows:
            queue.put_back(member)
    return run.jobs


def queue_of(*jobs):
    queue = FairQueue(32)
    for each in jobs:
        queue.add(each)
    return queue


def test_equal_jobs_keep_their_order():
    first, second, third, late = (job(500) for _ in range(4))
    queue = queue_of(first, second, third)
    assert [run_next(queue, [late]), *(run_next(queue) for _ in range(3))] == [[first], [second], [third], [late]]


def test_a_query_runs_next_and_alone_whenever_it_comes():
    for delay in range(24):
        queue = queue_of(*(job(8 * CAP, rows=8) for _ in range(4)))
        for _ in range(delay):
            run_next(queue)
        run_next(queue, [query := job(CAP // 16, rows=1)])
        assert run_next(queue) == [query]


def test_a_query_does_not_wait_for_a_job_that_almost_fills_a_batch():
    queue = queue_of(job(CAP * 7 // 8, rows=4), query := job(CAP // 16, rows=1))
    assert run_next(queue) == [query]


def test_sliced_jobs_take_turns():
    first, second = job(3 * CAP, rows=3), job(3 * CAP, rows=6)
    queue = queue_of(first, second)
    assert [run_next(queue) for _ in range(6)] == [[first], [second]] * 3
    assert not queue.waiting


def test_a_stream_of_short_jobs_cannot_starve_a_long_one():
    queue = queue_of(long := job(100 * CAP), job(CAP))
    assert any(run_next(queue, [job(CAP)]) == [long] for _ in range(300))


def test_a_batch_is_capped_by_its_cost():
    queue = queue_of(*(job(CAP // 4, rows=1) for _ in range(10)))
    assert [len(run_next(queue)) for _ in range(3)] == [4, 4, 2]


def test_slices_are_even_and_within_the_cap():
    assert [job(cost, rows).slice_rows for cost, rows in [(CAP, 8), (CAP + 1, 8), (3 * CAP, 32), (99 * CAP, 3)]] == [
        0,
        4,
        8,
        1,
    ]


def test_bulk_work_yields_to_queries_but_not_for_ever():
    queue = queue_of(job(8 * CAP, rows=8))
    run = queue.take(queue.waiting[0])
    assert [run.yields_to(job(CAP // 8, rows=1)), run.yields_to(job(CAP // 2, rows=1))] == [True, False]
    assert not run.yields_to(job(CAP // 8))  # nothing bounds a call that cannot be batched
    run.paused_for = CAP // 2
    assert not run.yields_to(job(CAP // 8, rows=1))


def test_a_batch_of_queries_yields_to_none():
    queue = queue_of(*(job(CAP // 16, rows=1) for _ in range(8)))
    assert not queue.take(queue.waiting[0]).yields_to(job(CAP // 16, rows=1))
