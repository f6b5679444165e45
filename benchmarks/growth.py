"""opserve against itself: whether time grows as the work does, and what a length never seen before costs."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import opserve
from opserve_engine import Engine

from . import libraries
from .kernels import Attention, Kernel, LayerNorm, Matmul
from .model import minilm_path, tokens

# A usual size, one ten times as long on an axis, and how many times the work that is.
TENFOLD: list[tuple[Kernel, Kernel, int]] = [
    (Attention((8, 12, 128, 64), 1), Attention((80, 12, 128, 64), 1), 10),
    (Attention((1, 2, 512, 64), 1), Attention((1, 2, 5120, 64), 1), 100),
    (Attention((1, 1, 2048, 64), 1, "causal"), Attention((1, 1, 20480, 64), 1, "causal"), 100),
    (Attention((1, 2, 512, 64), 1, backward=True), Attention((1, 2, 5120, 64), 1, backward=True), 100),
    (LayerNorm((4096, 768), 1), LayerNorm((40960, 768), 1), 10),
    (LayerNorm((4096, 768), 1), LayerNorm((4096, 7680), 1), 10),
    (Matmul((1024, 32, 32, 32), 1), Matmul((10240, 32, 32, 32), 1), 10),
    (Matmul((1, 1024, 768, 3072), 1), Matmul((1, 10240, 768, 3072), 1), 10),
    (Matmul((1, 1024, 768, 3072), 1), Matmul((1, 1024, 7680, 3072), 1), 10),
]


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def tenfold(threads: int, rounds: int) -> Iterator[list[str]]:
    for usual, large, work in TENFOLD:
        [small], [big] = (libraries.opserve(kernel, kernel.inputs(), threads) for kernel in (usual, large))
        small(), big()
        ratios = [_seconds(big) / statistics.median(_seconds(small) for _ in range(9)) for _ in range(rounds)]
        yield [usual.name, ",".join(map(str, large.shape)), f"{work}×", f"{statistics.median(ratios):.1f}×"]


def new_length_seconds(threads: int) -> float:
    """What MiniLM's first call at a length takes beyond a repeat: the median over lengths 9 to 72."""
    engine = Engine(threads=threads)
    graph = engine.compile(opserve.from_onnx(minilm_path()).to_dict())
    engine.run(graph, tokens([8]))
    calls = (partial(engine.run, graph, tokens([length])) for length in range(9, 73))
    return statistics.median(_seconds(call) - _seconds(call) for call in calls)
