"""Ops and gradients. Sizes are a row or an image, and ten times a usual batch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import opserve

from .feature import Caller, Feature
from .harness import Arrays, Way
from .libraries import onnx_model, onnx_session, openvino_request


def _normal(*shape: int) -> Any:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _weights(*shape: int) -> Any:
    return _normal(*shape) / np.float32(np.prod(shape[1:]) ** 0.5)


def _indices(below: int, *shape: int) -> Any:
    return np.random.default_rng(shape).integers(0, below, shape)


def _as_json(inputs: Arrays) -> dict[str, Any]:
    return {name: {"dtype": x.dtype.name, "shape": x.shape, "data": x.ravel()} for name, x in inputs.items()}


def _from_json(tensors: Mapping[str, Any]) -> list[Any]:
    return [np.array(x["data"], x["dtype"]) for x in tensors.values()]


@dataclass(frozen=True)
class Kind:
    op: str
    sizes: tuple[int, int]
    inputs: Callable[[int], Arrays]
    in_pytorch: Callable[..., Any]
    """Takes torch, and then the inputs."""
    attrs: dict[str, Any] = field(default_factory=dict)
    onnx_op: str | None = None
    """One with the same inputs and attrs."""


def _attend(torch: Any, queries: Any, keys: Any, values: Any) -> Any:
    """In ND4J's layout, with time last."""
    return torch.nn.functional.scaled_dot_product_attention(queries.mT, keys.mT, values.mT).mT.contiguous()


def _attend_with_heads(torch: Any, *inputs: Any) -> Any:
    heads = (torch.einsum("hpf,bft->bhpt", weights, x) for x, weights in zip(inputs[:3], inputs[3:6], strict=True))
    return inputs[6].T @ _attend(torch, *heads).flatten(1, 2)


def _sequences(*shape: int) -> dict[str, Any]:
    return dict(zip(("queries", "keys", "values"), _normal(3, *shape), strict=True))


