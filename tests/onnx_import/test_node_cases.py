"""ONNX's own node tests, from the installed package, at its own tolerances."""

import importlib
import pkgutil
import re
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as node_cases
from onnx.backend.test.runner import Runner

import opserve
from opserve._onnx.converter import CONVERTERS

# ONNX defines these by other ops, all of which we have.
INLINED = [
    "BlackmanWindow",
    "Celu",
    "CenterCropPad",
    "DepthToSpace",
    "Elu",
    "GeGLU",
    "GroupNormalization",
    "GroupedMatMul",
    "HammingWindow",
    "HannWindow",
    "HardSigmoid",
    "HardSwish",
    "MeanVarianceNormalization",
    "Mish",
    "NegativeLogLikelihoodLoss",
    "PRelu",
    "Selu",
    "Shrink",
    "SoftmaxCrossEntropyLoss",
    "Softsign",
    "SpaceToDepth",
    "SwiGLU",
    "ThresholdedRelu",
]
OPS = sorted([*filter(onnx.defs.has, CONVERTERS), *INLINED, "Constant", "If"])
# Every case of these passes.
COMPLETE = {
    "Attention",
    "Conv",
    "ConvTranspose",
    "LayerNormalization",
    "RMSNormalization",
    "MatMul",
    "Gemm",
    "Softmax",
    "Gelu",
    "RotaryEmbedding",
}
DOCUMENTED_REFUSAL = re.compile(
    r"the model needs what opserve lacks: ((the dtype \w+|(sequence|optional) values|Optional|SequenceConstruct"
    r'|\w+ \((training mode|before opset 11|a diagonal|with indices|"tf_crop_and_resize")\))(, |\. ))+[A-Z].+\.'
)
# This case counts what hangs over the end as padding. ONNX Runtime and PyTorch do not, and neither do we.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


@pytest.fixture(scope="module")
def cases():
    """By op: its cases, without the copies that ONNX spells out in other ops."""
    with warnings.catch_warnings(action="ignore"):
        for module in pkgutil.iter_modules(node_cases.__path__):
            if module.name not in ("affinegrid", "image_decoder", "lppool"):  # These are slow to make.
                importlib.import_module(f"{node_cases.__name__}.{module.name}")
    by_op = defaultdict(list)
    for case in node_cases._NodeTestCases:
        if "_expanded" not in case.name and case.name != DISPUTED and len(case.model.graph.node) == 1:
            by_op[case.model.graph.node[0].op_type].append(case)
    return by_op


def as_array(tensor):
    return onnx.numpy_helper.to_array(tensor) if isinstance(tensor, onnx.TensorProto) else np.asarray(tensor)


def check(case, run):
    graph = opserve.from_onnx(case.model)
    for inputs, outputs in case.data_sets:
        result = run(graph, dict(zip(graph.inputs, map(as_array, inputs), strict=True)))
        found = [result[output.name] for output in case.model.graph.output]
        Runner.assert_similar_outputs(list(map(as_array, outputs)), found, case.rtol, case.atol)


@pytest.mark.parametrize("op", OPS)
def test_op(op, cases, engine):
    outcomes = []
    for case in cases[op]:
        try:
            check(case, lambda graph, inputs: engine.run(graph.to_dict(), inputs))
            outcomes.append("passed")
        except opserve.Invalid as refusal:
            assert op not in COMPLETE and DOCUMENTED_REFUSAL.fullmatch(refusal.message), case.name
            outcomes.append("refused")
        except Exception as error:
            error.add_note(case.name)
            raise
    print(f"\n{op}:", *(f"{outcomes.count(kind)} {kind}" for kind in ("passed", "refused")))
    assert "passed" in outcomes


def test_the_docs_list_every_op():
    page = (Path(__file__).parents[2] / "docs/onnx.md").read_text()
    listed = re.findall(r"\w+", page.partition("## Ops")[2].partition("\n## ")[0])
    assert {op.removeprefix("com.microsoft.") for op in (*OPS, *CONVERTERS)} <= set(listed)


@pytest.mark.parametrize("op", sorted(COMPLETE))
def test_graphs_survive_the_wire(op, cases, client):
    for case in cases[op][::5]:
        check(case, lambda graph, inputs: client.run(opserve.Graph.from_json(graph.to_json()), inputs))
