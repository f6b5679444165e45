"""A reply that says how far long work has come. Its events also keep a proxy from taking the connection for idle."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Executor
from typing import Any

from opserve.progress import Progress, watching

from ...http.events import EventStream, event
from ...http.replies import Reply
from ...http.request import Request
from ..codec import encode

INTERVAL_SECONDS = 1.0


async def reply_with_progress(request: Request, work: Callable[[], Any], threads: Executor) -> Reply | EventStream:
    """Work that ends before the first event is due gets an ordinary reply. Otherwise its result is the last event."""
    latest = Progress("compiling", 1, 1)

    def note(progress: Progress) -> None:
        nonlocal latest
        latest = progress

    def watched() -> Any:
        with watching(note):
            return work()

    async def ends_soon() -> bool:
        try:
            await asyncio.wait([task], timeout=INTERVAL_SECONDS)
        except asyncio.CancelledError:
            task.cancel()
            raise
        return task.done()

    async def events() -> AsyncGenerator[bytes, None]:
        try:
            yield event({"progress": latest._asdict()})
            while not await ends_soon():
                yield event({"progress": latest._asdict()})
            yield event(task.result())
        finally:
            task.cancel()

    task = asyncio.create_task(request.context.offload(watched, threads=threads))
    return await (encode(request, task.result()) if await ends_soon() else EventStream.begin(events()))
