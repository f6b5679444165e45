"""From JPEG files to their labels: ViT-base behind /v1/classify, beside peers that run in process.

The peers decode as well as Pillow can: on every core, with no needless copy and, in int8, at a fraction of a large
photo's size, as the server does.
"""

import io
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from .exports import VIT
from .harness import Arrays, Library, Way, cleanup
from .libraries import onnx_session, openvino_request
from .prepared import prepared
from .servers import KEY, opserve_server

SIDE, TOP_K = 224, 5
SMALL, LARGE = (640, 480), (4000, 3000)
_GRAIN, _QUALITY = 5, 90  # which give 12 megapixels about 3 MB, as from a phone
_CALIBRATING_CROPS = 32


def _crops(count: int, seed: int) -> list[Image.Image]:
    """Of the photos that come with Matplotlib and scikit-learn."""
    from matplotlib.cbook import get_sample_data
    from sklearn.datasets import load_sample_images

    portrait = Image.open(str(get_sample_data("grace_hopper.jpg", asfileobj=False)))
    photos = [portrait, *map(Image.fromarray, load_sample_images().images)]
    margins = np.random.default_rng(seed).uniform(0, 0.2, (count, 4))
    boxes = np.hstack([margins[:, :2], 1 - margins[:, 2:]])
    return [
        (photo := photos[at % len(photos)]).crop(tuple(box * np.tile(photo.size, 2))) for at, box in enumerate(boxes)
    ]


def _files(count: int, size: tuple[int, int]) -> list[bytes]:
    def write(folder: Path) -> None:
        folder.mkdir()
        grain = np.random.default_rng(0).normal(0, _GRAIN, (*size[::-1], 1)).astype(np.int16)
        for at, crop in enumerate(_crops(count, seed=0)):
            pixels = (np.asarray(crop.resize(size)) + grain).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / f"{at}.jpg", quality=_QUALITY)

    folder = prepared(f"photos-{count}-of-{size[0]}x{size[1]}", write)
    return [(folder / f"{at}.jpg").read_bytes() for at in range(count)]


@dataclass(frozen=True)
class Photos:
    count: int
    size: tuple[int, int]
    precision: str
    promised_cosine: float
    target: float = 1.25

    @property
    def name(self) -> str:
        return f"ViT-base, {self.count} of {self.size[0] * self.size[1] / 1e6:.2g} megapixels, {self.precision}"

    def flops(self) -> float | None:
        return None

    def inputs(self) -> Arrays:
        return {"files": _files(self.count, self.size)}

    def worst_cosine(self, inputs: Arrays, results: Sequence[Any]) -> float:
        """Of the logarithms of the chances of an image's best labels, to those from ONNX Runtime in float32."""
        a, b = np.log(results[1]), np.log(np.take_along_axis(_in_float32(self.count, self.size), results[0], 1))
        return float(((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)).min())

    def error(self, inputs: Arrays, results: Sequence[Any]) -> float:
        """Only says that a library ran the right model: how well it did is shown."""
        return (1 - self.worst_cosine(inputs, results)) / 0.05


def _pixels(file: bytes, may_draft: bool) -> Any:
    image = Image.open(io.BytesIO(file))
    if may_draft:
        image.draft(None, (2 * SIDE, 2 * SIDE))
    ImageOps.exif_transpose(image, in_place=True)
    return _normalised(image)


def _normalised(image: Image.Image) -> Any:
    resized = np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR))
    return resized.transpose(2, 0, 1).astype(np.float32, order="C") / np.float32(127.5) - 1


def _chances(logits: Any) -> Any:
    powers = np.exp(logits - logits.max(1, keepdims=True), dtype=float)
    return powers / powers.sum(1, keepdims=True)


@cache
def _in_float32(count: int, size: tuple[int, int]) -> Any:
    pixels = np.stack([_pixels(file, may_draft=False) for file in _files(count, size)])
    return _chances(onnx_session(str(VIT.path()), 2).run(None, {VIT.input_name: pixels})[0])


