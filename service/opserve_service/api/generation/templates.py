"""A model's chat template, which is somebody else's program and so runs in a process of its own."""

import json
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from opserve.errors import Invalid, Unavailable

_MAX_SECONDS = 2
_MAX_BYTES = 512 << 20
# A template may write twice what it is given, and this much more.
_SPARE_CHARS = 1 << 18


class ChatTemplate:
    """Only one thread at a time may use it."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._process: subprocess.Popen[bytes] | None = None

    def render(self, variables: dict[str, Any], given_chars: int) -> str:
        if self._process is None or self._process.poll() is not None:
            self._start()
        answer = self._send([variables, 2 * given_chars + _SPARE_CHARS])
        match json.loads(answer) if answer.endswith(b"\n") else self.close():
            case {"text": str(text)}:
                return text
            case {"error": reason}:
                raise Invalid(f"the model's chat template failed: {reason}", "messages")
            case code if code == -signal.SIGPROF:
                raise Invalid(f"the model's chat template failed: it ran for over {_MAX_SECONDS} s", "messages")
            case code:
                raise Unavailable(f"the process that renders the model's chat template ended with the code {code}")

    def _start(self) -> None:
        """The process ends when its input does, so it never outlives the server, and Ctrl-C need not reach it."""
        self.close()
        command = [sys.executable, "-P", str(Path(__file__).with_name("sandbox.py"))]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True
        )
        self._write([self._source, _MAX_SECONDS, _MAX_BYTES])

    def _write(self, document: Any) -> None:
        assert self._process and self._process.stdin
        with suppress(BrokenPipeError):  # it has ended, which the next read shows
            self._process.stdin.write(json.dumps(document).encode() + b"\n")
            self._process.stdin.flush()

    def _send(self, document: Any) -> bytes:
        assert self._process and self._process.stdout
        self._write(document)
        return self._process.stdout.readline()

    def close(self) -> int | None:
        """The exit code of the process, if there was one."""
        process, self._process = self._process, None
        if process is None:
            return None
        process.kill()
        process.communicate()
        return process.returncode
