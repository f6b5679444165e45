"""How loading, memory and speed grow from SmolLM2 to a Llama of a billion random weights, both in int8. On Linux."""

import asyncio
import json
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import ml_dtypes
import numpy as np
import safetensors.numpy

from .checkpoints import SMOLLM2_135M
from .prompts import Passages
from .report import figure
from .servers import opserve_server
from .streams import STREAMS, caller_of

COLUMNS = ["Figure", "SmolLM2, 135M", "Random, 1.07B", "Growth"]
# The shape of Llama 3.2 1B, with SmolLM2's vocabulary.
WIDTH, INNER, LAYERS, HEADS, KEY_HEADS = 2048, 8192, 16, 32, 8


def write_large_model(folder: Path, small: Path) -> Path:
    """Each matrix is another window on one pool of random numbers, which is much quicker than drawing them all."""
    config = json.loads((small / "config.json").read_bytes())
    config |= {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": LAYERS}
    config |= {"num_attention_heads": HEADS, "num_key_value_heads": KEY_HEADS}
    keys = WIDTH // HEADS * KEY_HEADS
    layer = {f"self_attn.{x}_proj": (rows, WIDTH) for x, rows in zip("qkvo", (WIDTH, keys, keys, WIDTH), strict=True)}
    layer |= {"mlp.gate_proj": (INNER, WIDTH), "mlp.up_proj": (INNER, WIDTH), "mlp.down_proj": (WIDTH, INNER)}
    shapes = {f"layers.{index}.{name}": shape for index in range(LAYERS) for name, shape in layer.items()}
    shapes["embed_tokens"] = config["vocab_size"], WIDTH
    pool = np.random.default_rng(0).standard_normal(config["vocab_size"] * WIDTH + len(shapes), np.float32)
    pool = (0.02 * pool).astype(ml_dtypes.bfloat16)
    weights = {name: pool[at : at + a * b].reshape(a, b) for at, (name, (a, b)) in enumerate(shapes.items())}
    norms = [f"layers.{index}.{x}_layernorm" for index in range(LAYERS) for x in ("input", "post_attention")]
    weights |= dict.fromkeys([*norms, "norm"], np.ones(WIDTH, pool.dtype))

    folder.mkdir()
    for name in ("generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(small / name, folder)
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file({f"model.{k}.weight": x for k, x in weights.items()}, folder / "model.safetensors")
    return folder


def _megabytes(supervisor: int, field: str) -> float:
    [child] = Path(f"/proc/{supervisor}/task/{supervisor}/children").read_text().split()
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{child}/status").read_text())[0]) * 1024 / 1e6


async def _measure(folder: Path, threads: int) -> dict[str, float]:
    figures = {"Checkpoint, MB": (folder / "model.safetensors").stat().st_size / 1e6}
    passages = Passages(SMOLLM2_135M.tokenizer)
    with TemporaryDirectory() as store:
        flags = ["--model", f"model={folder}", "--precision", "int8", "--data-dir", store]
        for start in ("First start", "Restart"):
            began = time.perf_counter()
            with opserve_server(threads, *flags) as server:
                caller = caller_of(server.url, passages)
                async with caller.client:
                    await caller.complete(passages(8), 1)
                    figures[f"{start} to the first token, s"] = time.perf_counter() - began
                    if start == "Restart":
                        figures["Private memory, MB"] = _megabytes(server.pid, "RssAnon")
                        figures["Mapped files in memory, MB"] = _megabytes(server.pid, "RssFile")
                        figures["One stream, ms a token"] = (await caller.one_stream(48)).ms_a_token
                        figures["A prompt of 600 tokens, ms a token"] = (await caller.prompt()).ms_a_token
                        figures[f"{STREAMS} streams, ms a token"] = (await caller.many_streams(16)).ms_a_token
    return figures


def small_and_large(threads: int) -> Iterator[list[str]]:
    with TemporaryDirectory() as scratch:
        folders = [folder := SMOLLM2_135M.folder, write_large_model(Path(scratch, "large"), folder)]
        small, large = (asyncio.run(_measure(folder, threads)) for folder in folders)
    for name in small:
        yield [name, figure(small[name]), figure(large[name]), f"{large[name] / small[name]:.1f}×"]
