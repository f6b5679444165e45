"""Llamas of random weights, on Linux: how loading, memory and speed grow from SmolLM2 to a billion weights in int8,
and that eight billion are quantised to int4 and served in 8 GB."""

import asyncio
import json
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import httpx
import ml_dtypes
import numpy as np
import safetensors.numpy

from .checkpoints import SMOLLM2_135M
from .prompts import Passages
from .report import figure
from .servers import opserve_server, server
from .streams import STREAMS, caller_of

COLUMNS = ["Figure", "SmolLM2, 135M", "Random, 1.07B", "Growth"]
COLUMNS_8B = ["Figure", "First start", "Restart"]
SMALL_MACHINE_BYTES = 8 * 10**9


class Shape(NamedTuple):
    """In the words of config.json."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int
    tie_word_embeddings: bool


LLAMA_1B = Shape(2048, 8192, 16, 32, 8, 49_152, True)  # Llama 3.2 1B, with SmolLM2's vocabulary
LLAMA_8B = Shape(4096, 14_336, 32, 32, 8, 128_256, False)  # Llama 3 8B


def write_large_model(folder: Path, shape: Shape) -> Path:
    """In bfloat16, with a shard for each layer, and SmolLM2's tokenizer.

    Each matrix is another window on one pool of random numbers, which is much quicker than drawing them all. The
    matrices are small beside the embeddings, or the model would be so chaotic that int4 kept it in int8.
    """
    width, inner, layers, heads, key_heads, vocabulary, is_tied = shape
    pool = 0.01 * np.random.default_rng(0).standard_normal(1 << 24, np.float32)
    pool = np.resize(pool.astype(ml_dtypes.bfloat16)[:-3], vocabulary * width + 8 * layers)  # so no two rows are alike
    starts, norm = iter(range(8 * layers)), np.ones(width, pool.dtype)

    def matrix(rows: int, columns: int = width) -> np.ndarray:
        return pool[next(starts) :][: rows * columns].reshape(rows, columns)

    def shards() -> Iterator[dict[str, np.ndarray]]:
        yield {"model.embed_tokens": matrix(vocabulary) * pool.dtype.type(1 if is_tied else 64), "model.norm": norm}
        keys = width // heads * key_heads
        for index in range(layers):
            layer = {f"self_attn.{x}_proj": matrix(keys if x in "kv" else width) for x in "qkvo"}
            layer |= {
                "mlp.gate_proj": matrix(inner),
                "mlp.up_proj": matrix(inner),
                "mlp.down_proj": matrix(width, inner),
            }
            layer |= {"input_layernorm": norm, "post_attention_layernorm": norm}
            yield {f"model.layers.{index}.{name}": weight for name, weight in layer.items()}
        if not is_tied:
            yield {"lm_head": matrix(vocabulary)}

    folder.mkdir()
    small = SMOLLM2_135M.folder
    places: dict[str, str] = {}
    for name in ("generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(small / name, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((small / "config.json").read_bytes()) | shape._asdict()))
    for number, shard in enumerate(shards(), 1):
        weights, file = {f"{name}.weight": weight for name, weight in shard.items()}, f"model-{number:05}.safetensors"
        safetensors.numpy.save_file(weights, folder / file)
        places |= dict.fromkeys(weights, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def _checkpoint_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def _megabytes(supervisor: int, field: str) -> float:
    [child] = Path(f"/proc/{supervisor}/task/{supervisor}/children").read_text().split()
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{child}/status").read_text())[0]) * 1024 / 1e6


async def _measure(folder: Path, threads: int) -> dict[str, float]:
    figures = {"Checkpoint, MB": _checkpoint_bytes(folder) / 1e6}
    passages = Passages(SMOLLM2_135M.tokenizer)
    with TemporaryDirectory() as store:
        flags = ["--model", f"model={folder}", "--precision", "int8", "--data-dir", store]
        flags += ["--max-draft-tokens", "0"]  # random weights repeat themselves, which speculation would turn to speed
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
        folders = [SMOLLM2_135M.folder, write_large_model(Path(scratch, "large"), LLAMA_1B)]
        small, large = (asyncio.run(_measure(folder, threads)) for folder in folders)
    for name in small:
        yield [name, figure(small[name]), figure(large[name]), f"{large[name] / small[name]:.1f}×"]


@contextmanager
def _memory_cgroup(limit: int) -> Iterator[Path | None]:
    """A new one inside this process's own. None where that is not allowed."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = {controller: group.lstrip("/") for _, controller, group in lines}
    controller, limit_file = ("memory", "memory.limit_in_bytes") if "memory" in own else ("", "memory.max")
    group, is_limited = Path("/sys/fs/cgroup", controller, own[controller], f"opserve-{os.getpid()}"), False
    with suppress(OSError):
        group.mkdir()
        is_limited = bool((group / limit_file).write_text(str(limit)))
    try:
        yield group if is_limited else None
    finally:
        while group.exists() and (group / "cgroup.procs").read_text():
            time.sleep(0.1)
        with suppress(OSError):
            group.rmdir()


