"""ViT, ResNet and Whisper's encoder, pushed as ONNX files and called over HTTP, beside peers in float32 in process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from .exports import RESNET, VIT, WHISPER_ENCODER, Export
from .harness import Arrays, Library, Way
from .libraries import onnx_session, openvino_request
from .model import client


@dataclass(frozen=True)
class Pushed:
    model: Export
    precision: str | None = None
    promised_cosine: float = 0.999

    @property
    def name(self) -> str:
        return ", ".join(filter(None, [self.model.name, self.precision]))

    @property
    def target(self) -> float:
        return 1.5 if self.precision else 1.1

    def flops(self) -> float | None:
        return None

    def inputs(self) -> Arrays:
        return self.model.inputs(batch=1)

    def worst_cosine(self, inputs: Arrays, results: Sequence[Any]) -> float:
        """Of an image's logits, or of any one frame of Whisper's, to ONNX Runtime's."""
        a, b = results[0].astype(float), _expected(self.model)
        return float(((a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)).min())

    def error(self, inputs: Arrays, results: Sequence[Any]) -> float:
        return (1 - self.worst_cosine(inputs, results)) / (1 - self.promised_cosine)


@cache
def _expected(model: Export) -> Any:
    return onnx_session(str(model.path()), 1).run(None, model.inputs(batch=1))[0].astype(float)


def _over_http(work: Pushed, inputs: Arrays, threads: int) -> Sequence[Way]:
    import opserve

    model = client(threads).register("export", opserve.from_onnx(work.model.path()), precision=work.precision)
    return [lambda: list(model.run(inputs).values())]


def _onnx_runtime(work: Pushed, inputs: Arrays, threads: int) -> Sequence[Way]:
    session = onnx_session(str(work.model.path()), threads)
    return [lambda: session.run(None, inputs)]


def _openvino(work: Pushed, inputs: Arrays, threads: int) -> Sequence[Way]:
    request = openvino_request(str(work.model.path()), threads)
    return [lambda: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()]


WORKLOADS = [Pushed(model, precision) for model in (VIT, RESNET, WHISPER_ENCODER) for precision in (None, "int16")]
LIBRARIES: Mapping[str, Library] = {"opserve": _over_http, "ONNX Runtime": _onnx_runtime, "OpenVINO": _openvino}
