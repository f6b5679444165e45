"""MiniLM in int16 and int8 over HTTP, on real text. int16's peers run in floats, and int8's in int8."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import Any

from .harness import Arrays, Library, Way, Workload, cleanup
from .libraries import onnx_session, openvino_request
from .model import MiniLM, least_cosine, minilm_path, over_http, padded, tokenizer
from .static_int8 import static_int8_path


@dataclass(frozen=True)
class IntegerMiniLM(MiniLM):
    @property
    def promised_cosine(self) -> float:
        return 0.99999 if self.precision == "int16" else 0.998

    @property
    def peers_file(self) -> str:
        return minilm_path("onnx/model.onnx" if self.precision == "int16" else "onnx/model_quantized.onnx")

    def inputs(self) -> Arrays:
        """The starts of topics in Python's help, each cut to its length before its closing token."""
        rows = [row for text in topics.values() if len(row := tokenizer(self.length).encode(text).ids) == self.length]
        return padded([[*row[: length - 1], row[-1]] for row, length in zip(rows, self.lengths(), strict=False)])

    def worst_cosine(self, inputs: Arrays, results: Sequence[Any]) -> float:
        return least_cosine(results[0], _in_float32(self), inputs["attention_mask"])

    def error(self, inputs: Arrays, results: Sequence[Any]) -> float:
        """Only says that a library ran the right model: how well it did is shown."""
        return (1 - self.worst_cosine(inputs, results)) / 0.2


@cache
def _in_float32(work: IntegerMiniLM) -> Any:
    return onnx_session(minilm_path(), 1).run(None, work.inputs())[0]


def onnx_runtime(work: IntegerMiniLM, inputs: Arrays, threads: int) -> Sequence[Way]:
    session = onnx_session(work.peers_file, threads)
    return [lambda: session.run(None, inputs)]


def _in_openvino(file: str, precision: str | None, inputs: Arrays, threads: int) -> Way:
    request = openvino_request(file, threads, precision)
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()


def openvino(work: IntegerMiniLM, inputs: Arrays, threads: int) -> Sequence[Way]:
    return [_in_openvino(work.peers_file, "f32", inputs, threads)]


def openvino_by_default(work: IntegerMiniLM, inputs: Arrays, threads: int) -> Sequence[Way]:
    return [_in_openvino(minilm_path(), None, inputs, threads)] if work.precision == "int16" else []


def openvino_static(work: IntegerMiniLM, inputs: Arrays, threads: int) -> Sequence[Way]:
    """What NNCF leaves in floats may be faster in either precision."""
    if work.precision != "int8":
        return []
    return [_in_openvino(static_int8_path(), precision, inputs, threads) for precision in (None, "f32")]


@cache
def _converted_for_ctranslate2() -> str:
    from ctranslate2.converters import TransformersConverter

    folder = cleanup.enter_context(TemporaryDirectory())
    TransformersConverter("sentence-transformers/all-MiniLM-L6-v2").convert(folder, quantization="int8", force=True)
    return folder


def ctranslate2(work: IntegerMiniLM, inputs: Arrays, threads: int) -> Sequence[Way]:
    if work.precision != "int8":
        return []
    from ctranslate2 import Encoder

    encoder = Encoder(_converted_for_ctranslate2(), compute_type="int8", intra_threads=threads)
    ids = [row[:length] for row, length in zip(inputs["input_ids"].tolist(), work.lengths(), strict=True)]
    return [lambda: [encoder.forward_batch(ids).last_hidden_state]]


WORKLOADS: list[Workload] = [
    IntegerMiniLM(1, 20, 1.1, precision="int16"),
    IntegerMiniLM(1, 112, 1.3, precision="int16"),
    IntegerMiniLM(24, 144, 1.4, precision="int16"),
    IntegerMiniLM(24, 144, None, padded=True, precision="int16"),
    IntegerMiniLM(1, 20, 1, precision="int8"),
    IntegerMiniLM(1, 112, 1.1, precision="int8"),
    IntegerMiniLM(24, 144, 1.25, precision="int8"),
    IntegerMiniLM(24, 144, 2, padded=True, precision="int8"),
]
LIBRARIES: Mapping[str, Library] = {
    "opserve": over_http,
    "ONNX Runtime": onnx_runtime,
    "OpenVINO": openvino,
    "OpenVINO, default": openvino_by_default,
    "OpenVINO, static int8": openvino_static,
    "CTranslate2": ctranslate2,
}
