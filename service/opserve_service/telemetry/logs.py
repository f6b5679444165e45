"""JSON logs on standard error, one object a line. A reader that falls behind costs lines, never a stalled server."""

import logging
import os
import re
import select
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import orjson

from .redaction import traceback_of

_BACKLOG_BYTES = 8 << 20
_FLUSH_SECONDS = 0.05
_LONGEST_WRITE = 1 << 17
_PATIENCE_SECONDS = 0.5  # of any thread but the log's own, with a reader that takes nothing
_LIBRARIES = {"uvicorn": logging.WARNING, "asyncio": logging.ERROR, "concurrent.futures": logging.ERROR}
# asyncio goes on to show the task or callback that failed, with its arguments and its exception.
_BEFORE_OBJECTS = re.compile(r"[\n(<]")


class Log(logging.Handler):
    """Takes records from `logging`, and each request's directly, which is several times quicker."""

    def __init__(self, level: str) -> None:
        super().__init__(level.upper())
        self._pid = os.getpid()
        self._backlog = bytearray()  # text: objects that waited here would keep every request on fresh, cold memory
        self._dropped = 0
        self._buffered = False
        self._writing = threading.Lock()
        for name, least in {"opserve": self.level, **_LIBRARIES}.items():
            logger = logging.getLogger(name)
            logger.handlers, logger.propagate = [self], False
            logger.setLevel(least)

    def write(self, level: str, message: str, fields: dict[str, Any]) -> None:
        if len(self._backlog) >= _BACKLOG_BYTES:
            self._dropped += 1
            return
        entry = {"time": datetime.now(UTC), "level": level, "pid": self._pid, "message": message, **fields}
        self._backlog += orjson.dumps(entry, str, orjson.OPT_APPEND_NEWLINE)
        if not self._buffered:
            self._write_out()

    def emit(self, record: logging.LogRecord) -> None:
        fields, message = dict(getattr(record, "fields", {})), record.getMessage()
        if record.exc_info and (error := record.exc_info[1]):
            fields["traceback"] = traceback_of(error)
        if record.name == "asyncio":
            message = _BEFORE_OBJECTS.split(message, 1)[0]
        self.write(record.levelname.lower(), message, fields)

    def buffer(self, shared: bool = True) -> None:
        """From now on, write from a thread of its own. `shared` says that other processes write as much."""
        self._buffered = True
        threading.Thread(target=self._keep_writing, args=(shared,), name="opserve-log", daemon=True).start()

    def unbuffer(self) -> None:
        self._buffered = False
        self._write_out()

    def _keep_writing(self, shared: bool) -> None:
        while self._buffered:
            time.sleep(_FLUSH_SECONDS)
            # Every write takes the GIL from the event loop, so they are as few as may be.
            self._write_out(None, select.PIPE_BUF if shared else _LONGEST_WRITE)
            if dropped := self._dropped:
                self._dropped = 0
                self.write("warning", "log lines were dropped, as nothing read them", {"lines": dropped})

    def _write_out(self, patience: float | None = _PATIENCE_SECONDS, longest: int = select.PIPE_BUF) -> None:
        """A pipe keeps writes of up to PIPE_BUF whole, so the lines of several processes never mix."""
        if not self._writing.acquire(timeout=_PATIENCE_SECONDS):
            return
        try:
            backlog = self._backlog
            while backlog and select.select([], [2], [], patience)[1]:
                end = backlog.rfind(b"\n", 0, longest) + 1 or backlog.index(b"\n") + 1
                text = backlog[:end]
                del backlog[:end]
                with suppress(OSError):
                    while text:
                        text = text[os.write(2, text) :]
        finally:
            self._writing.release()
