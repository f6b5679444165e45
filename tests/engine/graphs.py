"""A short way to write graphs as the engine takes them."""

import numpy as np

from opserve_engine import catalogue


class Builder:
    """`g.add("x", 0.5)` appends a node and returns its result's name. Arrays and numbers become constants."""

    def __init__(self):
        self.inputs, self.constants, self.nodes, self.feeds = {}, {}, [], {}

    def input(self, name, array, shape=None):
        """Declares an input like `array`, which `feeds` keeps."""
        self.inputs[name] = {"dtype": array.dtype.name, "shape": list(shape or array.shape)}
        self.feeds[name] = array
        return name

    def constant(self, value, name=None):
        name = name or f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def node(self, op, inputs, attrs=None, results=1):
        def named(x):
            return [*map(named, x)] if isinstance(x, list) else x if isinstance(x, str) else self.constant(x)

        outputs = [f"{op}{len(self.nodes)}" + (f"'{index}" if index else "") for index in range(results)]
        inputs = {name: named(x) for name, x in inputs.items()}
        self.nodes.append({"op": op, "inputs": inputs, "attrs": attrs or {}, "outputs": outputs})
        return outputs

    def __getattr__(self, op):
        op = op.rstrip("_")
        names = [spec["name"] for spec in catalogue()[op]["inputs"]]

        def call(*operands, **arguments):
            inputs = dict(zip(names, operands, strict=False))
            inputs |= {name: x for name, x in arguments.items() if name in names}
            return self.node(op, inputs, {name: x for name, x in arguments.items() if name not in names})[0]

        return call

    def graph(self, *outputs):
        return {"inputs": self.inputs, "constants": self.constants, "nodes": self.nodes, "outputs": list(outputs)}


def normal(*shape, dtype="float32", seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)
