"""The serving workloads: whole servers, driven by wrk on 127.0.0.1."""

import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import httpx
import msgpack
import numpy as np

import opserve

from .harness import Arrays, Row, Workload
from .kernels import Attention, LayerNorm
from .libraries import onnx_model
from .model import MiniLM, minilm_path, tokens
from .peer_servers import arrays, tensors
from .servers import KEY, opserve_server, server

SECONDS = 2
HEADERS = {"Content-Type": "application/msgpack", "Authorization": f"Bearer {KEY}"}


@dataclass(frozen=True)
class Serving:
    work: Workload  # which checks the first request's answer
    clients: tuple[int, ...]
    route: str
    onnx_op: str | None = None

    @property
    def name(self) -> str:
        return self.work.name if self.onnx_op else "MiniLM, a sentence of 8 to 64 tokens"

    def requests(self) -> list[Arrays]:
        if self.onnx_op:
            return [self.work.inputs()]
        return [tokens([length], length) for length in np.random.default_rng(0).permutation(range(8, 65)).tolist()]


SERVING = [
    Serving(LayerNorm((1, 768), 2), (1, 16), "/v1/ops/layer_norm", "LayerNormalization"),
    Serving(Attention((1, 12, 128, 64), 2), (1, 8), "/v1/ops/attention", "Attention"),
    Serving(Attention((8, 12, 512, 64), 2.5), (1,), "/v1/ops/attention", "Attention"),
    Serving(MiniLM(1, 64, 1.5), (32,), "/v1/graphs/minilm/run"),
]


def compare_servers(workloads: Sequence[Serving], threads: int, rounds: int) -> Iterator[Row]:
    for serving in workloads:
        with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
            requests = serving.requests()
            bodies = [Path(folder, f"{index}.msgpack") for index in range(len(requests))]
            for body, inputs in zip(bodies, requests, strict=True):
                body.write_bytes(msgpack.packb({"inputs": tensors(inputs)}))
            urls = _start(serving, Path(folder), threads, running)
            for name, url in urls.items():
                [result] = arrays(_answer(url, bodies[0])).values()
                if not serving.work.error(requests[0], [result]) <= 1:
                    raise SystemExit(f"{name} gave a wrong result for {serving.name}")
            for clients in serving.clients:
                times = [{name: _drive(url, bodies, clients) for name, url in urls.items()} for _ in range(rounds)]
                seconds = {name: statistics.median(taken[name] for taken in times) for name in urls}
                yield Row(f"{serving.name}, {clients} client{'s' * (clients > 1)}", serving.work.target, seconds)


def _start(serving: Serving, folder: Path, threads: int, running: ExitStack) -> dict[str, str]:
    """Each server's URL for the workload."""
    ours, peers = running.enter_context(opserve_server(threads)).url, ["mosec", "FastAPI"]
    if serving.onnx_op:
        model, inputs = folder / "model.onnx", serving.work.inputs()
        model.write_bytes(onnx_model(serving.onnx_op, list(inputs), inputs))
    else:
        model, peers = Path(minilm_path()), [*peers, "mosec, batching"]
        with opserve.Client(ours, api_key=KEY) as client:
            client.register("minilm", opserve.from_onnx(model), batch=True, padding_mask="attention_mask")
    urls = {"opserve": ours + serving.route}
    for peer in peers:
        arguments = ["-m", "benchmarks.peer_servers", peer, str(model), str(threads), "--address", "127.0.0.1"]
        arguments += ["--timeout", "60000", "--max-request-size", str(1 << 27), "--log-level", "error"]
        urls[peer] = running.enter_context(server(arguments)).url + "/inference"
    return urls


def _answer(url: str, body: Path) -> Mapping[str, object]:
    reply = httpx.post(url, content=body.read_bytes(), headers=HEADERS, timeout=120, trust_env=False)
    outputs: Mapping[str, object] = msgpack.unpackb(reply.raise_for_status().content)["outputs"]
    return outputs


def _drive(url: str, bodies: Sequence[Path], clients: int) -> float:
    """Seconds for each answered request."""
    # Slow calls get a longer run, since those still in flight at its end are not counted.
    slow = clients > 16 or bodies[0].stat().st_size > 1 << 24
    headers = [f"--header={name}: {value}" for name, value in HEADERS.items()]
    flags = ["-t1", f"-c{clients}", f"-d{SECONDS * (3 if slow else 1)}s", "--timeout=60s", *headers]
    script = Path(__file__).with_name("post.lua")
    report = subprocess.check_output(["wrk", *flags, f"--script={script}", url, "--", *bodies], text=True)
    _answer(url, bodies[0])  # waits out the calls that wrk left behind
    time.sleep(0.1)
    answered, microseconds = map(int, report.split()[-2:])
    return microseconds / 1e6 / answered
