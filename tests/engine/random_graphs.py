"""Seeded random graphs on the named sizes "b" and "t", and a way to run them with no planning at all."""

import random
from contextlib import suppress

import numpy as np

from opserve_engine import Invalid

from .graphs import Builder, normal
from .table.case import each, tensors

# No other size of a new graph has these values, so a size that has one is known by its name.
USUAL = {"b": 5, "t": 7}
SHAPES = {"x": ["b", "t", 8], "y": ["b", "t", 8], "z": ["t", 8], "scores": ["b", 1, "t"]}


def feeds_for(sizes, dtype):
    shapes = {name: [sizes.get(size, size) for size in shape] for name, shape in SHAPES.items()}
    return {name: normal(*shape, dtype=dtype, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}


def run_node(engine, node, values, sizes):
    def sized(attr):
        return [*map(sized, attr)] if isinstance(attr, list) else sizes.get(attr, attr)

    attrs = {name: sized(attr) for name, attr in node["attrs"].items()}
    results = engine.run_op(node["op"], each(values.get, node["inputs"]), attrs)
    values.update(zip(node["outputs"], tensors(results).values(), strict=False))


def run_unplanned(engine, graph, feeds, sizes):
    values = graph["constants"] | feeds
    for node in graph["nodes"]:
        run_node(engine, node, values, sizes)
    return values


class RandomGraph:
    """Tries random steps, and keeps those that the ops accept at the usual sizes."""

    def __init__(self, engine, seed, dtype, steps=10):
        self.random, self.dtype, self.g = random.Random(seed), dtype, Builder()
        self.values = feeds_for(USUAL, dtype)
        self.pool = [self.g.input(name, x, SHAPES[name]) for name, x in self.values.items()]
        kinds = [self.unary, self.binary, self.binary, self.view, self.view, self.join, self.product, self.product,
                 self.norm, self.reduction, self.attention, self.pick, self.from_shape]  # fmt: skip
        while len(self.pool) < len(SHAPES) + steps:
            known = len(self.g.nodes)
            x = self.pool[-1] if self.random.random() < 0.5 else self.any()
            with suppress(Invalid):
                made = self.random.choice(kinds)(x, self.values[x].shape)
                self.values |= self.g.constants
                for node in self.g.nodes[known:]:
                    run_node(engine, node, self.values, USUAL)
                if self.values[made].ndim in range(2, 6) and 0 < self.values[made].size < 3000:
                    self.pool.append(made)
                    continue
            del self.g.nodes[known:]
        read = {name for node in self.g.nodes for name in tensors(node["inputs"]).values()}
        self.outputs = [name for name in self.pool[len(SHAPES) :] if name not in read or self.random.random() < 0.2]
        self.g.constants = {name: x for name, x in self.g.constants.items() if name in read}
        self.graph = self.g.graph(*self.outputs)

    def one_of(self, *options):
        return self.random.choice(options)

    def any(self):
        return self.random.choice(self.pool)

    def axis(self, shape):
        return self.random.randrange(-len(shape), len(shape))

    def weight(self, *shape):
        """A constant of this shape, but of size 1 where that depends on the call."""
        shape = [size if size in (2, 3, 4, 8, 40) else 1 for size in shape]
        return normal(*shape, dtype=self.dtype, seed=self.random.randrange(99)) / 2

    def unary(self, x, shape):
        return getattr(self.g, self.one_of("tanh", "sigmoid", "gelu", "swish", "sin", "neg", "identity", "softplus"))(x)

    def binary(self, x, shape):
        other = self.one_of(self.any(), self.any(), x, self.weight(shape[-1]), 0.5, 1.0)
        if self.random.random() < 0.2:
            return self.g.where(self.g.less(self.one_of("x", "z", "scores"), 0.1), x, other)
        return getattr(self.g, self.one_of("add", "add", "sub", "mul"))(*self.one_of((x, other), (other, x)))

    def view(self, x, shape):
        g, axis = self.g, self.axis(shape)
        named = [{5: "b", 7: "t"}.get(size, size) for size in shape]
        bounds = (0, 1, 2, 6, -1, -2, -6, 2**62, -(2**62), "t", "b")
        start, end, step = self.one_of(*bounds), self.one_of(*bounds), self.one_of(1, 1, 2, -1, -3)
        return self.one_of(
            lambda: g.transpose(x, perm=self.random.sample(range(len(shape)), len(shape))),
            lambda: g.transpose(x, perm=self.random.sample(range(len(shape)), len(shape))),
            lambda: g.slice(x, starts=[start], ends=[end], steps=[step], axes=[axis]),
            lambda: g.slice(x, starts=[start], ends=[end], steps=[step], axes=[axis]),
            lambda: g.reshape(x, shape=self.one_of([*named[:-1], 2, -1], [-1, named[-1]], [0, -1], named[::-1])),
            lambda: g.flatten(x, axis=axis),
            lambda: g.unsqueeze(x, axes=[axis]),
            lambda: g.expand(x, shape=[self.one_of(2, "b", "t") if size == 1 else 1 for size in (1, *shape)]),
            lambda: self.random.choice(g.node("split", {"x": x}, {"axis": axis, "num_outputs": 2}, results=2)),
        )()

    def join(self, x, shape):
        g, axis = self.g, self.axis(shape)
        return self.one_of(
            lambda: g.concat([x, self.one_of(x, self.any())], axis=axis),
            lambda: g.pad(x, pads=[self.one_of(0, 1, -1), self.one_of(2, -1, "b")], axes=[axis]),
            lambda: g.tile(x, repeats=[self.one_of(1, 1, 2) for _ in shape]),
        )()

    def product(self, x, shape):
        g = self.g
        if self.random.random() < 0.5:
            return g.matmul(x, self.any(), transpose_a=self.one_of(False, True), transpose_b=self.one_of(False, True))
        width = self.one_of(3, 8, 8, 40)
        y = g.matmul(x, self.weight(shape[-1], width))
        return g.add(y, self.weight(width)) if self.random.random() < 0.5 else y

    def norm(self, x, shape):
        g, axis = self.g, self.one_of(-1, self.axis(shape))
        return self.one_of(
            lambda: g.layer_norm(x, self.weight(shape[-1]), self.weight(shape[-1]), axes=[axis], epsilon=0.1),
            lambda: g.rms_norm(x, axes=[axis], epsilon=0.1),
            lambda: g.softmax(x, axis=axis),
            lambda: g.log_softmax(x, axis=axis),
        )()

    def reduction(self, x, shape):
        if self.random.random() < 0.2:
            return self.g.cum_sum(x, axis=self.axis(shape), reverse=self.one_of(False, True))
        axes = self.random.sample(range(len(shape)), self.one_of(1, 1, 2))
        op = self.one_of("reduce_sum", "reduce_sum", "reduce_mean", "reduce_max")
        return getattr(self.g, op)(x, axes=axes, keepdims=self.one_of(True, True, False))

    def attention(self, x, shape):
        g, k = self.g, self.one_of(x, self.any())
        if self.random.random() < 0.5:
            scores = g.mul(g.matmul(x, k, transpose_b=True), 0.3)
            return g.matmul(g.softmax(self.one_of(scores, g.add(scores, "scores"))), k)
        q, k = (g.reshape(part, shape=[0, 0, -1, 4]) for part in (x, k))
        return g.attention(q, k, k, layout=self.one_of("bthd", "bhtd"), causal=self.one_of(False, True))

    def pick(self, x, shape):
        g, axis = self.g, self.axis(shape)
        return self.one_of(
            lambda: g.gather(x, np.array(self.one_of([0, -1, 0], -1, [[1, 0]])), axis=axis),
            lambda: g.trilu(x, k=self.one_of(0, -1, "b")),
            lambda: g.top_k(x, k=self.one_of(1, 2, "t"), axis=axis),
        )()

    def from_shape(self, x, shape):
        """Arithmetic on a tensor's own sizes, as exported models are full of."""
        g, axis = self.g, self.axis(shape)
        size = g.gather(g.shape(x), np.array([axis]))
        op = self.one_of("add", "sub", "mul", "div", "mod", "max", "min")
        number = getattr(g, op)(*self.random.sample([size, np.array([self.one_of(2, 3, 6, -2)])], 2))
        if self.random.random() < 0.3:
            number = g.where(getattr(g, self.one_of("less", "equal"))(number, size), number, g.neg(size))
        return self.one_of(
            lambda: g.node("slice", {"x": x, "ends": number}, {"starts": [0], "axes": [axis]})[0],
            lambda: g.node("slice", {"x": x, "starts": number}, {"ends": [2**62], "axes": [axis]})[0],
            lambda: g.node("reshape", {"x": x, "shape": g.concat([np.array([-1]), size], axis=0)})[0],
            lambda: g.node("gather", {"x": x, "indices": g.node("range", {"limit": number})[0]}, {"axis": axis})[0],
            lambda: g.mul(x, g.cast(number, to=self.dtype)),
        )()
