"""MiniLM in int16 and int8 over HTTP, on real text. int16's peers run in float32, and int8's in int8."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from .harness import Arrays, Library, Way, Workload, cleanup
from .libraries import onnx_session, openvino_request
from .model import MiniLM, least_cosine, minilm_path, over_http


@dataclass(frozen=True)
class IntegerMiniLM(MiniLM):
    @property
    def promised_cosine(self) -> float:
        return 0.99999 if self.precision == "int16" else 0.998

    @property
    def peers_file(self) -> str:
        return minilm_path("onnx/model.onnx" if self.precision == "int16" else "onnx/model_quantized.onnx")

    def inputs(self) -> Arrays:
        """The starts of topics in Python's help, all of them long enough to need no padding."""
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(minilm_path("tokenizer.json"))
        tokenizer.no_padding()
        tokenizer.enable_truncation(self.length)
        rows = [tokenizer.encode(text).ids for text in topics.values()]
        ids = np.array([row for row in rows if len(row) == self.length][: self.batch])
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}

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


def openvino(work: IntegerMiniLM, inputs: Arrays, threads: int) -> Sequence[Way]:
    request = openvino_request(work.peers_file, threads)
    return [lambda: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()]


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
    ids = inputs["input_ids"].tolist()
    return [lambda: [encoder.forward_batch(ids).last_hidden_state]]


WORKLOADS: list[Workload] = [
    IntegerMiniLM(batch, 128, target, precision=precision)
    for precision, target in (("int16", 1.6), ("int8", 1.2))
    for batch in (1, 32)
]
LIBRARIES: Mapping[str, Library] = {
    "opserve": over_http,
    "ONNX Runtime": onnx_runtime,
    "OpenVINO": openvino,
    "CTranslate2": ctranslate2,
}
