"""Small models as PyTorch's exporters and ONNX Runtime's optimizer, float16 converter and quantizer write them."""

import numpy as np
import pytest

import opserve
from opserve_engine import Engine
from tests.onnx_import.encoders import onnx_runtime, tokens

torch = pytest.importorskip("torch")
onnxruntime = pytest.importorskip("onnxruntime")
transformers = pytest.importorskip("transformers")

import onnx  # noqa: E402
from onnxruntime import quantization  # noqa: E402
from onnxruntime.transformers.float16 import convert_float_to_float16  # noqa: E402
from onnxruntime.transformers.fusion_options import FusionOptions  # noqa: E402
from onnxruntime.transformers.optimizer import optimize_model  # noqa: E402

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("ignore")]
nn = torch.nn
NAMES = ["input_ids", "attention_mask", "token_type_ids"]
PADDED = {"batch": True, "padding_mask": "attention_mask"}


@pytest.fixture(scope="module")
def engine():
    return Engine()


class Bert(nn.Module):
    def __init__(self, attention):
        super().__init__()
        sizes = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 128, "num_hidden_layers": 2}
        config = transformers.BertConfig(vocab_size=100, max_position_embeddings=64, **sizes)
        self.model = transformers.AutoModel.from_config(config, attn_implementation=attention)

    def forward(self, input_ids, attention_mask, token_type_ids):
        return self.model(input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids).last_hidden_state


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, 2, 1), nn.ReLU(), nn.BatchNorm2d(32), nn.MaxPool2d(3, 2, 1))
        self.block = nn.Sequential(
            nn.Conv2d(32, 32, 3, padding=2, dilation=2, groups=4), nn.ReLU6(), nn.Conv2d(32, 32, 1)
        )
        self.neck = nn.Sequential(nn.Upsample(scale_factor=1.5, mode="bilinear"), nn.InstanceNorm2d(32), nn.GELU())
        self.pool = nn.Sequential(nn.AvgPool2d(2, ceil_mode=True), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.head = nn.Sequential(nn.Linear(32, 48), nn.ReLU(), nn.Linear(48, 40))

    def forward(self, image):
        x = self.stem(image)
        return self.head(self.pool(self.neck((x + self.block(x)).relu())))


class Shifted(nn.Module):
    def forward(self, ids):
        later = torch.zeros_like(ids)
        later[:, 1:] = ids[:, :-1]
        return later.scatter(1, ids[:, :1] % 2, ids[:, -1:]) + ids[:, :1].squeeze(1)[:, None]


def export(path, model, inputs, axes, opset=17, dynamo=False):
    # Fresh biases are 0 and gains are 1, which would hide mistakes.
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    dynamic = {"dynamic_shapes" if dynamo else "dynamic_axes": dict.fromkeys(inputs, axes)}
    arguments = tuple(map(torch.from_numpy, inputs.values()))
    torch.onnx.export(
        model.eval(),
        arguments,
        path,
        input_names=[*inputs],
        output_names=["y"],
        opset_version=opset,
        dynamo=dynamo,
        **dynamic,
    )
    return path


def texts(batch=3, length=19):
    """Padded on the right, as ONNX Runtime's attention needs where it takes lengths."""
    inputs = tokens(NAMES, batch, length)
    return inputs | {"attention_mask": -np.sort(-inputs["attention_mask"])}


def images(batch=2, height=30, width=37):
    return {"image": np.random.default_rng(batch).standard_normal((batch, 3, height, width), np.float32)}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("onnx")
    return {
        "bert": export(folder / "bert.onnx", Bert("eager"), texts(), {0: "batch", 1: "time"}, opset=14),
        "vision": export(folder / "vision.onnx", Vision(), images(), {0: "batch", 2: "height", 3: "width"}),
    }


# Each tool reads one file and writes another.


def saved_by_the_runtime(source, target):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def optimizer(lengths=False, **settings):
    def optimize(source, target):
        options = FusionOptions("bert")
        options.use_raw_attention_mask(not lengths)
        vars(options).update(settings)
        optimize_model(str(source), "bert", 4, 64, optimization_options=options).save_model_to_file(str(target))

    return optimize


def to_opset_21(source, target):
    onnx.save(onnx.version_converter.convert_version(onnx.load(source), 21), target)


def float16(source, target):
    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), target)


def dynamic(**settings):
    extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    return lambda source, target: quantization.quantize_dynamic(source, target, extra_options=extra, **settings)


def static(**settings):
    class Samples(quantization.CalibrationDataReader):
        def __init__(self, make):
            self.left = map(make, range(1, 6))

        def get_next(self):
            return next(self.left, None)

    def quantize(source, target):
        make = images if onnx.load(source).graph.input[0].name == "image" else texts
        quantization.quantize_static(source, target, Samples(make), **settings)

    return quantize


def four_bits(**settings):
    def quantize(source, target):
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, **settings)
        quantizer.process()
        quantizer.model.save_model_to_file(str(target))

    return quantize


