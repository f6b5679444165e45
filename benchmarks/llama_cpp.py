"""llama.cpp's server as a peer.

Build it on the machine that is measured: packaged builds leave out most of a processor's instructions.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from .servers import KEY, Running, server

NGRAM_SIMPLE = ["--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", "3", "--spec-ngram-simple-size-m", "6"]


def settings_to_try(slots: int) -> list[list[str]]:
    """Each is faster for some work or processor, and slower for another."""
    caches = ["--no-kv-unified", "--kv-unified"] if slots > 1 else ["--no-kv-unified"]
    return [["--flash-attn", flash, cache] for flash in ("on", "off") for cache in caches]


def llama_server(
    program: str, model: Path, threads: int, slots: int, context: int, settings: Sequence[str]
) -> AbstractContextManager[Running]:
    """It is spared the copy that it would otherwise keep of every prompt."""
    sizes = {"--threads": threads, "--parallel": slots, "--ctx-size": slots * context, "--cache-ram": 0}
    flags = [word for name, size in sizes.items() for word in (name, str(size))]
    flags += ["--model", str(model), "--offline", "--host", "127.0.0.1", "--api-key", KEY, *settings]
    return server(flags, program, health="/health")