def _uncache(folder: Path) -> None:
    """Cached pages count against the cgroup that read or wrote them first, and would be free to the server."""
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _start_and_chat(folder: Path, threads: int, cgroup: Path | None) -> dict[str, float]:
    log, members = folder.with_name("server.log"), cgroup / "cgroup.procs" if cgroup else os.devnull
    joining = ["-c", 'echo $$ > "$0" && log=$1 && shift && exec "$@" >> "$log" 2>&1', str(members), str(log)]
    flags = ["--model", f"chat={folder}", "--precision", "int4", "--data-dir", str(folder.with_name("store"))]
    serving = [sys.executable, "-m", "opserve_service", "serve", "--threads", str(threads), *flags]
    began, private = time.perf_counter(), 0.0
    with (
        server([*joining, *serving], "sh") as running,
        httpx.Client(base_url=running.url, timeout=600, trust_env=False) as http,
    ):
        try:
            while not http.get("/health/ready").is_success:
                private = max(private, _megabytes(running.pid, "RssAnon"))
                time.sleep(0.25)
        except (httpx.TransportError, OSError, ValueError, IndexError):
            raise SystemExit(f"the server has ended:\n{log.read_text()[-2000:]}") from None
        figures = {"Until ready, s": time.perf_counter() - began, "Most private memory, MB": private}
        for name, tokens in {"A chat's first token, s": 1, "A chat of 16 tokens, s": 16}.items():
            chat = {"model": "chat", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": tokens}
            began = time.perf_counter()
            reply = http.post("/v1/chat/completions", json=chat).raise_for_status().json()
            figures[name] = time.perf_counter() - began
            assert reply["usage"]["completion_tokens"] == tokens
        [graph] = http.get("/v1/graphs").json()["graphs"]
        return figures | {
            "Most resident memory, MB": _megabytes(running.pid, "VmHWM"),
            "Private memory at the end, MB": _megabytes(running.pid, "RssAnon"),
            "Weights in memory, MB": graph["memory_bytes"] / 1e6,
            "Store and packed weights on disk, MB": graph["disk_bytes"] / 1e6,
        }


def on_a_small_machine(threads: int, shape: Shape = LLAMA_8B) -> Iterator[list[str]]:
    """It takes 38 GB of the temporary folder's disk."""
    with TemporaryDirectory() as scratch, _memory_cgroup(SMALL_MACHINE_BYTES) as cgroup:
        _uncache(folder := write_large_model(Path(scratch, "model"), shape))
        yield ["Checkpoint, MB", *[figure(_checkpoint_bytes(folder) / 1e6)] * 2]
        yield [
            "Limit of memory, MB",
            *[figure(SMALL_MACHINE_BYTES / 1e6) if cgroup else "none: no cgroup was allowed"] * 2,
        ]
        first, again = (_start_and_chat(folder, threads, cgroup) for _ in range(2))
    for name in first:
        yield [name, figure(first[name]), figure(again[name])]
