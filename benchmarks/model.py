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
def minilm_path(file: str = "onnx/model.onnx") -> str:
    from huggingface_hub import hf_hub_download

    return str(hf_hub_download("Xenova/all-MiniLM-L6-v2", file))


def minilm_flops(length: int) -> int:
    """6 layers of width 384, each with 12 × 384² weights and one attention."""
    return 6 * (2 * 12 * 384**2 * length + 4 * 384 * length**2)


@cache
def tokenizer(most_tokens: int) -> Any:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(minilm_path("tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(most_tokens)
    return tokenizer


def padded(rows: Sequence[list[int]]) -> dict[str, Any]:
    longest = max(map(len, rows))
    ids = np.array([row + [0] * (longest - len(row)) for row in rows])
    return {"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64), "token_type_ids": np.zeros_like(ids)}


def tokens(lengths: Sequence[int], seed: int = 0) -> dict[str, Any]:
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    ids = np.random.default_rng(seed).integers(1000, 30000, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}


@dataclass(frozen=True)
class MiniLM:
    batch: int
    length: int
    target: float | None
    padded: bool = False
    precision: str | None = None

    @property
    def name(self) -> str:
        return ", ".join(filter(None, [f"MiniLM {self.batch},{self.length}", "padded" * self.padded, self.precision]))

    def lengths(self) -> list[int]:
        return [int(n) for n in np.linspace(8 if self.padded else self.length, self.length, self.batch)]

    def flops(self) -> float | None:
        if self.precision:  # the ceiling is that of float32
            return None
        return sum(map(minilm_flops, self.lengths()))

    def inputs(self) -> Arrays:
        return tokens(self.lengths())

    def error(self, inputs: Arrays, results: Sequence[Any]) -> float:
        """The first and last rows, against ONNX's own NumPy evaluator."""
        rows = [0, -1] if self.batch > 1 else [0]
        [expected] = _evaluator().run(None, {name: x[rows] for name, x in inputs.items()})
        if self.precision:
            return (1 - least_cosine(results[0][rows], expected, inputs["attention_mask"][rows])) / 0.001
        return float(np.abs(results[0][rows] - expected)[inputs["attention_mask"][rows] == 1].max() / 1e-4)


def least_cosine(found: Any, expected: Any, mask: Any) -> float:
    """Between the embeddings of each row: the mean over its real tokens."""
    a, b = ((hidden * mask[..., None]).sum(1, dtype=float) for hidden in (found, expected))
    return float(((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)).min())


def runs_bfloat16() -> bool:
    from opserve_engine import Engine

    return Engine(threads=1)._backend.precision("bfloat16") == "bfloat16"


def bfloat16_cosine(threads: int) -> float:
    """The least over a padded batch, beside float32. Without the instructions, the kernels imitate them."""
    import opserve
    from opserve_engine import Engine

    engine: Any = Engine(threads=threads, isa=None if runs_bfloat16() else "baseline")
    engine._backend.has_bfloat16 = True
    graph, inputs = opserve.from_onnx(minilm_path()).to_dict(), MiniLM(32, 128, 1, padded=True).inputs()
    found, expected = (
        engine.run(engine.compile(graph, precision=precision, padding_mask="attention_mask"), inputs)[
            "last_hidden_state"
        ]
        for precision in ("bfloat16", None)
    )
    return least_cosine(found, expected, inputs["attention_mask"])


@cache
def _evaluator() -> Any:
    from onnx.reference import ReferenceEvaluator

    return ReferenceEvaluator(minilm_path())


@cache
def client(threads: int) -> Any:
    import opserve

    return opserve.Client(cleanup.enter_context(opserve_server(threads)).url, api_key=KEY)


def over_http(work: MiniLM, inputs: Arrays, threads: int) -> Sequence[Way]:
    import opserve

    mask = "attention_mask" if work.padded else None
    model = client(threads).register(
        "minilm", opserve.from_onnx(minilm_path()), padding_mask=mask, precision=work.precision
    )
    return [lambda: list(model.run(inputs).values())]


def onnx_runtime(work: MiniLM, inputs: Arrays, threads: int) -> Sequence[Way]:
    if work.precision:
        return []
    session = onnx_session(minilm_path(), threads)
    return [lambda: session.run(None, inputs)]


def openvino(work: MiniLM, inputs: Arrays, threads: int) -> Sequence[Way]:
    request = openvino_request(minilm_path(), threads, "bf16" if work.precision else "f32")
    return [lambda: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()]


MODELS: list[Workload] = [
    MiniLM(1, 16, 1.1),
    MiniLM(1, 128, 1.1),
    MiniLM(32, 128, 1.1),
    MiniLM(32, 128, 1.8, padded=True),
]
BFLOAT16 = MiniLM(32, 128, 1, precision="bfloat16")
LIBRARIES: Mapping[str, Library] = {"opserve": over_http, "ONNX Runtime": onnx_runtime, "OpenVINO": openvino}
