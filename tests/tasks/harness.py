"""The tasks on a real scheduler and engine, with no server and no store."""

import asyncio
import threading
from dataclasses import replace

import opserve
from opserve_engine import Engine
from opserve_service.scheduler import Scheduler
from opserve_service.settings import Settings
from opserve_service.store import Model, Options
from opserve_service.tasks import Loader


def finish(steps):
    """The result of work that comes in steps."""
    try:
        while True:
            next(steps)
    except StopIteration as done:
        return done.value


async def _hang_up_on_all():
    requests = asyncio.all_tasks() - {asyncio.current_task()}
    for request in requests:
        request.cancel()
    await asyncio.gather(*requests, return_exceptions=True)


class Harness:
    def __init__(self, **settings):
        self.settings = Settings(**settings)
        self._engine = Engine(threads=1, limits=self.settings.engine_limits())
        self.scheduler = Scheduler(self.settings, [self._engine])
        self._loader, self._loop = Loader(self.settings, self.scheduler), asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)

    def __enter__(self):
        self._thread.start()
        self._loop.call_soon_threadsafe(self.scheduler.start, None)
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(_hang_up_on_all(), self._loop).result()
        self.scheduler.stop()
        self._loader.close()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def load(self, source, draft=None, **text):
        """A folder or a graph, with these fields of its `text` replaced."""
        graph = source if isinstance(source, opserve.Graph) else opserve.from_pretrained(source)
        form = {key: value for key, value in graph.to_dict().items() if key != "text"}
        compiled = self._engine.compile(form, padding_mask="attention_mask", batch=True)
        config = replace(graph.text, **text)
        compiled_draft = draft and Model("draft", 1, draft.compiled, Options(), None)
        model = Model("model", 1, {"cpu": compiled}, Options(), compiled_draft)
        return self._loader.load(model, config, config.tokenizer, draft and draft.text)

    def start(self, task, *args, **options):
        """A future of `task(context, ...)`, whose `timings` are the request's. Cancelling it hangs up."""
        context = self.scheduler.new_context(asyncio.Event().wait)

        async def request():
            try:
                return await task(context, *args, **options)
            finally:
                context.close()

        future = asyncio.run_coroutine_threadsafe(request(), self._loop)
        future.timings = context.timings
        return future

    def run(self, task, *args, **options):
        return self.start(task, *args, **options).result(60)
