"""Small encoders from `transformers`, through both of PyTorch's exporters."""

import numpy as np
import pytest

import opserve
from opserve_engine import Engine
from opserve_engine.compiler.pipeline import Compiler
from tests.onnx_import.encoders import SHAPES, assert_fused, onnx_runtime, tokens

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("onnxscript")
pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("ignore")]

LAYERS = 2


class Encoder(torch.nn.Module):
    def __init__(self, kind, attention):
        super().__init__()
        sizes = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 64, "max_position_embeddings": 130}
        config = transformers.AutoConfig.for_model(kind, vocab_size=100, num_hidden_layers=LAYERS, **sizes)
        self.model = transformers.AutoModel.from_config(config, attn_implementation=attention)
        # Fresh biases are 0, gains are 1 and attention is nearly uniform, which would hide mistakes in all three.
        for parameter in self.parameters():
            parameter.data += 0.2 * torch.randn_like(parameter)

    def forward(self, input_ids, attention_mask, token_type_ids=None):
        return self.model(input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids).last_hidden_state


def export(path, kind, attention, exporter, opset):
    torch.manual_seed(0)
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (kind == "bert")]
    axes = dict.fromkeys(names, {0: "batch", 1: "time"})  # noqa: RUF024
    torch.onnx.export(
        Encoder(kind, attention).eval(),
        tuple(map(torch.from_numpy, tokens(names, 3, 7).values())),
        path,
        input_names=names,
        output_names=["hidden"],
        opset_version=opset,
        dynamo=exporter == "dynamo",
        **{"dynamic_shapes" if exporter == "dynamo" else "dynamic_axes": axes},
    )


@pytest.mark.parametrize(
    ("kind", "attention", "exporter", "opset"),
    [
        ("bert", "sdpa", "torchscript", 17),
        ("bert", "eager", "torchscript", 14),
        ("bert", "sdpa", "dynamo", 18),
        ("roberta", "sdpa", "torchscript", 14),
        ("roberta", "sdpa", "dynamo", 23),
    ],
)
def test_export_matches_fuses_and_compiles_once(kind, attention, exporter, opset, tmp_path, monkeypatch):
    path = tmp_path / "model.onnx"
    export(path, kind, attention, exporter, opset)
    reference = onnx_runtime(path)
    engine = Engine()
    compiled = engine.compile(opserve.from_onnx(path).to_dict())
    assert compiled.outputs == {"hidden": {"dtype": "float32", "shape": ["batch", "time", 32]}}
    monkeypatch.setattr(Compiler, "compile", lambda *_: pytest.fail("a new shape compiled the graph again"))
    for shape in SHAPES:
        inputs = tokens(compiled.inputs, *shape)
        call = engine.bind(compiled, inputs)
        np.testing.assert_allclose(call.run()["hidden"], reference(inputs), rtol=0, atol=1e-5)
        assert_fused(call.explain(), LAYERS)
