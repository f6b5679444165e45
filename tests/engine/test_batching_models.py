"""Real exports are proved fit for batching, with their padding skipped."""

import pytest

import opserve
from tests.onnx_import.encoders import tokens

from .graphs import Builder
from .test_batching import check_batches

pytest.importorskip("onnx")
pytestmark = pytest.mark.filterwarnings("ignore")


def check_model(engine, path):
    """The hidden states, and beside them their mean as sentence-transformers takes it."""
    graph, g = opserve.from_onnx(path).to_dict(), Builder()
    g.inputs, g.constants, g.nodes, [hidden] = (graph[part] for part in ("inputs", "constants", "nodes", "outputs"))
    real = g.unsqueeze(g.cast("attention_mask", to="float32"), axes=[2])
    mean = g.div(g.reduce_sum(g.mul(hidden, real), axes=[1]), g.max(g.reduce_sum(real, axes=[1]), 1e-9))
    compiled = engine.compile(g.graph(hidden, mean), batch=True, padding_mask="attention_mask")
    feeds = [tokens(compiled.inputs, *shape) for shape in [(1, 1), (1, 3), (2, 16), (4, 37)]]
    calls = [engine.bind(compiled, each) for each in feeds]
    assert check_batches(calls) == {"merged": 8, "padded": 6, "sliced": 2}
    plan, mask = calls[-1].explain(), feeds[-1]["attention_mask"]
    computed = {step["outputs"][0]["shape"][1] for step in plan["steps"] if "matmul" in step["op"]}
    assert (plan["notes"], computed) == ([], {len(mask) + mask[:, 1:].sum()})


@pytest.mark.model
def test_minilm(default_engine):
    hub = pytest.importorskip("huggingface_hub")
    check_model(default_engine, hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


@pytest.mark.model
@pytest.mark.parametrize(("kind", "exporter", "opset"), [("bert", "torchscript", 17), ("roberta", "dynamo", 18)])
def test_exports(default_engine, tmp_path, kind, exporter, opset):
    pytest.importorskip("torch")
    from tests.models import test_onnx_exports as exports

    exports.export(tmp_path / "model.onnx", kind, "sdpa", exporter, opset)
    check_model(default_engine, tmp_path / "model.onnx")
