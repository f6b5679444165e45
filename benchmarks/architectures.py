"""Architectures whose weights cannot be had, against the machine's ceilings and against llama.cpp.

A stream is set against the read bandwidth, for the bytes that a token needs. A prompt is set against the rate of one
large product in the same format. Both ceilings drift, so they are measured in each turn.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any, NamedTuple

import gguf
import numpy as np

from opserve_engine import Engine

from . import llama_cpp
from .checkpoints import SMOLLM2_135M
from .harness import REST_SECONDS
from .hybrids import HYBRIDS
from .mixtures import MIXTURES
from .prompts import Passages
from .random_models import RandomModel
from .report import figure
from .servers import opserve_server
from .streams import caller_of

MODELS = [*HYBRIDS, *MIXTURES]
COLUMNS = [
    *("Model", "MB a token", "One stream", "Of bandwidth (GB/s)", "llama.cpp", "Ratio"),
    *("A prompt of 600", "Of ceiling (GOP/s)", "llama.cpp", "Ratio"),
]
BANDWIDTH_TARGET, CEILING_TARGET, PEER_TARGET = 0.8, 0.5, 1
STREAM_TOKENS, CONTEXT = 32, 768
# The first turn fills it, as use soon does any cache. Until then each recurrent state that is kept takes fresh memory.
CACHE_BYTES = 160 << 20
_PROBED_BYTES, _SIDE = 1 << 30, 2048


class Format(NamedTuple):
    name: str
    precision: str | None  # which opserve makes of the BF16 file. Without one, it serves llama.cpp's
    peers_file: str
    bytes_a_weight: float


FORMATS = [
    Format("int8", "int8", "Q8_0", 66 / 64),
    Format("int4", "int4", "Q4_0", 34 / 64),
    Format("Q8_0", None, "Q8_0", 34 / 32),
    Format("Q4_0", None, "Q4_0", 18 / 32),
]


def _best_rate(amount: float, work: Callable[[], object]) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return amount / min(seconds() for _ in range(3))


class Ceilings:
    def __init__(self, threads: int, format: Format) -> None:
        self._engine = Engine(threads=threads)
        self._parts = np.array_split(np.ones(_PROBED_BYTES // 4, np.int32), threads)
        x = np.random.default_rng(0).standard_normal((_SIDE, _SIDE), np.float32)
        self._rows = {"x": x[:512]}
        nodes: list[Any] = [
            {"op": "matmul", "inputs": {"a": "x", "b": "w"}, "attrs": {"transpose_b": True}, "outputs": ["y"]}
        ]
        constants: dict[str, Any] = {"w": x}
        if not format.precision:
            constants, attrs = {"blocks": gguf.quantize(x, gguf.GGMLQuantizationType[format.name])}, format.name.lower()
            nodes[:0] = [
                {"op": "dequantize_blocks", "inputs": {"x": "blocks"}, "attrs": {"format": attrs}, "outputs": ["w"]}
            ]
        inputs = {"x": {"dtype": "float32", "shape": ["rows", _SIDE]}}
        graph = {"inputs": inputs, "constants": constants, "nodes": nodes, "outputs": ["y"]}
        self._product = self._engine.compile(graph, precision=format.precision, sample=[self._rows])

    def bytes_a_second(self) -> float:
        with ThreadPoolExecutor(len(self._parts)) as pool:
            return _best_rate(_PROBED_BYTES, lambda: list(pool.map(np.max, self._parts)))

    def operations_a_second(self) -> float:
        return _best_rate(2 * self._rows["x"].size * _SIDE, self._engine.bind(self._product, self._rows).run)


async def _take_turns(
    urls: dict[str, str], passages: Passages, ceilings: Ceilings, turns: int, rates: dict[str, list[float]]
) -> None:
    """Adds each server's tokens a second to `rates`, and the ceilings beside opserve's."""
    for turn in range(turns + 1):
        for name, url in urls.items():
            caller = caller_of(url, passages)
            async with caller.client:
                await asyncio.sleep(REST_SECONDS)
                prompt, stream = await caller.prompt(), await caller.one_stream(STREAM_TOKENS)
            found = {f"{name} prompt": 1000 / prompt.ms_a_token, f"{name} stream": 1000 / stream.ms_a_token}
            if name == "opserve":
                found |= {"bandwidth": ceilings.bytes_a_second(), "ceiling": ceilings.operations_a_second()}
            for key, rate in found.items() if turn else ():  # the first turn brings the weights into memory
                rates[key].append(rate)


def _measure(model: RandomModel, format: Format, threads: int, turns: int, llama_server: str | None) -> list[str]:
    flags = ["--model", f"model={model.file('BF16' if format.precision else format.name)}", "--max-draft-tokens", "0"]
    flags += ["--kv-cache-bytes", str(CACHE_BYTES)]
    flags += ["--precision", format.precision] if format.precision else []
    rates: dict[str, list[float]] = defaultdict(list)
    ceilings, passages = Ceilings(threads, format), Passages(SMOLLM2_135M.tokenizer)
    with opserve_server(threads, *flags) as ours:
        for settings in llama_cpp.settings_to_try(1) if llama_server else ():
            file = model.file(format.peers_file)
            with llama_cpp.llama_server(str(llama_server), file, threads, 1, CONTEXT, settings) as theirs:
                urls = {"opserve": ours.url, f"llama.cpp {settings}": theirs.url}
                asyncio.run(_take_turns(urls, passages, ceilings, -(-turns // 2), rates))
        if not llama_server:
            asyncio.run(_take_turns({"opserve": ours.url}, passages, ceilings, turns, rates))
    nbytes, flops = model.bytes_for_a_token(format.bytes_a_weight), model.flops_for_a_prompt_token()
    stream = _cells(rates, "stream", nbytes, "bandwidth", BANDWIDTH_TARGET)
    return [figure(nbytes / 1e6), *stream, *_cells(rates, "prompt", flops, "ceiling", CEILING_TARGET)]


def _cells(rates: dict[str, list[float]], work: str, for_a_token: float, limit: str, target: float) -> list[str]:
    """llama.cpp's figure is that of its best settings."""
    ours, tops = rates[f"opserve {work}"], rates[limit]
    rate, share = median(ours), median(x * for_a_token / top for x, top in zip(ours, tops, strict=True))
    cells = [figure(rate), f"{share:.0%} ({figure(median(tops) / 1e9)}){', short' * (share < target)}"]
    peers = [median(each) for key, each in rates.items() if key.startswith("llama.cpp") and key.endswith(work)]
    if not peers:
        return [*cells, "", ""]
    return [*cells, figure(max(peers)), f"{rate / max(peers):.2f}×{', short' * (rate < PEER_TARGET * max(peers))}"]


def of_each_model(
    is_chosen: Callable[[str], object], threads: int, turns: int, llama_server: str | None
) -> Iterator[list[str]]:
    for model in MODELS:
        for format in FORMATS:
            if is_chosen(name := f"{model.name}, {format.name}"):
                yield [name, *_measure(model, format, threads, turns, llama_server)]