def _way(work: Photos, inputs: Arrays, threads: int, logits_of: Callable[[Any], Any]) -> Way:
    pool, files = cleanup.enter_context(ThreadPoolExecutor(threads)), inputs["files"]

    def labelled() -> list[Any]:
        pixels = (pool.map if files[1:] else map)(_pixels, files, [work.precision == "int8"] * len(files))
        chances = _chances(logits_of(np.stack(list(pixels))))
        labels = np.argsort(-chances)[:, :TOP_K]
        return [labels, np.take_along_axis(chances, labels, 1)]

    return labelled


def _write_static_int8(folder: Path) -> None:
    import nncf
    import openvino

    data = nncf.Dataset([_normalised(crop)[None] for crop in _crops(_CALIBRATING_CROPS, seed=1)])
    model = openvino.Core().read_model(VIT.path())
    with redirect_stdout(sys.stderr):  # its progress is no part of the tables
        model = nncf.quantize(model, data, model_type=nncf.ModelType.TRANSFORMER, subset_size=_CALIBRATING_CROPS)
    openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)


def openvino(work: Photos, inputs: Arrays, threads: int) -> Sequence[Way]:
    """On fixed shapes, for the whole batch or for one image at a time. Beside int16 it has its default precision."""
    from openvino import Core

    is_int8 = work.precision == "int8"
    file = prepared(f"ViT-nncf-{version('nncf')}", _write_static_int8) / "model.xml" if is_int8 else VIT.path()

    def way(precision: str | None, batch: int) -> Way:
        model = Core().read_model(file)
        model.reshape([batch, *VIT.shape])
        request = openvino_request(model, threads, precision)

        def logits_of(pixels: Any) -> Any:
            parts = np.split(pixels, len(pixels) // batch)
            return np.concatenate([request.infer(part, share_inputs=True)[0] for part in parts])

        return _way(work, inputs, threads, logits_of)

    precisions: list[str | None] = ["f32", None] if is_int8 else ["f32"] if work.precision == "float32" else [None]
    return [way(precision, batch) for precision in precisions for batch in {1, work.count}]


def _write_dynamic_int8(file: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(VIT.path(), file, op_types_to_quantize=["MatMul"], per_channel=True)


def onnx_runtime(work: Photos, inputs: Arrays, threads: int) -> Sequence[Way]:
    if work.precision == "int16":
        return []
    file = prepared("ViT-dynamic-int8.onnx", _write_dynamic_int8) if work.precision == "int8" else VIT.path()
    session = onnx_session(str(file), threads)
    return [_way(work, inputs, threads, lambda pixels: session.run(None, {VIT.input_name: pixels})[0])]


@cache
def _label_numbers() -> dict[str, int]:
    import opserve

    text = opserve.from_pretrained(f"hf://{VIT.repository}").text
    return {label: number for number, label in enumerate(text.labels if text else [])}


def _as_arrays(replies: Sequence[Sequence[Any]]) -> list[Any]:
    labels = [[_label_numbers()[entry["label"]] for entry in reply] for reply in replies]
    return [labels, [[entry["score"] for entry in reply] for reply in replies]]


def pipeline(work: Photos, inputs: Arrays, threads: int) -> Sequence[Way]:
    if work.precision != "float32":
        return []
    import torch
    import transformers

    torch.set_num_threads(threads)
    classify: Any = transformers.pipeline("image-classification", VIT.repository, device="cpu", batch_size=work.count)
    return [lambda: _as_arrays(classify([Image.open(io.BytesIO(file)) for file in inputs["files"]], top_k=TOP_K))]


@cache
def _client(threads: int, precision: str) -> Any:
    import opserve

    flags = "--model", f"vit=hf://{VIT.repository}", "--precision", precision
    return cleanup.enter_context(
        opserve.Client(cleanup.enter_context(opserve_server(threads, *flags)).url, api_key=KEY)
    )


def over_http(work: Photos, inputs: Arrays, threads: int) -> Sequence[Way]:
    client = _client(threads, work.precision)
    return [lambda: _as_arrays(client.classify("vit", inputs["files"], top_k=TOP_K))]


WORKLOADS = [
    Photos(count, size, precision, cosine)
    for precision, cosine in {"float32": 0.999999, "int16": 0.99999, "int8": 0.999}.items()
    for count in (1, 8)
    for size in (SMALL, LARGE)
]
LIBRARIES: Mapping[str, Library] = {
    "opserve": over_http,
    "transformers": pipeline,
    "ONNX Runtime": onnx_runtime,
    "OpenVINO": openvino,
}
