"""How each library runs the kernel workloads. Each is imported only in its own process."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .harness import Arrays, Library, Way
from .kernels import Attention, Kernel, LayerNorm, Matmul


def opserve(work: Kernel, inputs: Arrays, threads: int) -> Sequence[Way]:
    from opserve_engine import Engine

    engine = Engine(threads=threads)
    op = {Attention: "attention", LayerNorm: "layer_norm", Matmul: "matmul"}[type(work)]
    attrs = {"causal": work.kind == "causal"} if isinstance(work, Attention) else {}
    if "grad" not in inputs:
        return [lambda: [engine.run_op(op, inputs, attrs)["out"]]]
    given = {name: inputs[name] for name in "qkv"}
    graph = engine.compile(
        {
            "inputs": {name: {"dtype": "float32", "shape": x.shape} for name, x in given.items()},
            "nodes": [{"op": op, "inputs": {name: name for name in given}, "attrs": attrs, "outputs": ["out"]}],
            "outputs": ["out"],
        }
    )

    def both_ways() -> list[Any]:
        result = engine.run(graph, given, grad={"of": "out", "wrt": list(given), "seed": inputs["grad"]})
        return [result["out"], *(result.grads or {}).values()]

    return [both_ways]


def onnx_model(
    op: str, inputs: Sequence[str], arrays: Arrays, outputs: Sequence[str] = ("out",), **attrs: Any
) -> bytes:
    from onnx import TensorProto, helper

    types = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in arrays.items()
    ]
    results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
    graph = helper.make_graph([helper.make_node(op, inputs, outputs, **attrs)], op, types, results)
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model: bytes = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    return model


def onnx_session(model: bytes | str, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def onnx_runtime(work: Kernel, inputs: Arrays, threads: int) -> Sequence[Way]:
    def way(op: str, names: Sequence[str], arrays: Arrays, outputs: Sequence[str] = ("out",), **attrs: Any) -> Way:
        session = onnx_session(onnx_model(op, names, arrays, outputs, **attrs), threads)
        return lambda: session.run(["out"], arrays)

    if not isinstance(work, Attention):
        return [way("MatMul" if isinstance(work, Matmul) else "LayerNormalization", list(inputs), inputs)]
    if work.backward:
        return []
    (batch, heads, queries, depth), causal = work.shape, int(work.kind == "causal")
    standard = dict(inputs)
    if "mask" in inputs:
        standard["mask"] = np.repeat(inputs["mask"], queries, axis=2)
    ways = [way("Attention", list(standard), standard, is_causal=causal)]

    # The contributed ops want time before heads. Their inputs are laid out beforehand, and their result is only viewed.
    def contributed(
        op: str, names: Sequence[str], arrays: Arrays, outputs: Sequence[str] = ("out",), **attrs: Any
    ) -> Way:
        run = way(op, names, arrays, outputs, domain="com.microsoft", num_heads=heads, **attrs)
        return lambda: [run()[0].reshape(batch, queries, heads, depth).swapaxes(1, 2)]

    joined = {name: inputs[name].swapaxes(1, 2).reshape(batch, -1, heads * depth).copy() for name in "qkv"}
    padding = {"lengths": work.lengths()} if work.kind == "padded" else {}
    for arrays in (joined, {"q": joined["q"], "k": inputs["k"], "v": inputs["v"]}):
        names = ["q", "k", "v", "", *padding]
        ways.append(contributed("MultiHeadAttention", names, {**arrays, **padding}, unidirectional=causal))
    if causal:
        lengths = {"last": np.full(batch, queries - 1, np.int32), "total": np.array([queries], np.int32)}
        names, outputs = [*joined, "", "", *lengths], ["out", "present_k", "present_v"]
        ways.append(contributed("GroupQueryAttention", names, joined | lengths, outputs, kv_num_heads=heads))
    return ways


def openvino_request(model: Any, threads: int, precision: str | None = "f32") -> Any:
    """With no precision it takes its default, which is bfloat16 where the processor has it."""
    import openvino

    config = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    config |= {"INFERENCE_PRECISION_HINT": precision} if precision else {}
    return openvino.Core().compile_model(model, "CPU", config).create_infer_request()


def openvino(work: Kernel, inputs: Arrays, threads: int) -> Sequence[Way]:
    import openvino.opset13 as ops
    from openvino import Model

    if "grad" in inputs:
        return []
    fed = {name: x for name, x in inputs.items() if name not in ("gain", "bias")}
    parameters = [ops.parameter(x.shape, x.dtype) for x in fed.values()]
    if isinstance(work, Attention):
        out = ops.scaled_dot_product_attention(*parameters, causal=work.kind == "causal")
    elif isinstance(work, Matmul):
        out = ops.matmul(*parameters, False, False)
    else:
        normal = ops.mvn(parameters[0], np.array([1]), True, 1e-5, "inside_sqrt")
        out = ops.add(ops.multiply(normal, inputs["gain"][None]), inputs["bias"][None])
    request, arrays = openvino_request(Model([out], parameters), threads), list(fed.values())
    return [lambda: request.infer(arrays, share_inputs=True, share_outputs=True).to_tuple()]


def pytorch(work: Kernel, inputs: Arrays, threads: int) -> Sequence[Way]:
    import torch
    from torch.nn import functional

    torch.set_num_threads(threads)
    x = {name: torch.from_numpy(array) for name, array in inputs.items()}
    if isinstance(work, Matmul):
        return [lambda: [torch.bmm(x["a"], x["b"])]]
    if isinstance(work, LayerNorm):
        return [lambda: [functional.layer_norm(x["x"], work.shape[1:], x["gain"], x["bias"])]]
    q, k, v = (x[name].requires_grad_(work.backward) for name in "qkv")

    def attend() -> list[Any]:
        out = functional.scaled_dot_product_attention(q, k, v, x.get("mask"), is_causal=work.kind == "causal")
        return [out.detach(), *(torch.autograd.grad(out, (q, k, v), x["grad"]) if work.backward else ())]

    return [attend]


def numpy(work: Kernel, inputs: Arrays, threads: int) -> Sequence[Way]:
    from threadpoolctl import threadpool_limits

    threadpool_limits(threads)

    def attend(causal: Any) -> list[Any]:
        scores = inputs["q"] * np.float32(inputs["q"].shape[-1] ** -0.5) @ inputs["k"].swapaxes(-1, -2)
        if (visible := inputs.get("mask", causal)) is not None:
            np.copyto(scores, -np.inf, where=~visible)
        scores -= scores.max(-1, keepdims=True)
        np.exp(scores, out=scores)
        return [scores @ inputs["v"] / scores.sum(-1, keepdims=True)]

    def normalize() -> list[Any]:
        x = inputs["x"] - inputs["x"].mean(-1, keepdims=True)
        return [x / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(1e-5)) * inputs["gain"] + inputs["bias"]]

    if isinstance(work, Attention):
        causal = np.tri(work.shape[2], dtype=bool) if work.kind == "causal" else None
        return [] if work.backward else [lambda: attend(causal)]
    return [normalize if isinstance(work, LayerNorm) else lambda: [inputs["a"] @ inputs["b"]]]


LIBRARIES: Mapping[str, Library] = {
    "opserve": opserve,
    "ONNX Runtime": onnx_runtime,
    "OpenVINO": openvino,
    "PyTorch": pytorch,
    "NumPy": numpy,
}
