"""The sandbox's program. It imports `decoding` as a package of its own, so that the server is not loaded."""

import os
import sys
from importlib import import_module
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # each of NumPy's threads would take address space
sys.path.append(str(Path(__file__).parent))
pieces = import_module("decoding").pieces
