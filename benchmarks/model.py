"""The model workloads: all-MiniLM-L6-v2 called over HTTP, beside peers called in process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from .harness import Arrays, Library, Way, Workload, cleanup
from .libraries import onnx_session, openvino_request
from .servers import KEY, opserve_server


@cache
def minilm_path() -> str:
    from huggingface_hub import hf_hub_download

    return str(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def tokens(lengths: Sequence[int], seed: int = 0) -> dict[str, Any]:
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    ids = np.random.default_rng(seed).integers(1000, 30000, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}


@dataclass(frozen=True)
class MiniLM:
    batch: int
    length: int
    target: float
    padded: bool = False

    @property
    def name(self) -> str:
        return f"MiniLM {self.batch},{self.length}{', padded' * self.padded}"

    def lengths(self) -> list[int]:
        return [int(n) for n in np.linspace(8 if self.padded else self.length, self.length, self.batch)]

    def flops(self) -> float:
        """Of the real tokens: 6 layers of width 384, each with 12 × 384² weights and one attention."""
        return float(sum(6 * (2 * 12 * 384**2 * n + 4 * 384 * n**2) for n in self.lengths()))

    def inputs(self) -> Arrays:
        return tokens(self.lengths())

    def error(self, inputs: Arrays, results: Sequence[Any]) -> float:
        """The first and last rows, against ONNX's own NumPy evaluator."""
        rows = [0, -1] if self.batch > 1 else [0]
        [expected] = _evaluator().run(None, {name: x[rows] for name, x in inputs.items()})
        return float(np.abs(results[0][rows] - expected)[inputs["attention_mask"][rows] == 1].max() / 1e-4)


@cache
def _evaluator() -> Any:
    from onnx.reference import ReferenceEvaluator

    return ReferenceEvaluator(minilm_path())


@cache
def _client(threads: int) -> Any:
    import opserve

    return opserve.Client(cleanup.enter_context(opserve_server(threads)), api_key=KEY)


def over_http(work: MiniLM, inputs: Arrays, threads: int) -> Sequence[Way]:
    import opserve

    mask = "attention_mask" if work.padded else None
    model = _client(threads).register("minilm", opserve.from_onnx(minilm_path()), padding_mask=mask)
    return [lambda: list(model.run(inputs).values())]


def onnx_runtime(work: MiniLM, inputs: Arrays, threads: int) -> Sequence[Way]:
    session = onnx_session(minilm_path(), threads)
    return [lambda: session.run(None, inputs)]


def openvino(work: MiniLM, inputs: Arrays, threads: int) -> Sequence[Way]:
    request = openvino_request(minilm_path(), threads)
    return [lambda: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()]


MODELS: list[Workload] = [
    MiniLM(1, 16, 1.1),
    MiniLM(1, 128, 1.1),
    MiniLM(32, 128, 1.1),
    MiniLM(32, 128, 1.8, padded=True),
]
LIBRARIES: Mapping[str, Library] = {"opserve": over_http, "ONNX Runtime": onnx_runtime, "OpenVINO": openvino}
