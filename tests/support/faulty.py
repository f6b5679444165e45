"""`opserve`, with faults that no real machine has on demand. The file that FAULT names says which one is on."""

import os
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

COMMAND = (sys.executable, __file__, "serve")


def _write(file, text):
    """A reader sees all of the text or none. Each thread has its own draft, since several may meet a fault at once."""
    draft = file.with_suffix(f".draft{threading.get_native_id()}")
    draft.write_text(text)
    draft.rename(file)


def _read(file):
    with suppress(FileNotFoundError):
        return file.read_text()
    return None


@contextmanager
def fault(file, name):
    _write(file, name)
    try:
        yield
    finally:
        file.unlink()


def reached(file):
    """The name of the last thread that met a fault."""
    return _read(file.with_suffix(".reached"))


def _is_on(name):
    file = Path(os.environ["FAULT"])
    if _read(file) != name:
        return False
    _write(file.with_suffix(".reached"), threading.current_thread().name)
    return True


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

    def faulty_bind_op(*args, quick=False):
        return _hang_on("stuck loop" if quick else "stuck compiler", bind_op)(*args, quick=quick)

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
