"""`opserve`, with faults that no real machine has on demand. The file that FAULT names says which one is on."""

import os
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

COMMAND = (sys.executable, __file__, "serve")


@contextmanager
def fault(file, name):
    draft = file.with_suffix(".draft")
    draft.write_text(name)
    draft.rename(file)
    try:
        yield
    finally:
        file.unlink()


def reached(file):
    """The name of the last thread that met a fault."""
    with suppress(FileNotFoundError):
        return file.with_suffix(".reached").read_text()
    return None


def _is_on(name):
    file = Path(os.environ["FAULT"])
    with suppress(FileNotFoundError):
        if file.read_text() == name:
            file.with_suffix(".draft2").write_text(threading.current_thread().name)
            file.with_suffix(".draft2").rename(file.with_suffix(".reached"))
            return True
    return False


def _hang_on(name, function):
    def hanging(*args, **options):
        while _is_on(name):
            time.sleep(0.01)
        return function(*args, **options)

    return hanging


def _main():
    from opserve_engine import Call, Engine
    from opserve_engine.generation import DecoderStep
    from opserve_service.cli import main
    from opserve_service.store import Store
    from opserve_service.store.graphs import GraphFolder

    run, bind_op = _hang_on("stuck run", Call.run), Engine.bind_op

    def faulty_run(call, cancel=None, profile=False):
        if _is_on("lost device"):
            raise RuntimeError("the device is lost")
        while _is_on("slow run") and not cancel.is_set():
            time.sleep(0.001)
        return run(call, cancel, profile)

    def faulty_bind_op(*args, cached_only):
        return _hang_on("stuck loop" if cached_only else "stuck compiler", bind_op)(*args, cached_only=cached_only)

    def faulty_step(step, cancel, run=DecoderStep.run):
        if _is_on("lost device") or _is_on("failing step"):
            raise RuntimeError("the step has failed")
        if _is_on("slow step"):
            time.sleep(0.01)
        while _is_on("held step") and not cancel.is_set():
            time.sleep(0.001)
        return run(step, cancel)

    DecoderStep.run = faulty_step
    Call.run, Engine.bind_op = faulty_run, faulty_bind_op
    Store.warm = _hang_on("lost device", Store.warm)
    GraphFolder.written_index = _hang_on("slow disk", GraphFolder.written_index)
    main()


if __name__ == "__main__":
    _main()
