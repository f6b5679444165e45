"""Text in, vectors out: MiniLM behind /v1/embeddings, beside peers that tokenize and run in process."""

import json
import random
import re
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from .harness import Arrays, Library, Way, cleanup
from .libraries import onnx_session
from .model import minilm_flops, minilm_path
from .servers import KEY, opserve_server

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS, PEERS_BATCH = 256, 32
QUERY_CLIENTS, INGEST_CLIENTS, BUDGET_TOKENS = 32, 4, 1024
RATE_SECONDS, LATENCY_SECONDS = 2, 8
LOAD_COLUMNS = [
    "MiniLM",
    f"Sentences a second, {QUERY_CLIENTS} clients",
    "A query alone, ms",
    "During ingest, median",
    "99th percentile",
    f"Target: {BUDGET_TOKENS:,} tokens",
]


@cache
def _help_texts() -> list[str]:
    """The paragraphs of Python's help, without its headings and rules."""
    found = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    return sorted({text for text in found if len(text.split()) >= 20})


def paragraphs() -> list[str]:
    return random.Random(0).sample(_help_texts(), 256)


def sentences() -> list[str]:
    found = (sentence for text in _help_texts() for sentence in re.split(r"(?<=\.) ", text))
    return random.Random(0).sample([text for text in found if 6 <= len(text.split()) <= 24], 256)


@dataclass(frozen=True)
class Paragraphs:
    precision: str
    target: float
    promised_cosine: float

    @property
    def name(self) -> str:
        return f"MiniLM, 256 paragraphs, {self.precision}"

    def flops(self) -> float | None:
        lengths = (len(encoding) for encoding in _tokenizer().encode_batch_fast(paragraphs()))
        return sum(map(minilm_flops, lengths)) if self.precision == "float32" else None

    def inputs(self) -> Arrays:
        return {"texts": paragraphs()}

    def worst_cosine(self, inputs: Arrays, results: Sequence[Any]) -> float:
        found, expected = results[0].astype(float), _in_float32().astype(float)
        return float(
            ((found * expected).sum(1) / np.linalg.norm(found, axis=1) / np.linalg.norm(expected, axis=1)).min()
        )

    def error(self, inputs: Arrays, results: Sequence[Any]) -> float:
        """Only says that a library ran the right model: how well it did is shown."""
        return (1 - self.worst_cosine(inputs, results)) / 0.2


@cache
def _in_float32() -> Any:
    return _onnx_embedder(minilm_path(), 2)(paragraphs())


