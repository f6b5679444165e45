"""The sandbox's program. It imports `translation` as a package of its own, so that the server is not loaded."""

import sys
from importlib import import_module
from pathlib import Path

sys.path.append(str(Path(__file__).parent))
sys.setrecursionlimit(20_000)  # for a long chain of $ref
answer = import_module("translation.answers").answer
