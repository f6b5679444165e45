"""Makes a series of changes again and again, killed one step later each time. Prints a line for each round.

Run as a script, by test_durability.py: a process that has threads cannot fork safely.
"""

import asyncio
import itertools
import json
import os
import signal
import sys
from pathlib import Path

from opserve_engine import Engine
from opserve_service.store import Options, Store, upkeep
from tests.store.helpers import ref_of, scaling, weights

CHANGES = [
    lambda store: store.put_tensor(weights(9), temporary=False),
    lambda store: store.put_graph("g", scaling(1), Options(), activate=True),
    lambda store: store.put_graph("g", scaling(2), Options(), activate=True),
    lambda store: asyncio.run(store.release("g", 1)),
    lambda store: store.delete_graph("g", 2),
    lambda store: upkeep.collect(store.folder, store.tensors, 0),
    lambda store: store.delete_graph("g"),
    lambda store: upkeep.delete_tensor(store.folder, store.tensors, ref_of(weights(9))),
]


def make_changes(folder, fatal_step, acknowledge):
    steps = itertools.count()

    def mortal(function):
        return lambda *args, **options: (
            os.kill(os.getpid(), signal.SIGKILL) if next(steps) == fatal_step else function(*args, **options)
        )

    os.fsync = lambda _: None  # What a killed process wrote stays in the page cache, so this would only cost time.
    os.fsync, os.replace, os.unlink = map(mortal, (os.fsync, os.replace, os.unlink))
    store = Store(folder, 1 << 30, [Engine(threads=1)])
    for change in CHANGES:
        change(store)
        os.write(acknowledge, b".")


if __name__ == "__main__":
    for step in itertools.count():
        folder = Path(sys.argv[1], str(step))
        receipts, acknowledge = os.pipe()
        if not (child := os.fork()):
            make_changes(folder, step, acknowledge)
            os._exit(0)
        os.close(acknowledge)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with open(receipts, "rb") as pipe:
            print(json.dumps([str(folder), len(pipe.read())]), flush=True)
        if status != -signal.SIGKILL:
            sys.exit(status)
