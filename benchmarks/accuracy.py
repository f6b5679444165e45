"""What each format of weights reads for a token, and how far its next token is from that of float32."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

import opserve
from opserve.text import TextConfig
from opserve_engine import Engine
from opserve_engine.compiler.measuring import Sample
from opserve_engine.generation import Chunk, Decoder
from opserve_service.tasks.sample import sample_calls
from opserve_service.tasks.tokenizer import Tokenizer

from . import gguf_files
from .checkpoints import Checkpoint
from .harness import in_own_process
from .prepared import prepared
from .prompts import PROSE_AND_CODE

COLUMNS = ["Weights", "MB read for a token", "Mean KL divergence"]
TEXTS = PROSE_AND_CODE[:8]
# Position 0 alone is off by 2 or more in every 4-bit format, and would swamp the mean.
SKIPPED_POSITIONS = 8
_LEAST_CONTEXT = 1024  # of any model that is measured
_TEXTS_KEY = hashlib.sha256(repr((TEXTS, SKIPPED_POSITIONS)).encode()).hexdigest()[:8]


def of_each_format(
    model: Checkpoint, precisions: Sequence[str], files: Mapping[str, Path], threads: int
) -> Iterator[list[str]]:
    """opserve's precisions are measured as they really run. A GGUF file's weights run in opserve's float32, which
    spares them llama.cpp's rounding of activations. Each has its own process, since float32 takes much memory."""
    write_exact = partial(in_own_process, _write_exact, model, threads)
    exact = prepared(f"{model.key}/float32-{_TEXTS_KEY}.npy", write_exact)
    for precision in precisions:
        yield _cells(f"opserve, {precision}", *in_own_process(_of_precision, model, precision, exact, threads))
    for format, file in files.items():
        write = partial(in_own_process, _write_divergence_of_gguf, model, file, exact, threads)
        divergence = json.loads(prepared(f"{model.key}/{format}-{_TEXTS_KEY}.json", write).read_text())
        yield _cells(f"llama.cpp, {format}", gguf_files.bytes_for_a_token(file), divergence)


def _cells(name: str, nbytes: int, divergence: float) -> list[str]:
    return [name, f"{nbytes / 1e6:,.0f}", f"{divergence:.3g}"]


def _write_exact(model: Checkpoint, threads: int, file: Path) -> None:
    np.save(file, _log_probabilities(model, _decoder(_graph(model), "float32", threads)))


def _of_precision(model: Checkpoint, precision: str, exact: Path, threads: int) -> tuple[int, float]:
    sample = sample_calls(TextConfig("generate", "", _LEAST_CONTEXT), Tokenizer(model.tokenizer))
    decoder = _decoder(_graph(model), precision, threads, sample)
    return _bytes_for_a_token(decoder), _mean_divergence(model, decoder, exact)


def _write_divergence_of_gguf(model: Checkpoint, gguf: Path, exact: Path, threads: int, file: Path) -> None:
    graph = _graph(model)
    with TemporaryDirectory() as scratch:  # mapped, so that only the engine's packed copy has to stay in memory
        for name, weight in gguf_files.dequantised(gguf, model, graph["constants"]):
            np.save(stored := Path(scratch, f"{name}.npy"), weight)
            graph["constants"][name] = np.asarray(np.load(stored, mmap_mode="r"))
        file.write_text(json.dumps(_mean_divergence(model, _decoder(graph, "float32", threads), exact)))


def _graph(model: Checkpoint) -> dict[str, Any]:
    return {key: part for key, part in opserve.from_pretrained(model.folder).to_dict().items() if key != "text"}


def _decoder(graph: Mapping[str, Any], precision: str, threads: int, sample: Sample = ()) -> Decoder:
    return Decoder(Engine(threads=threads).compile(graph, precision=precision, sample=sample))


def _bytes_for_a_token(decoder: Decoder) -> int:
    """Tables that are only looked up in are left out."""
    stages = decoder._program.stages
    looked_up, read_whole = (
        {value.key for stage in stages if (stage.op == "gather") == gathers for value in stage.node.inputs if value}
        for gathers in (True, False)
    )
    return sum(nbytes for key, nbytes in decoder.weights().items() if key not in looked_up - read_whole)


def _log_probabilities(model: Checkpoint, decoder: Decoder) -> NDArray[np.float32]:
    """Of the next token, at each position that counts."""
    rows = []
    for text in TEXTS:
        ids = model.tokenizer.encode(text).ids
        pages = range(-(-len(ids) // decoder.page_tokens) * len(decoder.kinds))
        chunks = [Chunk([token], at, pages, logits=at >= SKIPPED_POSITIONS) for at, token in enumerate(ids)]
        logits = decoder.step(decoder.cache(len(pages)), chunks)
        shifted = logits - logits.max(1, keepdims=True)
        rows.append(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)))
    return np.concatenate(rows)


def _mean_divergence(model: Checkpoint, decoder: Decoder, exact: Path) -> float:
    pairs = zip(np.load(exact, mmap_mode="r"), _log_probabilities(model, decoder), strict=True)
    return float(np.mean([np.exp(expected, dtype=float) @ (expected - found) for expected, found in pairs]))