QDQ, OPERATORS = quantization.QuantFormat.QDQ, quantization.QuantFormat.QOperator
UINT8 = {"activation_type": quantization.QuantType.QUInt8}
PRODUCTS = {"op_types_to_quantize": ["MatMul", "Gather"], "extra_options": {"MatMulConstBOnly": True}}
# Errors as a share of the result's norm. Each is a little over the largest that was measured.
FLOAT32 = 2e-6  # 3.3e-7
FLOAT16 = 1e-3  # 4.8e-4, which is half a step of float16
INT8 = 0.02  # 0.014: we round activations in our own way, and the weights once more
STORED_STEPS = 0.04  # 0.029: that also moves some values to the next of the file's steps
# The model, its tools, ops that they must have written, the options that it takes, and the error that passes.
CASES = {
    "optimizer": (
        "bert",
        [optimizer()],
        "Attention SkipLayerNormalization EmbedLayerNormalization BiasGelu",
        PADDED,
        FLOAT32,
    ),
    "lengths": ("bert", [optimizer(lengths=True)], "Attention", PADDED, FLOAT32),
    "heads": ("bert", [optimizer(use_multi_head_attention=True)], "MultiHeadAttention", PADDED, FLOAT32),
    "fast gelu": ("bert", [optimizer(enable_gelu_approximation=True)], "FastGelu", PADDED, FLOAT32),
    "saved": ("bert", [saved_by_the_runtime], "FusedMatMul BiasGelu", PADDED, FLOAT32),
    "float16": ("bert", [float16], "Cast", PADDED, FLOAT16),
    "fused float16": ("bert", [optimizer(), float16], "Attention Cast", PADDED, FLOAT16),
    "dynamic": ("bert", [dynamic()], "MatMulInteger DequantizeLinear", PADDED, INT8),
    "by channel": ("bert", [dynamic(per_channel=True)], "MatMulInteger", PADDED, INT8),
    "fused dynamic": ("bert", [optimizer(), dynamic()], "QAttention QEmbedLayerNormalization", PADDED, INT8),
    "saved dynamic": (
        "bert",
        [dynamic(), saved_by_the_runtime],
        "DynamicQuantizeMatMul MatMulIntegerToFloat",
        PADDED,
        INT8,
    ),
    "qdq": (
        "bert",
        [static(quant_format=QDQ, per_channel=True, **PRODUCTS)],
        "QuantizeLinear",
        {"batch": True},
        STORED_STEPS,
    ),
    "operators": (
        "bert",
        [static(quant_format=OPERATORS, **UINT8, **PRODUCTS)],
        "QLinearMatMul",
        {"batch": True},
        STORED_STEPS,
    ),
    "4 bits": ("bert", [four_bits()], "MatMulNBits", PADDED, FLOAT32),
    "4 bits in int8": ("bert", [four_bits(accuracy_level=4)], "MatMulNBits", PADDED, INT8),
    "4 bits qdq": (
        "bert",
        [to_opset_21, four_bits(is_symmetric=True, quant_format=QDQ)],
        "DequantizeLinear",
        PADDED,
        INT8,
    ),
    "vision": (
        "vision",
        [],
        "BatchNormalization InstanceNormalization MaxPool AveragePool Resize",
        {"batch": True},
        FLOAT32,
    ),
    "vision saved": ("vision", [saved_by_the_runtime], "FusedConv FusedGemm Gelu", {"batch": True}, FLOAT32),
    "vision float16": ("vision", [float16], "Conv Cast", {"batch": True}, FLOAT16),
    "vision dynamic": (
        "vision",
        [dynamic(weight_type=quantization.QuantType.QUInt8)],
        "ConvInteger",
        {"batch": True},
        INT8,
    ),
    "vision qdq": (
        "vision",
        [static(quant_format=QDQ, per_channel=True)],
        "QuantizeLinear",
        {"batch": True},
        STORED_STEPS,
    ),
    "vision operators": (
        "vision",
        [static(quant_format=OPERATORS, **UINT8)],
        "QLinearConv QLinearAdd QGemm",
        {"batch": True},
        STORED_STEPS,
    ),
}


def run(engine, path, inputs, **options):
    """The relative error to ONNX Runtime, where there is no padding, and the plan."""
    call = engine.bind(engine.compile(opserve.from_onnx(path).to_dict(), **options), inputs)
    found, expected = call.run()["y"], onnx_runtime(path)(inputs)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    real = inputs["attention_mask"] == 1 if "attention_mask" in inputs else ...
    return np.linalg.norm((found - expected)[real]) / np.linalg.norm(expected[real]), call.explain()


@pytest.mark.parametrize("name", CASES)
def test_what_the_tools_write(name, originals, engine, tmp_path):
    kind, tools, written, options, tolerance = CASES[name]
    path = originals[kind]
    for index, tool in enumerate(tools):
        tool(path, path := tmp_path / f"{index}.onnx")
    assert set(written.split()) <= {node.op_type for node in onnx.load(path).graph.node}
    error, plan = run(engine, path, texts(4, 23) if kind == "bert" else images(3, 41, 26), **options)
    assert error < tolerance and not plan["notes"]
    if options is PADDED:
        assert sum(step["op"] == "attention" for step in plan["steps"]) == 2
    if tolerance in (INT8, STORED_STEPS):
        assert "int8" in {step.get("precision") for step in plan["steps"]}


@pytest.mark.parametrize("dynamo", [False, True])
def test_sizes_that_the_exporter_named(dynamo, engine, tmp_path):
    axes = dict.fromkeys([0, 1], torch.export.Dim.DYNAMIC) if dynamo else [0, 1]
    path = export(tmp_path / "m.onnx", Bert("sdpa"), texts(), axes, opset=18, dynamo=dynamo)
    error, plan = run(engine, path, tokens(NAMES, 4, 23), **PADDED)
    assert error < FLOAT32 and not plan["notes"]


def test_assignment_and_squeeze(engine, tmp_path):
    ids = texts()["input_ids"]
    path = export(tmp_path / "m.onnx", Shifted(), {"ids": ids}, {0: "batch", 1: "time"})
    assert {"ScatterND", "ScatterElements", "If"} <= {node.op_type for node in onnx.load(path).graph.node}
    assert run(engine, path, {"ids": ids[:2, :7]})[0] == 0
