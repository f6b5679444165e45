"""Seeded random graphs on the named sizes "b" and "t", and a way to run them with no planning at all."""

import random
from contextlib import suppress
from functools import partial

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
    """Tries random steps, and keeps those that the ops accept at these sizes."""

    shapes, feeds_for = SHAPES, staticmethod(feeds_for)

    def __init__(self, engine, seed, dtype, steps=10, sizes=USUAL):
        self.random, self.dtype, self.g = random.Random(seed), dtype, Builder()
        self.names = {size: name for name, size in sizes.items()}
        self.values = self.feeds_for(sizes, dtype)
        for name, x in self.values.items():
            self.g.input(name, x, self.shapes[name])
        self.pool = [name for name, x in self.values.items() if x.dtype == dtype]
        given = len(self.pool)
        while len(self.pool) < given + steps:
            known = len(self.g.nodes)
            x = self.pool[-1] if self.random.random() < 0.5 else self.any()
            with suppress(Invalid):
                made = self.random.choice(self.kinds())(x, self.values[x].shape)
                self.values |= self.g.constants
                for node in self.g.nodes[known:]:
                    run_node(engine, node, self.values, sizes)
                value = self.values[made]
                if value.ndim in range(2, 6) and value.size < 3000 and (value.size or sizes is not USUAL):
                    self.pool.append(made)
                    continue
            del self.g.nodes[known:]
        read = {name for node in self.g.nodes for name in tensors(node["inputs"]).values()}
        self.outputs = [name for name in self.pool[given:] if name not in read or self.random.random() < 0.2]
        self.g.constants = {name: x for name, x in self.g.constants.items() if name in read}
        self.graph = self.g.graph(*self.outputs)

    def kinds(self):
        return [self.unary, self.binary, self.binary, self.view, self.view, self.join, self.product, self.product,
                self.norm, self.reduction, self.attention, self.pick, self.from_shape]  # fmt: skip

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
        named = [self.names.get(size, size) for size in shape]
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


