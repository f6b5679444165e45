"""Reverse-mode differentiation, and the `<op>_bp` ops that come from it. Gradients are more graph."""

from collections.abc import Mapping, Sequence
from typing import Any

from opserve.errors import Invalid

from ..core.ir import Node, Value, schedule
from ..core.origin import on_behalf_of
from ..core.sizes import same_shape, show
from ..core.tensors import FLOATS
from .elementwise import add, convert
from .layout import RESHAPE, broadcast_to, filled, view_as
from .record import FREE, Input, Op, Operand, Output, flat
from .reductions import sum_to
from .rules import mismatch


def differentiate(
    seeds: Sequence[tuple[Value, Value]], wrt: Sequence[Value], given: Sequence[Value] = ()
) -> list[Value]:
    """The gradient at each of `wrt`, given (result, its gradient) pairs. What no result depends on gets zeros.
    It looks no further back than the `given` values."""
    nodes = schedule((result for result, _ in seeds), given)
    varying = set(wrt)
    for node in nodes:
        if not varying.isdisjoint(node.inputs):
            varying.update(value for value in node.outputs if value.dtype in FLOATS)
    grads: dict[Value, Value] = {}

    def accumulate(value: Value, grad: Value) -> None:
        grad = sum_to(grad, value.shape)
        grads[value] = add(grads[value], grad) if value in grads else grad

    for result, seed in seeds:
        accumulate(result, seed)
    for node in reversed(nodes):
        arriving = [grads.get(value) for value in node.outputs]
        if not any(arriving) or varying.isdisjoint(node.inputs):
            continue
        gradient = _through_definition if node.primitive.definition else node.primitive.gradient
        if gradient is None:
            raise Invalid(f"{node.origin} has no gradient", node.origin.where or None)
        with on_behalf_of(node.origin):
            for value, grad in zip(node.inputs, gradient(node, *arriving), strict=True):
                if grad and value in varying:
                    accumulate(value, grad)
    return [grads.get(value) or filled(0, value.dtype, value.shape) for value in wrt]


def _through_definition(node: Node, *arriving: Value | None) -> Sequence[Value | None]:
    [grad] = arriving
    assert grad and node.primitive.definition
    own = flat(map(_own, node.inputs))
    wrt = [value for value in own if value.dtype in FLOATS]
    grads = differentiate([(node.primitive.definition(node.with_inputs(own)), grad)], wrt, own)
    return [grads[wrt.index(value)] if value in wrt else None for value in own]


def require_floating(name: str, value: Value, where: str) -> None:
    if value.dtype not in FLOATS:
        raise Invalid(f"only floating tensors have gradients, but {name} is {value.dtype}", where)


def as_seed(name: str, seed: Value, result: Value) -> Value:
    """The gradient arriving at `result`: a tensor of its shape, or one number for every element."""
    if seed.rank and not same_shape(seed.shape, result.shape):
        raise mismatch(f"{name} must have the result's shape {show(result.shape)}", **{name: seed})
    seed = convert(seed, result.dtype)
    return view_as(seed, result.shape) if seed.rank else broadcast_to(seed, result.shape)


def backward_op(forward: Op) -> Op:
    """`<op>_bp`: the op's inputs and the gradients of its results give a `d_<input>` for each floating input."""
    varied = {name: spec for name, spec in forward.inputs.items() if spec.takes.shared}
    # Only a cast's result, and so its gradient, differs in dtype from its inputs.
    takes = FREE if forward.name.startswith("cast") else next(iter(varied.values())).takes
    seeded = {"grad": "out"} | {f"grad_{name}": name for name, output in forward.outputs.items() if output.when}

    def function(**arguments: Any) -> tuple[Operand, ...]:
        inputs = {name: _own(arguments[name]) for name in forward.inputs if name in arguments}
        attrs = {name: arguments[name] for name in forward.attrs}
        attrs |= {when: True for output in forward.outputs.values() if (when := output.when)}
        wrt = {name: inputs[name] for name in varied if name in inputs}
        for name, operand in wrt.items():
            require_floating(name, flat([operand])[0], name)
        seeds = _seeds(forward(inputs, attrs), seeded, arguments)
        grads = iter(differentiate(seeds, flat(wrt.values())))
        return tuple([next(grads) for _ in x] if isinstance(x, list) else next(grads) for x in wrt.values())

    return Op(
        name=f"{forward.name}_bp",
        doc=f"The gradient of `{forward.name}` for each floating input, given `grad` at its result.",
        family="gradients",
        function=function,
        inputs=forward.inputs
        | {name: Input(takes, name != "grad", forward.outputs[out].is_list) for name, out in seeded.items()},
        attrs=forward.attrs,
        outputs={f"d_{name}": Output(spec.is_list, name if spec.optional else None) for name, spec in varied.items()},
        example=forward.example,
    )


def _own(operand: Operand) -> Operand:
    """A new name for the same tensor, so that one passed twice gets a gradient for each place."""
    if isinstance(operand, list):
        return [RESHAPE.emit([x], [(x.dtype, x.shape)])[0] for x in operand]
    return RESHAPE.emit([operand], [(operand.dtype, operand.shape)])[0]


def _seeds(
    results: Mapping[str, Operand], seeded: Mapping[str, str], arguments: Mapping[str, Any]
) -> list[tuple[Value, Value]]:
    seeds = []
    for name, output in seeded.items():
        if name in arguments:
            given, outs = flat([arguments[name]]), flat([results[output]])
            if len(given) != len(outs):
                raise Invalid(f"{name} needs a tensor for each of {len(outs)} results, but has {len(given)}", name)
            require_floating("the result", outs[0], name)
            seeds += [(out, as_seed(name, seed, out)) for out, seed in zip(outs, given, strict=True)]
    return seeds
