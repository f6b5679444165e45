"""The op records as plain data, from which the API's listing, the SDK's methods and the op reference are made."""

from functools import cache
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from .compiler.graph import parse_node
from .compiler.trace import Tracer
from .core.ir import Value
from .core.origin import Origin
from .core.sizes import fixed
from .core.tensors import dtype_of
from .ops import OPS
from .ops.record import Op
from .runtime.feeds import op_feeds


@cache
def catalogue() -> dict[str, dict[str, Any]]:
    """Each op's inputs, attrs, outputs and an example call, by name."""
    return {name: _describe(OPS[name]) for name in sorted(OPS)}


def _describe(op: Op) -> dict[str, Any]:
    return {
        "name": op.name,
        "doc": op.doc,
        "family": op.family,
        "differentiable": op.differentiable,
        "inputs": [
            {"name": name, "takes": spec.takes.name, "optional": spec.optional, "list": spec.is_list}
            for name, spec in op.inputs.items()
        ],
        "attrs": [
            {
                "name": name,
                "schema": TypeAdapter(attr.annotation).json_schema(),
                "required": attr.default is ...,
                "default": None if attr.default is ... else attr.default,
                "as_input": attr.as_input,
            }
            for name, attr in op.attrs.items()
        ],
        "outputs": [{"name": name, "list": out.is_list, "when": out.when} for name, out in op.outputs.items()],
        "example": _example(op),
    }


def _example(op: Op) -> dict[str, Any]:
    inputs = {name: value for name, value in op.example.items() if name in op.inputs}
    attrs = {name: value for name, value in op.example.items() if name in op.attrs}
    if "grad" in op.inputs:
        out = _example_result(OPS[op.name.removesuffix("_bp")], inputs, attrs)
        inputs["grad"] = [_ramp(value) for value in out] if isinstance(out, list) else _ramp(out)
    return {"inputs": inputs, "attrs": attrs}


def _example_result(op: Op, inputs: dict[str, Any], attrs: dict[str, Any]) -> Value | list[Value]:
    arrays = {name: np.array(x["data"], x["dtype"]) if isinstance(x, dict) else x for name, x in inputs.items()}
    names, feeds = op_feeds(op, arrays, max_items=8)
    tracer = Tracer({name: Value(dtype_of(x), x.shape) for name, x in feeds.items()}, {}, {}, lambda data_size: ())
    tracer.run([parse_node(op, names, attrs, None, Origin())])
    return tracer.results["out"]


def _ramp(value: Value) -> Any:
    return np.arange(1, 1 + fixed(value.count)).reshape([fixed(dim) for dim in value.shape]).tolist()
