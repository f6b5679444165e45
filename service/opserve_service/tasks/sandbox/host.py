"""A sandbox's process. It calls a program's `answer` for each line of JSON, and imports nothing of the server's."""

import json
import resource
import runpy
import signal
import sys
from contextlib import suppress


def main(program: str, seconds: float, max_bytes: int) -> None:
    answer = runpy.run_path(program)["answer"]
    with suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # it counts CPU time, and its signal ends the process
        try:
            reply = json.dumps({"answer": answer(*json.loads(line))})
        except MemoryError:
            reply = json.dumps({"error": f"it needs over {max_bytes:,} bytes of memory"})
        except Exception as error:
            reply = json.dumps({"error": str(error)[:500].encode("unicode_escape").decode()})
        print(reply, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]))