class SizedGraph(RandomGraph):
    """With more of what depends on the very sizes, to be made at unusual ones."""

    def kinds(self):
        return [*super().kinds(), self.view, self.from_shape, self.against_itself, self.against_itself, self.wrapping]

    def against_itself(self, x, shape):
        g, axis = self.g, self.axis(shape)
        start, end = self.one_of(0, 1, 2, -1, -2, "b", "t"), self.one_of(1, 2, 3, 5, -1, -2, 2**62, "t")
        part = g.slice(x, starts=[start], ends=[end], axes=[axis])
        return self.one_of(
            lambda: g.mul(x, part),
            lambda: g.mul(part, normal(*self.one_of((2,), (3, 1), (2, 1, 1)), dtype=self.dtype)),
            lambda: g.concat([part, x], axis=self.axis(shape)),
            lambda: g.add(g.squeeze(part), self.any()),
            lambda: g.pad(x, part, pads=[1, 0], axes=[axis]),
            lambda: g.matmul(part, x, transpose_b=True),
        )()

    def wrapping(self, x, shape):
        g, dtype = self.g, self.one_of("int8", "int32", "int32", "int64", "int64")
        top = np.iinfo(dtype).max
        number = size = g.cast(g.gather(g.shape(x), np.array([self.axis(shape)])), to=dtype)
        for _ in range(3):
            other = self.one_of(size, np.array([self.one_of(0, 2, 3, 5, -1, top // 2, top - 1, -top)], dtype))
            number = getattr(g, self.one_of("mul", "add", "sub", "min", "max"))(*self.random.sample([number, other], 2))
        seven = np.array(7, dtype)
        small = self.one_of(lambda: g.less(number, g.sub(seven, seven)), lambda: g.mod(g.div(number, seven), seven))()
        return g.add(x, g.cast(small, to=self.dtype))


def with_fixed_sizes(graph, sizes):
    def fixed(item):
        return [*map(fixed, item)] if isinstance(item, list) else sizes.get(item, item)

    # Compiling checks every node that it can, while a call checks only those that it needs.
    needed, nodes = set(graph["outputs"]), []
    for node in reversed(graph["nodes"]):
        if needed.intersection(node["outputs"]):
            needed.update(tensors(node["inputs"]).values())
            nodes.insert(0, node | {"attrs": {name: fixed(x) for name, x in node["attrs"].items()}})
    inputs = {name: spec | {"shape": fixed(spec["shape"])} for name, spec in graph["inputs"].items()}
    return graph | {"inputs": inputs, "nodes": nodes}


class RandomEncoder(RandomGraph):
    """On rows of tokens under a mask. Most steps keep rows apart and the padding out, and some do not."""

    shapes = {"ids": ["b", "t"], "mask": ["b", "t"], "row": ["b", 8], "x": ["b", "t", 8]}  # noqa: RUF012

    @staticmethod
    def feeds_for(sizes, dtype, seed=0):
        """Masks are full, short, empty or full of holes. Now and then an id is out of range."""
        rng, (b, t) = np.random.default_rng(seed), (sizes["b"], sizes["t"])
        masks = np.ones((b, t)), np.arange(t) < rng.integers(0, t + 1, (b, 1)), rng.random((b, t)) < 0.6
        return {
            "ids": rng.integers(1, 12 if seed % 8 == 7 else 8, (b, t)),
            "mask": masks[rng.integers(3)].astype(np.int64),
            "row": normal(b, 8, dtype=dtype, seed=seed),
            "x": normal(b, t, 8, dtype=dtype, seed=seed),
        }

    def kinds(self):
        return [self.by_token, self.by_token, self.attend, self.attend, self.pool_tokens, self.look_up, self.anything]

    def anything(self, x, shape):
        return self.one_of(self.view, self.join, self.product, self.norm, self.reduction, self.pick, self.from_shape)(
            x, shape
        )

    def real(self, *axes):
        return self.g.unsqueeze(self.g.cast("mask", to=self.dtype), axes=list(axes))

    def by_token(self, x, shape):
        g, swap = self.g, partial(self.g.transpose, perm=[0, 2, 1])
        return self.one_of(
            lambda: self.unary(x, shape),
            lambda: g.log(g.abs(x)),  # infinite at the padding that a batch adds
            lambda: g.neg(g.relu(x)),  # full of −0
            lambda: g.add(x, self.one_of(self.any(), g.unsqueeze("row", axes=[1]))),
            lambda: g.matmul(x, self.weight(shape[-1], 8)),
            lambda: g.layer_norm(x),
            lambda: g.softmax(x),
            lambda: g.transpose(g.softmax(g.transpose(x, perm=[2, 0, 1]), axis=0), perm=[1, 2, 0]),
            lambda: g.add(x, g.transpose(g.reduce_sum(g.transpose(x), axes=[0]))),
            lambda: g.add(x, swap(g.reduce_sum(swap(x), axes=[1]))),
            lambda: swap(g.matmul(self.weight(8, shape[-1]), swap(x))),
            lambda: g.reshape(g.tanh(g.reshape(x, shape=[-1, 8])), shape=["b", "t", 8]),
            lambda: g.add(x, g.slice(normal(400, 8, dtype=self.dtype), starts=[0], ends=["t"])),
            lambda: g.add(x, self.at_size(normal(400, dtype=self.dtype))),
        )()

    def at_size(self, table):
        """The element whose index is the number of rows, or the length."""
        start = self.g.gather(self.g.shape("mask"), np.array([self.one_of(0, 1)]))
        return self.g.node("slice", {"x": table, "starts": start, "ends": self.g.add(start, np.int64(1))})[0]

    def attend(self, x, shape):
        g, low = self.g, self.one_of(-1e4, -6e4)
        if self.random.random() < 0.25:
            scores = g.matmul(x, x, transpose_b=True)
            return g.matmul(g.softmax(g.add(scores, g.mul(g.sub(1, self.real(1)), low))), x)
        k = g.reshape(x, shape=[0, 0, 2, 4])
        if self.random.random() < 0.2:  # over a fixed memory, of which each query sees its own part
            memory = normal(1, 80, 2, 4, dtype=self.dtype)
            seen = g.less(g.unsqueeze(g.matmul(x, normal(8, 80, dtype=self.dtype)), axes=[1]), 0)
            options = self.one_of({}, {"mask": seen}, {"causal": True})
            return g.reshape(g.attention(k, memory, memory, layout="bthd", **options), shape=[0, 0, 8])
        q = self.one_of(k, k, k, g.reshape("row", shape=[0, 1, 2, 4]))
        hiding = self.one_of(
            lambda: {"key_mask": "mask"},
            lambda: {"mask": g.unsqueeze("mask", axes=self.one_of([1, 2], [1, 2], [1, 3]))},
            lambda: {"bias": g.mul(g.sub(1, self.real(1, 2)), low)},
        )()
        order = self.one_of({}, {}, {"causal": True}, {"window": [2, 1]})
        return g.reshape(g.attention(q, k, k, layout="bthd", **hiding, **order), shape=[0, 0, 8])

    def pool_tokens(self, x, shape):
        g = self.g
        masked = g.mul(x, self.real(2))
        return self.one_of(
            lambda: g.reduce_sum(masked, axes=self.one_of([1], [1, 2])),
            lambda: g.reduce_sum(g.transpose(masked, perm=[0, 2, 1]), axes=self.one_of([2], [1, 2])),
            lambda: g.div(g.reduce_sum(masked, axes=[1]), g.reduce_sum(self.real(2), axes=[1])),
            lambda: g.cum_sum(self.one_of(x, masked), axis=1, reverse=self.one_of(False, True)),
            lambda: g.gather(x, np.array([self.one_of(0, 0, 2)]), axis=1),
            lambda: g.slice(x, starts=[0], ends=[self.one_of(1, 3)], axes=[1]),
        )()

    def look_up(self, x, shape):
        g, table = self.g, normal(400, 8, dtype=self.dtype)
        found = self.one_of(
            lambda: g.gather(table[:8], "ids"),
            lambda: g.gather(table, g.mul(g.cum_sum("mask", axis=self.one_of(1, 1, 1, 0)), "mask")),
            lambda: g.gather(table, g.div(np.int64(50), "ids")),  # fails at the padding that a batch adds
            lambda: g.unsqueeze(g.gather_elements("row", "ids", axis=1), axes=[2]),
            lambda: g.gather_nd(g.unsqueeze("row", axes=[2]), g.unsqueeze("ids", axes=[2]), batch_dims=1),
        )()
        return g.add(x, found)