KINDS = {
    "softmax {},1000": Kind(
        "softmax", (1, 640), lambda n: {"x": _normal(n, 1000)}, lambda _, x: x.softmax(-1), {}, "Softmax"
    ),
    "conv 3×3 of {},48,28,28": Kind(
        "conv",
        (1, 40),
        lambda n: {"x": _normal(n, 48, 28, 28), "filters": _weights(56, 48, 3, 3), "bias": _normal(56)},
        lambda torch, *inputs: torch.conv2d(*inputs, padding=1),
        {"pads": [1, 1, 1, 1]},
        "Conv",
    ),
    "conv 5×5, depthwise, of {},48,28,28": Kind(
        "conv",
        (1, 40),
        lambda n: {"x": _normal(n, 48, 28, 28), "filters": _weights(48, 1, 5, 5)},
        lambda torch, *inputs: torch.conv2d(*inputs, padding=2, groups=48),
        {"pads": [2, 2, 2, 2], "group": 48},
        "Conv",
    ),
    "max_pool 3×3 of {},48,28,28": Kind(
        "max_pool",
        (1, 40),
        lambda n: {"x": _normal(n, 48, 28, 28)},
        lambda torch, x: torch.max_pool2d(x, 3, 2, 1),
        {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]},
        "MaxPool",
    ),
    "scatter_nd, adding {} rows of 96": Kind(
        "scatter_nd",
        (50, 10_000),
        lambda n: {"x": _normal(n // 5, 96), "indices": _indices(n // 5, n, 1), "updates": _normal(n, 96)},
        lambda _, x, indices, updates: x.index_add(0, indices[:, 0], updates),
        {"reduction": "add"},
        "ScatterND",
    ),
    "scatter_elements, adding {},300": Kind(
        "scatter_elements",
        (1, 1280),
        lambda n: {"x": _normal(n, 500), "indices": _indices(500, n, 300), "updates": _normal(n, 300)},
        lambda _, x, indices, updates: x.scatter_add(1, indices, updates),
        {"axis": 1, "reduction": "add"},
        "ScatterElements",
    ),
    "top_k, 10 of {},20000": Kind(
        "top_k", (1, 80), lambda n: {"x": _normal(n, 20_000)}, lambda _, x: x.topk(10), {"k": 10}
    ),
    "ND4J's dot_product_attention {},4,40,50": Kind(
        "dot_product_attention", (1, 80), lambda n: _sequences(n, 4, 40, 50), _attend
    ),
    "ND4J's multi_head_dot_product_attention {},160,50": Kind(
        "multi_head_dot_product_attention",
        (1, 80),
        lambda n: (
            _sequences(n, 160, 50)
            | dict(zip(("wq", "wk", "wv"), 12 * _weights(3, 4, 40, 160), strict=True))
            | {"wo": _weights(160, 160)}
        ),
        _attend_with_heads,
    ),
    "ND4J's layer_norm {},160,50, channels first": Kind(
        "layer_norm",
        (1, 160),
        lambda n: {"x": _normal(n, 160, 50), "gain": _normal(160), "bias": _normal(160)},
        lambda torch, x, gain, bias: torch.layer_norm(x.mT, [160], gain, bias).mT.contiguous(),
        {"axes": [1], "channels_first": True},
    ),
}


class Op(Feature):
    """/v2 and the command line call it as a registered graph of one node."""

    @property
    def kind(self) -> Kind:
        return KINDS[self.title]

    def inputs(self) -> Arrays:
        return self.kind.inputs(self.size)

    def register(self, client: opserve.Client) -> None:
        inputs, graph = self.inputs(), opserve.Graph()
        given = {name: graph.input(name, x.dtype.name, x.shape) for name, x in inputs.items()}
        results = getattr(graph, self.kind.op)(**given, **self.kind.attrs)
        for index, result in enumerate(results if isinstance(results, tuple) else [results]):
            graph.output(f"out{index}", result)
        client.register("feature", graph)

    def in_process(self, inputs: Arrays, caller: Caller) -> Way:
        op, attrs = self.kind.op, self.kind.attrs
        return lambda: list(caller.engine.run_op(op, inputs, attrs).values())

    def sdk_call(self, client: Any, inputs: Arrays) -> Any:
        return getattr(client.ops, self.kind.op)(**inputs, **self.kind.attrs)

    def from_sdk(self, returned: Any) -> list[Any]:
        return list(returned) if isinstance(returned, tuple) else [returned]

    def json(self, inputs: Arrays, caller: Caller) -> Way:
        route, body = f"/v1/ops/{self.kind.op}", {"inputs": _as_json(inputs), "attrs": self.kind.attrs}
        return lambda: _from_json(caller.post(route, body)["outputs"])

    def v2(self, inputs: Arrays, caller: Caller) -> Way:
        return lambda: list(caller.infer(inputs).values())

    def command(self, inputs: Arrays, caller: Caller) -> Way:
        np.savez(given := caller.folder / "inputs.npz", **inputs)

        def run() -> list[Any]:
            caller.command("run", "feature", given, "-o", caller.folder / "outputs.npz")
            with np.load(caller.folder / "outputs.npz") as outputs:
                return list(outputs.values())

        return run

    def pytorch(self, inputs: Arrays, caller: Caller) -> Way:
        torch, function = caller.torch, self.kind.in_pytorch
        tensors = list(map(torch.from_numpy, inputs.values()))
        return lambda: self.from_sdk(function(torch, *tensors))

    def _in_onnx(self, inputs: Arrays) -> tuple[bytes, Arrays]:
        """A peer's user has filters as constants, which it lays out beforehand."""
        import onnx

        fed = {name: x for name, x in inputs.items() if name not in ("filters", "bias")}
        model = onnx.load_from_string(onnx_model(self.kind.onnx_op or "", list(inputs), fed, **self.kind.attrs))
        model.graph.initializer.extend(onnx.numpy_helper.from_array(inputs[name], name) for name in inputs.keys() - fed)
        return model.SerializeToString(), fed

    def onnx_runtime(self, inputs: Arrays, caller: Caller) -> Way | None:
        # Its threads race where ScatterND adds to one row twice.
        if self.kind.onnx_op in (None, "ScatterND"):
            return None
        model, fed = self._in_onnx(inputs)
        session = onnx_session(model, caller.threads)
        return lambda: session.run(None, fed)

    def openvino(self, inputs: Arrays, caller: Caller) -> Way | None:
        import openvino

        if not self.kind.onnx_op:
            return None
        model, fed = self._in_onnx(inputs)
        request = openvino_request(openvino.Core().read_model(model), caller.threads)
        return lambda: request.infer(fed, share_inputs=True, share_outputs=True).to_tuple()


@dataclass(frozen=True)
class Gradient(Feature):
    """A registered classifier's loss, differentiated by all its weights."""

    is_convolutional: bool

    @property
    def weights(self) -> dict[str, Any]:
        if self.is_convolutional:
            return {"w1": _weights(16, 3, 3, 3), "w2": _weights(32, 16, 3, 3), "w3": _weights(10, 32 * 8 * 8)}
        return {"w1": _weights(300, 200), "w2": _weights(300, 300), "w3": _weights(10, 300)}

    @property
    def _asked(self) -> dict[str, Any]:
        return {"of": "loss", "wrt": ["w1", "w2", "w3"]}

    def inputs(self) -> Arrays:
        x = _normal(self.size, 3, 32, 32) if self.is_convolutional else _normal(self.size, 200)
        return {"x": x, "labels": _indices(10, self.size, 1)}

    def _graph(self) -> opserve.Graph:
        g = opserve.Graph()
        x, labels = (g.input(name, x.dtype.name, ["batch", *x.shape[1:]]) for name, x in self.inputs().items())
        *hidden, last = (g.constant(name, weights) for name, weights in self.weights.items())
        for weights in hidden:
            if self.is_convolutional:
                x = g.max_pool(g.gelu(g.conv(x, weights, pads=[1, 1, 1, 1])), kernel_shape=[2, 2], strides=[2, 2])
            else:
                x = g.gelu(g.matmul(x, weights, transpose_b=True))
        scores = g.log_softmax(g.matmul(g.reshape(x, shape=["batch", -1]), last, transpose_b=True))
        g.output("loss", -g.reduce_mean(g.gather_elements(scores, labels, axis=1)))
        return g

    def register(self, client: opserve.Client) -> None:
        client.register("feature", self._graph())

    def in_process(self, inputs: Arrays, caller: Caller) -> Way:
        graph = caller.engine.compile(self._graph().to_dict())
        return lambda: list(caller.engine.run(graph, inputs, grad=self._asked).grads.values())

    def sdk_call(self, client: Any, inputs: Arrays) -> Any:
        return client.graph("feature").grad(inputs, **self._asked)

    def from_sdk(self, returned: Any) -> list[Any]:
        return list(returned.values())

    def json(self, inputs: Arrays, caller: Caller) -> Way:
        body = {"inputs": _as_json(inputs), "grad": self._asked}
        return lambda: _from_json(caller.post("/v1/graphs/feature/run", body)["grads"])

    def pytorch(self, inputs: Arrays, caller: Caller) -> Way:
        torch, functional = caller.torch, caller.torch.nn.functional
        given, labels = map(torch.from_numpy, inputs.values())
        *hidden, last = weights = [torch.from_numpy(each).requires_grad_() for each in self.weights.values()]

        def gradients() -> Any:
            x = given
            for each in hidden:
                if self.is_convolutional:
                    x = torch.max_pool2d(functional.gelu(torch.conv2d(x, each, padding=1)), 2)
                else:
                    x = functional.gelu(x @ each.T)
            return torch.autograd.grad(functional.cross_entropy(x.flatten(1) @ last.T, labels[:, 0]), weights)

        return gradients


FEATURES: list[Feature] = [
    *(Op(title, size) for title, kind in KINDS.items() for size in kind.sizes),
    *(Gradient("grad of an MLP, a batch of {}", size, is_convolutional=False) for size in (1, 640)),
    *(Gradient("grad of a CNN, a batch of {}", size, is_convolutional=True) for size in (1, 320)),
]
