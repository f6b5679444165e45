"""Text in, vectors out: MiniLM behind /v1/embeddings, beside peers that tokenize and run in process.

The peers cut a text at the model's limit, so the server is told to as well.
"""

import json
import random
import re
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from .harness import Arrays, Library, Way, cleanup
from .libraries import onnx_session, openvino_request
from .model import minilm_flops, minilm_path, padded, tokenizer
from .servers import KEY, opserve_server
from .static_int8 import static_int8_path

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS = 256
# A peer takes the better of these. Small batches have less padding, and large ones more rows for each weight.
PEERS_BATCHES = (32, 8)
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
        lengths = (len(encoding) for encoding in tokenizer(MAX_TOKENS).encode_batch_fast(paragraphs()))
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
    return _in_onnx_runtime(minilm_path(), paragraphs(), 2)[0]()[0]


def _embedding_ways(hidden_states: Callable[[Arrays], Any], texts: list[str]) -> list[Way]:
    def embed(batch_size: int) -> list[Any]:
        rows = [encoding.ids for encoding in tokenizer(MAX_TOKENS).encode_batch_fast(texts)]
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        sums = np.empty((len(rows), 384), np.float32)
        for start in range(0, len(rows), batch_size):
            batch = order[start : start + batch_size]
            inputs = padded([rows[index] for index in batch])
            sums[batch] = (inputs["attention_mask"][:, None].astype(np.float32) @ hidden_states(inputs))[:, 0]
        return [sums / np.linalg.norm(sums, axis=1, keepdims=True)]

    return [partial(embed, size) for size in PEERS_BATCHES]


def _in_onnx_runtime(file: str, texts: list[str], threads: int) -> list[Way]:
    session = onnx_session(file, threads)
    return _embedding_ways(lambda inputs: session.run(None, inputs)[0], texts)


def _in_openvino(file: str, precision: str | None, texts: list[str], threads: int) -> list[Way]:
    request = openvino_request(file, threads, precision)
    return _embedding_ways(lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True)[0], texts)


def onnx_runtime(work: Paragraphs, inputs: Arrays, threads: int) -> Sequence[Way]:
    file = minilm_path("onnx/model_quantized.onnx") if work.precision == "int8" else minilm_path()
    return _in_onnx_runtime(file, inputs["texts"], threads)


def openvino_by_default(work: Paragraphs, inputs: Arrays, threads: int) -> Sequence[Way]:
    return _in_openvino(minilm_path(), None, inputs["texts"], threads) if work.precision == "int16" else []


def openvino_static(work: Paragraphs, inputs: Arrays, threads: int) -> Sequence[Way]:
    if work.precision != "int8":
        return []
    file = static_int8_path()
    return [way for precision in (None, "f32") for way in _in_openvino(file, precision, inputs["texts"], threads)]


def sentence_transformers(work: Paragraphs, inputs: Arrays, threads: int) -> Sequence[Way]:
    if work.precision == "int8":
        return []
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    model = SentenceTransformer(MODEL, device="cpu")
    return [lambda: [model.encode(inputs["texts"], batch_size=PEERS_BATCHES[0])]]


@cache
def _server(threads: int) -> str:
    return cleanup.enter_context(opserve_server(threads, "--truncate")).url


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


WORKLOADS = [Paragraphs("float32", 1.8, 0.999999), Paragraphs("int16", 1.4, 0.99999), Paragraphs("int8", 1.25, 0.998)]
LIBRARIES: Mapping[str, Library] = {
    "opserve": through_openais_client,
    "sentence-transformers": sentence_transformers,
    "ONNX Runtime": onnx_runtime,
    "OpenVINO, default": openvino_by_default,
    "OpenVINO, static int8": openvino_static,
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
    with opserve_server(threads, "--truncate") as running:
        for precision in precisions:
            yield _rate_and_latency(running.url, precision)
