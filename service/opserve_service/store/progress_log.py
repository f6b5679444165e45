"""Says in the log how far a graph's loading has come."""

import logging
import time
from contextlib import AbstractContextManager

from opserve.progress import Progress, watching

INTERVAL_SECONDS = 3.0  # before the first line too, so a small model logs none

log = logging.getLogger("opserve")


def logging_progress(graph: str) -> AbstractContextManager[None]:
    last = time.monotonic()

    def write(progress: Progress) -> None:
        nonlocal last
        if time.monotonic() - last >= INTERVAL_SECONDS:
            last = time.monotonic()
            log.info("%s part %d of %d", *progress, extra={"fields": {"graph": graph}})

    return watching(write)
