"""Published vision and speech models as ONNX files. Each is exported once, into Hugging Face's cache of assets."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Export:
    name: str
    repository: str
    auto_class: str  # what transformers loads it with
    part: str  # the submodule to export, or "" for all of it
    input_name: str
    shape: tuple[int, ...]  # of one row
    output_name: str

    def inputs(self, batch: int) -> dict[str, Any]:
        """Preprocessors give numbers of about this size."""
        return {self.input_name: np.random.default_rng(batch).uniform(-1, 1, (batch, *self.shape)).astype(np.float32)}

    def path(self) -> Path:
        from huggingface_hub import cached_assets_path

        stem = "-".join(filter(None, [self.repository.rpartition("/")[2], self.part]))
        path = Path(cached_assets_path("opserve", "onnx")) / f"{stem}.onnx"
        if not path.exists():
            self._write(partial := path.with_suffix(".partial"))
            partial.replace(path)
        return path

    def _write(self, path: Path) -> None:
        import torch
        import transformers

        model = getattr(transformers, self.auto_class).from_pretrained(self.repository).get_submodule(self.part)
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            torch.onnx.export(
                model.eval(),
                (torch.zeros(1, *self.shape),),
                path,
                input_names=[self.input_name],
                output_names=[self.output_name],
                dynamic_axes={self.input_name: {0: "batch"}},
                opset_version=17,
                dynamo=False,
            )


VIT = Export(
    "ViT-base",
    "google/vit-base-patch16-224",
    "AutoModelForImageClassification",
    "",
    "pixel_values",
    (3, 224, 224),
    "logits",
)
RESNET = replace(VIT, name="ResNet-50", repository="microsoft/resnet-50")
WHISPER_ENCODER = Export(
    "Whisper-tiny's encoder",
    "openai/whisper-tiny",
    "AutoModel",
    "encoder",
    "input_features",
    (80, 3000),
    "last_hidden_state",
)
