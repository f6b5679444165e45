"""The server's side of a sandbox: it starts the processes, asks them, and replaces those that fail."""

import json
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from time import monotonic
from typing import IO, Any, TypeVar

from opserve.context import checkpoint
from opserve.errors import Unavailable

T = TypeVar("T")

_READ_BYTES = 1 << 16
_CRASHES = (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
_POLL_SECONDS = 0.05
# A process that takes this much longer than its CPU time allows is frozen, and not merely waiting for a core.
_PATIENCE_SECONDS = 10


class Refused(Exception):
    """The program raised an error, or went past a limit. The text says which."""


class _Lost(Exception):
    """The process has ended or is frozen."""


class Sandbox:
    """Processes that run a Python file. Any thread may ask, and each has a process to itself meanwhile."""

    def __init__(self, program: Path, seconds: float, max_bytes: int, most_idle: int = 2) -> None:
        """Each answer or piece may take so many seconds of CPU time, and each process so much address space."""
        host = Path(__file__).with_name("host.py")
        self._command = [sys.executable, "-P", *map(str, (host, program, seconds, max_bytes))]
        self._seconds, self._max_bytes, self._most_idle = seconds, max_bytes, most_idle
        self._idle: deque[_Process] = deque()

    def ask(self, *arguments: Any) -> Any:
        """`answer(*arguments)`, all as JSON. If the current context is cancelled meanwhile, the process is killed."""
        process, answer = self._begin(arguments)
        self._keep(process)
        return answer

    def pieces(self, file: IO[bytes], *arguments: Any) -> Generator[Any, None, None]:
        """What `pieces(file, *arguments)` yields: bytes, or JSON but null. Each is made only when it is asked for.

        The process is taken until the last piece, and is killed if this is closed before that.
        """
        process, piece = self._begin(arguments, file)
        while piece is not None:
            try:
                yield piece
            except GeneratorExit:
                process.close()
                raise
            with _or_unavailable():
                piece = self._ask(process, None)
        self._keep(process)

    def _begin(self, arguments: tuple[Any, ...], file: IO[bytes] | None = None) -> tuple["_Process", Any]:
        with suppress(IndexError, _Lost):  # an idle process may have been killed or frozen from outside
            process = self._idle.pop()
            return process, self._ask(process, arguments, file)
        with _or_unavailable():
            process = _Process(self._command)
            return process, self._ask(process, arguments, file)

    def _ask(self, process: "_Process", question: Any, file: IO[bytes] | None = None) -> Any:
        """If this raises, the process is no longer the caller's."""
        try:
            reply = process.exchange(question, file, self._seconds + _PATIENCE_SECONDS)
        except BaseException as error:
            code = process.close()
            if isinstance(error, _Lost) and code == -signal.SIGPROF:
                raise Refused(f"it ran for over {self._seconds:g} s") from None
            if isinstance(error, _Lost) and -code in _CRASHES:  # which is also how native code runs out of memory
                raise Refused(f"it crashed, or needs over {self._max_bytes:,} bytes of memory") from None
            raise
        if "error" in reply:
            self._keep(process)
            raise Refused(reply["error"])
        return reply["answer"]

    def _keep(self, process: "_Process") -> None:
        if len(self._idle) < self._most_idle:
            self._idle.append(process)
        else:
            process.close()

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

    def exchange(self, question: Any, file: IO[bytes] | None, seconds: float) -> dict[str, Any]:
        unsent, deadline = memoryview(json.dumps(question).encode() + b"\n"), monotonic() + seconds
        if file:
            attach = partial(socket.send_fds, self._socket, fds=[file.fileno()])
            unsent = unsent[_patiently(attach, [unsent], deadline) :]
        while unsent:
            unsent = unsent[_patiently(self._socket.send, unsent, deadline) :]
        received = bytearray()
        while b"\n" not in received[-_READ_BYTES:]:
            received += _patiently(self._socket.recv, _READ_BYTES, deadline)
        line, _, data = received.partition(b"\n")
        reply: dict[str, Any] = json.loads(line)
        while len(data) < reply.get("bytes", 0):
            data += _patiently(self._socket.recv, _READ_BYTES, deadline)
        return {"answer": data} if data else reply

    def close(self) -> int:
        self._process.kill()
        self._socket.close()
        return self._process.wait()


@contextmanager
def _or_unavailable() -> Iterator[None]:
    try:
        yield
    except _Lost:
        raise Unavailable("a helper process of the server has failed") from None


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