@cache
def _tokenizer() -> Any:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(minilm_path("tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(MAX_TOKENS)
    return tokenizer


def _onnx_embedder(file: str, threads: int) -> Any:
    session, tokenizer = onnx_session(file, threads), _tokenizer()

    def embed(texts: list[str]) -> Any:
        rows = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        sums = np.empty((len(rows), 384), np.float32)
        for start in range(0, len(rows), PEERS_BATCH):
            batch = order[start : start + PEERS_BATCH]
            ids = np.array([rows[index] + [0] * (len(rows[batch[0]]) - len(rows[index])) for index in batch])
            mask = (ids != 0).astype(np.int64)
            [hidden] = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
            sums[batch] = (mask[:, None].astype(np.float32) @ hidden)[:, 0]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    return embed


def onnx_runtime(work: Paragraphs, inputs: Arrays, threads: int) -> Sequence[Way]:
    file = minilm_path("onnx/model_quantized.onnx") if work.precision == "int8" else minilm_path()
    embed = _onnx_embedder(file, threads)
    return [lambda: [embed(inputs["texts"])]]


def sentence_transformers(work: Paragraphs, inputs: Arrays, threads: int) -> Sequence[Way]:
    if work.precision == "int8":
        return []
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    model = SentenceTransformer(MODEL, device="cpu")
    return [lambda: [model.encode(inputs["texts"], batch_size=PEERS_BATCH)]]


@cache
def _server(threads: int) -> str:
    return cleanup.enter_context(opserve_server(threads)).url


def _served(url: str, precision: str) -> Any:
    """OpenAI's client, for a server whose only model is now in this precision."""
    import openai

    import opserve

    with opserve.Client(url, api_key=KEY) as client:
        client.register("minilm", opserve.from_pretrained(f"hf://{MODEL}"), precision=precision)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0).embeddings


def through_openais_client(work: Paragraphs, inputs: Arrays, threads: int) -> Sequence[Way]:
    embeddings = _served(_server(threads), work.precision)
    return [lambda: [[entry.embedding for entry in embeddings.create(model="minilm", input=inputs["texts"]).data]]]


WORKLOADS = [Paragraphs("float32", 1.8, 0.999999), Paragraphs("int16", 2.6, 0.99999), Paragraphs("int8", 1.8, 0.998)]
LIBRARIES: Mapping[str, Library] = {
    "opserve": through_openais_client,
    "sentence-transformers": sentence_transformers,
    "ONNX Runtime": onnx_runtime,
}


@contextmanager
def _load(url: str, inputs: Sequence[str | list[str]], clients: int, seconds: int) -> Iterator["subprocess.Popen[str]"]:
    """wrk posts these inputs in turn, and takes far less of the cores than so many Python clients would."""
    with tempfile.TemporaryDirectory() as folder:
        bodies = [Path(folder, f"{index}.json") for index in range(len(inputs))]
        for body, texts in zip(bodies, inputs, strict=True):
            body.write_text(json.dumps({"model": "minilm", "input": texts, "encoding_format": "base64"}))
        flags = ["-t1", f"-c{clients}", f"-d{seconds}s", "--timeout=60s", f"--header=Authorization: Bearer {KEY}"]
        script = Path(__file__).with_name("post.lua")
        command = ["wrk", *flags, f"--script={script}", f"{url}/v1/embeddings", "--", *map(str, bodies)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as wrk:
            try:
                yield wrk
            finally:
                wrk.send_signal(signal.SIGINT)


def _rate_and_latency(url: str, precision: str) -> list[str]:
    embeddings, queries = _served(url, precision), sentences()

    def compute_ms_a_token() -> float:
        reply = embeddings.with_raw_response.create(model="minilm", input=paragraphs())
        return float(reply.headers["server-timing"].rpartition("=")[2]) / int(reply.parse().usage.total_tokens)

    def query_ms(text: str) -> float:
        start = time.perf_counter()
        embeddings.create(model="minilm", input=text)
        return 1000 * (time.perf_counter() - start)

    allowed = BUDGET_TOKENS * statistics.median(compute_ms_a_token() for _ in range(3))
    idle = statistics.median(map(query_ms, queries[:50]))
    with _load(url, queries, QUERY_CLIENTS, RATE_SECONDS) as wrk:
        answered, microseconds = map(int, wrk.communicate()[0].split()[-2:])
    draw, times = random.Random(0), []
    with _load(url, [paragraphs()], INGEST_CLIENTS, 2 * LATENCY_SECONDS):
        end = time.perf_counter() + LATENCY_SECONDS
        while time.perf_counter() < end:
            time.sleep(draw.uniform(0, allowed / 2000))  # so that queries come at any point of a batch
            times.append(query_ms(draw.choice(queries)))
    median, slowest = np.percentile(times, [50, 99])
    verdict = f"{allowed:.1f}{'' if slowest <= allowed else ', short'}"
    return [
        precision,
        f"{answered / microseconds * 1e6:,.0f}",
        f"{idle:.1f}",
        f"{median:.1f}",
        f"{slowest:.1f}",
        verdict,
    ]


def under_load(threads: int, precisions: Sequence[str]) -> Iterator[list[str]]:
    with opserve_server(threads) as running:
        for precision in precisions:
            yield _rate_and_latency(running.url, precision)
