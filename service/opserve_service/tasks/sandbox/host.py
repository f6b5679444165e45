"""A sandbox's process. It calls a program's `answer` for each line of JSON, and imports nothing of the server's.

A line that comes with an open file calls `pieces` instead, and each `null` after it asks for the next piece. A reply is
a line of JSON, and then as many bytes as that says.
"""

import json
import resource
import runpy
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any


def _pieces(pieces: Callable[..., Iterator[Any]], descriptor: int, arguments: list[Any]) -> Iterator[Any]:
    with open(descriptor, "rb", buffering=0) as file:
        yield from pieces(file, *arguments)


def main(path: str, seconds: float, max_bytes: int) -> None:
    program = runpy.run_path(path)
    with suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    server = socket.socket(fileno=sys.stdin.fileno())
    pieces: Iterator[Any] = iter(())
    while True:
        first, files, _, _ = socket.recv_fds(server, 1, 1)
        if not first:
            return
        line, data = first + sys.stdin.buffer.readline(), b""
        signal.setitimer(signal.ITIMER_PROF, seconds)  # it counts CPU time, and its signal ends the process
        try:
            arguments = json.loads(line)
            if files:
                pieces = _pieces(program["pieces"], files[0], arguments)
            answer = next(pieces, None) if files or arguments is None else program["answer"](*arguments)
            if isinstance(answer, bytes):
                data = answer
            reply = json.dumps({"bytes": len(data)} if data else {"answer": answer})
        except MemoryError:
            reply = json.dumps({"error": f"it needs over {max_bytes:,} bytes of memory"})
        except Exception as error:
            reply = json.dumps({"error": str(error)[:500].encode("unicode_escape").decode()})
        server.sendall(b"%b\n%b" % (reply.encode(), data))


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]))
