"""Layers with weights, as nodes of a graph. A layer is named as in the checkpoint, and so are its constants."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from .. import wire
from .._graph import Graph, Value
from ..errors import Invalid
from .checkpoint import ADAPTER, Checkpoint, Weight
from .settings import Settings

Activation = Callable[[Value], Value]

# By transformers' names.
ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(["gelu", "gelu_python"], lambda x: x.graph.gelu(x)),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], lambda x: x.graph.gelu(x, approximate="tanh")),
    **dict.fromkeys(["silu", "swish"], lambda x: x.graph.swish(x)),
    "quick_gelu": lambda x: x * x.graph.sigmoid(x * 1.702),
    "relu": lambda x: x.graph.relu(x),
    "tanh": lambda x: x.graph.tanh(x),
    "sigmoid": lambda x: x.graph.sigmoid(x),
    "linear": lambda x: x,
}


def activation(config: Settings, key: str, default: str) -> Activation:
    return ACTIVATIONS[config.choice(key, ACTIVATIONS, default)]


def _check_shape(name: str, stored: Sequence[int], wanted: Sequence[int]) -> None:
    have, want = ([size for size in shape if size != 1] for shape in (stored, wanted))
    if len(have) != len(want) or any(other not in (size, -1) for size, other in zip(have, want, strict=True)):
        sizes = ", ".join("more than 1" if size == -1 else str(size) for size in wanted)
        raise Invalid(f"the weight {name} is {list(stored)}, but the model calls for [{sizes}]")


class Layers:
    """Activations are float32. Weights keep the checkpoint's format, which the engine widens as it reads them.

    A weight's name may follow one of `prefixes` in the checkpoint. `namespace` sets a second checkpoint's apart.
    """

    def __init__(self, graph: Graph, checkpoint: Checkpoint, prefixes: Sequence[str] = (), namespace: str = "") -> None:
        self.graph, self._checkpoint = graph, checkpoint
        self._prefixes, self._namespace = prefixes, namespace
        self._twins: dict[str, str] = {}

    def tie(self, name: str, other: str) -> None:
        """Either may be the one that was saved. An adapter still changes each by itself."""
        self._twins |= {name: other, other: name}

    def has(self, name: str) -> bool:
        return self._stored_name(name) is not None

    def shape(self, name: str) -> tuple[int, ...]:
        return self._stored(name).shape

    def rows(self, name: str) -> int:
        return len(self._stored(name).data)

    def weight(self, name: str, shape: Sequence[int] | None = None, *, inputs_first: bool = False) -> Value:
        """A matrix is [outputs, inputs], unless it has its `inputs_first`.

        An axis of 1 would be repeated to fit whatever it meets, so a weight that may have one needs its `shape`, in
        which -1 is any other size. Files differ in whether they store such axes, and the result has those of `shape`.
        """
        weight, stored = self._widened(self._constant(name, shape), name), self.shape(name)
        weight = self._merged(weight, name, stored, inputs_first) if self._is_adapted(name) else weight
        is_as_stored = shape is None or [size == 1 for size in shape] == [size == 1 for size in stored]
        return weight if is_as_stored else self.graph.reshape(weight, list(shape or ()))

    def adapted(self, weight: Value, name: str, shape: tuple[int, ...]) -> Value:
        """A weight that was joined or cut from stored ones, and that an adapter may know by this name."""
        return self._merged(weight, name, shape) if self._is_adapted(name) else weight

    def joined(self, names: Sequence[str]) -> Value:
        """Weights of one shape and format, one below the other. They are widened as one, however many they are."""
        formats = [(x.shape, x.data.dtype, x.block_format) for x in map(self._stored, names)]
        if odd := next((name for name, own in zip(names, formats, strict=True) if own != formats[0]), None):
            raise Invalid(f"the weights {names[0]} and {odd} must have the same shape and type")
        if any(map(self._is_adapted, names)):
            return self.graph.concat([self.weight(name) for name in names], axis=0)
        return self._widened(self.graph.concat([self._constant(name) for name in names], axis=0), names[0])

    def bias(self, layer: str, outputs: int = -1) -> Value | None:
        has_one = self.takes_bias(layer) and self.has(f"{layer}.bias")
        return self.weight(f"{layer}.bias", [outputs]) if has_one else None

    def takes_bias(self, layer: str) -> bool:
        """transformers passes over a stored bias that the config leaves no place for."""
        return True

    def embedding(self, ids: Value | wire.Array, layer: str, rows: int = -1) -> Value:
        """Give its number of `rows` if that may be 1."""
        if self._is_adapted(name := f"{layer}.weight"):
            return self.graph.gather(self.weight(name, (rows, -1)), ids)
        return self._widened(self.graph.gather(self._constant(name, (rows, -1)), ids), name)

    def linear(self, x: Value, layer: str, outputs: int = -1) -> Value:
        """Give its number of `outputs` if that may be 1."""
        return self.biased(self.product(x, layer, outputs), layer, outputs)

    def product(self, x: Value, layer: str, outputs: int = -1) -> Value:
        return self.graph.matmul(x, self.weight(f"{layer}.weight", (outputs, -1)), transpose_b=True)

    def inputs_first_linear(self, x: Value, layer: str) -> Value:
        """One whose weight transformers stores as [inputs, outputs]."""
        if self._checkpoint.has_outputs_first:
            return self.linear(x, layer)
        return self.biased(x @ self.weight(f"{layer}.weight", inputs_first=True), layer)

    def split_linear(self, x: Value, layer: str, parts: int | Sequence[int], apart: Sequence[str] = ()) -> list[Value]:
        """Several layers whose weights are stored as one: so many equal parts, or parts with these numbers of outputs.

        Each is a product of its own, to fuse with what follows. An adapter may know equal parts by the names `apart`.
        """
        g, name, bias = self.graph, f"{layer}.weight", self.bias(layer)
        split = partial(g.split, num_outputs=parts) if isinstance(parts, int) else partial(g.split, split=list(parts))
        if self._is_adapted(name):
            weights = split(self.weight(name))
        else:  # cut as it is stored, so that blocks stay blocks
            weights = [self._widened(part, name) for part in split(self._constant(name))]
        for at, own in enumerate(apart):
            weights[at] = self.adapted(
                weights[at], f"{own}.weight", (self.rows(name) // len(apart), *self.shape(name)[1:])
            )
        products = [g.matmul(x, weight, transpose_b=True) for weight in weights]
        return products if bias is None else [a + b for a, b in zip(products, split(bias), strict=True)]

    def biased(self, x: Value, layer: str, outputs: int = -1) -> Value:
        bias = self.bias(layer, outputs)
        return x if bias is None else x + bias

    def layer_norm(self, x: Value, layer: str, epsilon: float) -> Value:
        return self.graph.layer_norm(x, self.weight(f"{layer}.weight"), self.bias(layer), epsilon=epsilon)

    def rms_norm(self, x: Value, layer: str, epsilon: float) -> Value:
        return self.graph.rms_norm(x, self.weight(f"{layer}.weight"), epsilon=epsilon)

    def offset_rms_norm(self, x: Value, layer: str, epsilon: float) -> Value:
        """One whose gain is 1 + its weight."""
        gain = self.weight(f"{layer}.weight")
        return self.graph.rms_norm(x, gain if self._checkpoint.has_whole_gains else gain + 1, epsilon=epsilon)

    def number(self, name: str, most: float = math.inf) -> float:
        """A weight that is just one number, as it is stored."""
        data = self._stored(name).data
        if data.size != 1 or not -most < (number := float(data.item())) < most:
            raise Invalid(f"the weight {name} must be one number, between {-most} and {most}")
        return number

    def _is_adapted(self, name: str) -> bool:
        return self.has(f"{name}.lora_A") or self.has(f"{name}.lora_embedding_A")

    def _merged(self, weight: Value, name: str, shape: tuple[int, ...], inputs_first: bool = False) -> Value:
        """With LoRA's product added, to a matrix or to each of a stack. DoRA then gives each output a length."""
        g, is_table = self.graph, self.has(f"{name}.lora_embedding_A")
        a, b = (f"{name}.lora_{'embedding_' * is_table}{part}" for part in "AB")
        is_turned, magnitudes = is_table or inputs_first, f"{name}.lora_magnitude_vector"
        shape, rank = shape[:: -1 if is_turned else 1], self.shape(a)[-2:-1]
        wanted = {a: shape[:-2] + rank + shape[-1:], b: shape[:-1] + rank}
        wanted |= {magnitudes: shape[:1]} if self.has(magnitudes) else {}
        for part, sizes in wanted.items():
            if self.shape(part) != sizes:
                raise Invalid(f"the adapter's {part} is {list(self.shape(part))}, but its base calls for {list(sizes)}")
        merged = (weight.T if is_turned else weight) + self.weight(b, wanted[b]) @ self.weight(a, wanted[a])
        if self.has(magnitudes):
            merged *= self.weight(magnitudes, shape[:1])[:, None] / g.reduce_l2(merged, axes=[1], keepdims=True)
        return merged.T if is_turned else merged

    def _constant(self, name: str, shape: Sequence[int] | None = None) -> Value:
        own, stored = self._namespace + self._required_name(name), self._stored(name)
        _check_shape(own, stored.shape, [-1] * max(1, len(stored.shape)) if shape is None else shape)
        return self.graph[own] if own in self.graph else self.graph.constant(own, stored.data)

    def _widened(self, value: Value, weight: str) -> Value:
        data, _, block_format = self._stored(weight)
        if block_format:
            return self.graph.dequantize_blocks(value, format=block_format)
        return value if data.dtype == "float32" else self.graph.cast(value, "float32")

    def _stored(self, name: str) -> Weight:
        return self._checkpoint[self._required_name(name)]

    def _stored_name(self, name: str) -> str | None:
        """An adapter's weight takes the place of its base's."""
        return self._spelled(name, ADAPTER) or self._spelled(name) or self._spelled(self._twins.get(name, name))

    def _spelled(self, name: str, root: str = "") -> str | None:
        tensorflow = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
        spellings = (root + prefix + spelling for prefix in (*self._prefixes, "") for spelling in (name, tensorflow))
        return next((spelling for spelling in spellings if spelling in self._checkpoint), None)

    def _required_name(self, name: str) -> str:
        if (stored := self._stored_name(name)) is None:
            raise Invalid(f"the checkpoint lacks the weight {self._namespace}{name}, which its config and task need")
        return stored
