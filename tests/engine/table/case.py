"""A row of the table: one call of an op, whose data is made for any dtype that the op takes."""

import zlib
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from opserve_engine import catalogue

from .references import REFERENCES, Typed

FLOATS = ("float32", "float64", "float16", "bfloat16")
INTEGERS = ("int64", "int32", "int16", "int8", "uint8")
DTYPES = {name: np.dtype(getattr(ml_dtypes, name, name)) for name in (*FLOATS, *INTEGERS, "bool")}
TAKEN = {"float": FLOATS, "number": FLOATS + INTEGERS, "any": tuple(DTYPES), "bool": ("bool",)}


class Drawn:
    """Random numbers in the case's dtype. `hide` is the share of them that are −Inf."""

    def __init__(self, *shape, low=-2.0, high=2.0, hide=0.0):
        self.shape, self.low, self.high, self.hide = shape, low, high, hide

    def make(self, dtype, rng):
        if dtype == "bool":
            return np.asarray(rng.random(self.shape) < 0.5)
        if dtype in INTEGERS:
            low = int(np.ceil(self.low * 4))
            return rng.integers(max(low, 0) if dtype == "uint8" else low, int(self.high * 4) + 1, self.shape, dtype)
        values = rng.uniform(self.low, self.high, self.shape)
        return (np.where(rng.random(self.shape) < self.hide, -np.inf, values) if self.hide else values).astype(dtype)


class Given:
    """These very numbers in the case's dtype, or what a function makes of the dtype's limits."""

    def __init__(self, values):
        self.values = values

    def make(self, dtype, rng):
        values = self.values
        if callable(values):
            values = values(ml_dtypes.finfo(dtype) if dtype in FLOATS else np.iinfo(dtype))
        with np.errstate(over="ignore"):
            return np.array(values, np.float64 if dtype in FLOATS else np.int64).astype(dtype)


def each(function, operands):
    """Maps over the tensors of a dict whose items are tensors or lists of them."""
    return {name: [*map(function, x)] if isinstance(x, list) else function(x) for name, x in operands.items()}


def tensors(operands):
    """The same dict with a name for each item of a list."""
    return {
        name + (f"[{index}]" if isinstance(x, list) else ""): item
        for name, x in operands.items()
        for index, item in enumerate(x if isinstance(x, list) else [x])
    }


def widest(array):
    return array.astype("float64" if array.dtype.name in FLOATS else "int64" if array.dtype != bool else bool)


@dataclass(frozen=True, eq=False, repr=False)
class Case:
    op: str
    operands: dict  # Drawn, Given, or an array that keeps its own dtype
    attrs: dict
    dtypes: tuple

    def __repr__(self):
        shapes = (
            "x".join(map(str, getattr(x, "shape", ["given"]))) or "scalar" for x in tensors(self.operands).values()
        )
        attrs = (f"{name}={value}".replace(" ", "") for name, value in self.attrs.items())
        return "-".join([self.op, *shapes, *attrs])

    @property
    def record(self):
        return catalogue()[self.op]

    @property
    def is_special(self):
        """Given numbers are there to sit on ties, poles and the limits of a dtype."""
        return any(isinstance(x, Given) for x in tensors(self.operands).values())

    @property
    def is_smooth(self):
        return self.record["differentiable"] and "float64" in self.dtypes and not self.is_special

    def rng(self):
        return np.random.default_rng(zlib.crc32(str(self).encode()))

    def inputs(self, dtype):
        rng = self.rng()
        return each(lambda x: x if isinstance(x, np.ndarray) else np.asarray(x.make(dtype, rng)), self.operands)

    def expected(self, inputs, dtype):
        """The reference's results by name, unrounded, each with the dtype that the engine must give."""
        with np.errstate(all="ignore"):
            arguments = each(widest, inputs)
            if self.op == "cast_like":
                arguments["target_type"] = inputs["target_type"]
            results = REFERENCES[self.op](**arguments, **self.attrs)
        names = [output["name"] for output in self.record["outputs"]]
        named = dict(zip(names, results if type(results) is tuple else [results], strict=False))
        return each(lambda x: x if isinstance(x, Typed) else Typed(x, "bool" if x.dtype == bool else dtype), named)


def case(op, dtypes=None, /, **arguments):
    """Runs in every dtype that the op takes, or in those of them that `dtypes` names."""
    inputs = {spec["name"]: spec["takes"] for spec in catalogue()[op]["inputs"]}
    operands = {name: x for name, x in arguments.items() if name in inputs}
    made = [name for name, x in operands.items() if not isinstance(x, np.ndarray)]
    taken = TAKEN.get(inputs[made[0]], tuple(DTYPES)) if made else ("float32",)
    attrs = {name: x for name, x in arguments.items() if name not in inputs}
    return Case(op, operands, attrs, tuple(dtype for dtype in taken if dtypes is None or dtype in dtypes))
