"""The server's side of a sandbox: it starts the processes, asks them, and replaces those that fail."""

import json
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

from opserve.context import checkpoint
from opserve.errors import Unavailable

T = TypeVar("T")

_MOST_IDLE = 2
_POLL_SECONDS = 0.05
# A process that takes this much longer than its CPU time allows is frozen, and not merely waiting for a core.
_PATIENCE_SECONDS = 10


class Refused(Exception):
    """The program raised an error, or went past a limit. The text says which."""


class _Lost(Exception):
    """The process has ended or is frozen."""


class Sandbox:
    """Processes that run a Python file's `answer`. Any thread may ask, and each has a process to itself meanwhile."""

    def __init__(self, program: Path, seconds: float, max_bytes: int) -> None:
        """Each answer may take so many seconds of CPU time, and each process so much address space."""
        host = Path(__file__).with_name("host.py")
        self._command = [sys.executable, "-P", *map(str, (host, program, seconds, max_bytes))]
        self._seconds, self._max_bytes = seconds, max_bytes
        self._idle: deque[_Process] = deque()

    def ask(self, *arguments: Any) -> Any:
        """`answer(*arguments)`, all as JSON. If the current context is cancelled meanwhile, the process is killed."""
        question = json.dumps(arguments).encode() + b"\n"
        with suppress(IndexError, _Lost):  # an idle process may have been killed or frozen from outside
            return self._ask(self._idle.pop(), question)
        try:
            return self._ask(_Process(self._command), question)
        except _Lost:
            raise Unavailable("a helper process of the server has failed") from None

    def _ask(self, process: "_Process", question: bytes) -> Any:
        try:
            reply = json.loads(process.exchange(question, self._seconds + _PATIENCE_SECONDS))
        except BaseException as error:
            code = process.close()
            if isinstance(error, _Lost) and code == -signal.SIGPROF:
                raise Refused(f"it ran for over {self._seconds:g} s") from None
            if isinstance(error, _Lost) and code in (-signal.SIGABRT, -signal.SIGSEGV):  # as native code runs out
                raise Refused(f"it needs over {self._max_bytes:,} bytes of memory") from None
            raise
        if len(self._idle) < _MOST_IDLE:
            self._idle.append(process)
        else:
            process.close()
        if "error" in reply:
            raise Refused(reply["error"])
        return reply["answer"]

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()


class _Process:
    """It ends when its input does, so it never outlives the server, and Ctrl-C need not reach it."""

    def __init__(self, command: list[str]) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_POLL_SECONDS)
        with theirs:
            end = theirs.fileno()
            self._process = subprocess.Popen(
                command, stdin=end, stdout=end, stderr=subprocess.DEVNULL, start_new_session=True
            )

    def exchange(self, question: bytes, seconds: float) -> bytearray:
        unsent, reply, deadline = memoryview(question), bytearray(), monotonic() + seconds
        while unsent:
            unsent = unsent[_patiently(self._socket.send, unsent, deadline) :]
        while not reply.endswith(b"\n"):
            reply += _patiently(self._socket.recv, 1 << 16, deadline)
        return reply

    def close(self) -> int:
        self._process.kill()
        self._socket.close()
        return self._process.wait()


def _patiently(transfer: Callable[[Any], T], argument: Any, deadline: float) -> T:
    while monotonic() < deadline:
        try:
            if moved := transfer(argument):
                return moved
            break
        except TimeoutError:
            checkpoint()
        except OSError:
            break
    raise _Lost
