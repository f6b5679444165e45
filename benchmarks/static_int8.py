"""MiniLM as OpenVINO's users quantise it: statically, with NNCF."""

import sys
from contextlib import redirect_stdout
from importlib.metadata import version
from pathlib import Path

from .model import minilm_path, padded, tokenizer
from .prepared import prepared
from .prompts import COPYING, FRESH


def static_int8_path() -> str:
    return str(prepared(f"MiniLM-nncf-{version('nncf')}", _write) / "model.xml")


def _write(folder: Path) -> None:
    """Calibrates on whole texts and their paragraphs. What is timed comes from Python's help instead."""
    import nncf
    import openvino

    texts = [*FRESH, *COPYING, *(part for text in COPYING for part in text.split("\n\n"))]
    data = nncf.Dataset([padded([encoding.ids]) for encoding in tokenizer(256).encode_batch_fast(texts)])
    model = openvino.Core().read_model(minilm_path())
    with redirect_stdout(sys.stderr):  # its progress is no part of the tables
        model = nncf.quantize(model, data, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(texts))
    openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)
