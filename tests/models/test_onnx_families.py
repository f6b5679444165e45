"""Exports of small random transformers for text, images and speech, against ONNX Runtime."""

import numpy as np
import pytest

import opserve
from opserve_engine import Engine
from tests.onnx_import.encoders import onnx_runtime, tokens

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("ignore")]
rng = np.random.default_rng(0)


def texts(batch, length):
    return tokens(["input_ids", "attention_mask"], batch, length)


def images(batch, length):
    return {"pixel_values": rng.standard_normal((batch, 3, 32, 32), np.float32)}


def sounds(batch, length):
    return {"input_values": rng.standard_normal((batch, 200 * length), np.float32)}


SMALL = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 64, "num_hidden_layers": 2}
TEXT = SMALL | {"vocab_size": 100, "pad_token_id": 1}
# Each family's inputs and settings, and how many of its attentions are fused.
FAMILIES = {
    "mpnet": (texts, TEXT, 2),
    "modernbert": (texts, TEXT, 2),
    "deberta-v2": (texts, TEXT | {"relative_attention": True, "pos_att_type": "p2c|c2p", "position_buckets": 16}, 0),
    "swin": (images, {"image_size": 32, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4}, 4),
    "dinov2": (images, SMALL | {"image_size": 64, "patch_size": 8}, 2),
    "clip_vision_model": (images, SMALL | {"image_size": 32, "patch_size": 8}, 2),
    "segformer": (images, {"depths": [1] * 4}, 4),
    "wav2vec2": (sounds, SMALL | {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 8}, 2),
}


class Body(torch.nn.Module):
    def __init__(self, family, settings, names):
        super().__init__()
        self.names = names
        self.model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **settings))

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True))).last_hidden_state


@pytest.mark.parametrize("family", FAMILIES)
def test_family(family, tmp_path):
    (draw, settings, fused), path = FAMILIES[family], tmp_path / "m.onnx"
    example, axes = draw(3, 7), {0: "batch"} if draw is images else {0: "batch", 1: "time"}
    torch.manual_seed(0)
    torch.onnx.export(
        Body(family, settings, [*example]).eval(),
        tuple(map(torch.from_numpy, example.values())),
        path,
        input_names=[*example],
        output_names=["y"],
        opset_version=17,
        dynamo=False,
        dynamic_axes=dict.fromkeys(example, axes),
    )
    engine, inputs = Engine(threads=1), draw(2, 11)
    call = engine.bind(engine.compile(opserve.from_onnx(path).to_dict(), batch=True), inputs)
    expected, plan = onnx_runtime(path)(inputs), call.explain()
    assert np.linalg.norm(call.run()["y"] - expected) < 1e-5 * np.linalg.norm(expected)
    assert sum(step["op"] == "attention" for step in plan["steps"]) == fused
    assert not (fused and plan["notes"])
