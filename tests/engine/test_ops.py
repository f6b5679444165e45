"""Every row of the table against its reference, however its inputs arrive."""

import math

import numpy as np
import pytest

from opserve_engine import catalogue

from .checks import about, assert_close, for_each_row, pairs
from .graphs import Builder
from .table import CASES
from .table.case import TAKEN, each, tensors


def elements(case):
    return sum(math.prod(getattr(x, "shape", ())) for x in tensors(case.operands).values())


# The row that stands for an op in a dtype: its largest, short of those that are there for their size.
TYPICAL_ROW = {
    (case.op, dtype): case for case in sorted(CASES, key=elements) if elements(case) < 10_000 for dtype in case.dtypes
}
FORWARD = [op for op in catalogue() if not op.endswith("_bp")]


def unaligned(array):
    """A read-only copy at an odd address, as a tensor lies in a request's body."""
    return np.ndarray(array.shape, array.dtype, b"\xff" + array.tobytes(), offset=1)


def check(case, actual, expected):
    for array, (values, dtype) in pairs(actual, expected):
        assert array.flags.c_contiguous and array.flags.writeable
        assert_close(array, values, dtype, by_element=case.record["family"] == "elementwise")


def check_as_graph(engine, case, dtype, provide, sizes_as_inputs=False):
    """Runs the case as a node of a graph, with each input made by `provide(builder, array)`."""
    g, inputs, attrs = Builder(), case.inputs(dtype), dict(case.attrs)
    expected = tensors(case.expected(inputs, dtype))
    operands = each(lambda array: provide(g, array), inputs)
    for spec in case.record["attrs"] if sizes_as_inputs else ():
        if spec["as_input"] and spec["name"] in attrs:
            operands[spec["name"]] = g.input(spec["name"], np.array(attrs.pop(spec["name"]), np.int64))
    names = g.node(case.op, operands, attrs, len(expected))
    result = engine.run(engine.compile(g.graph(*names)), g.feeds)
    check(case, dict(zip(expected, result.values(), strict=True)), expected)


@for_each_row(CASES)
def test_op(engines, deal, case):
    """Every target runs every row in its first dtype, and every op in every dtype. They share the rest."""
    for dtype in case.dtypes:
        inputs = case.inputs(dtype)
        expected, is_typical = case.expected(inputs, dtype), TYPICAL_ROW[case.op, dtype] is case
        for engine in engines if dtype == case.dtypes[0] or is_typical else deal(case, dtype):
            with about((dtype, engine.isa)):
                check(case, engine.run_op(case.op, each(unaligned, inputs), case.attrs), expected)


@for_each_row([case for case in CASES if not case.is_special])
def test_op_on_strided_views(deal, case):
    """The engine copies a caller's strided array, so only views made inside a graph bring strides to the kernels."""
    rng = case.rng()

    def strided(g, array):
        if not 0 < array.ndim <= 6:
            return g.input(f"x{len(g.inputs)}", array)
        order, steps = rng.permutation(array.ndim), rng.choice([1, 1, -1, 2], array.ndim).tolist()
        moved = array.transpose(order)
        spaced = np.full(np.abs(steps) * moved.shape, np.nan if array.dtype.kind in "fV" else 1, array.dtype)
        spaced[tuple(np.s_[::step] for step in steps)] = moved
        starts, ends = [0 if step > 0 else -1 for step in steps], [2**62 * int(np.sign(step)) for step in steps]
        view = g.slice(g.input(f"x{len(g.inputs)}", spaced), starts=starts, ends=ends, steps=steps)
        return g.transpose(view, perm=np.argsort(order).tolist())

    for engine in deal(case):
        with about(engine.isa):
            check_as_graph(engine, case, case.dtypes[0], strided)


@for_each_row(CASES)
def test_op_on_named_sizes_and_attrs_sent_as_inputs(default_engine, case):
    def named(g, array):
        return g.input(f"x{len(g.inputs)}", array, [size if size == 1 else f"n{size}" for size in array.shape])

    check_as_graph(default_engine, case, case.dtypes[0], named)
    if any(spec["as_input"] and spec["name"] in case.attrs for spec in case.record["attrs"]):
        check_as_graph(default_engine, case, case.dtypes[0], named, sizes_as_inputs=True)


@for_each_row(CASES)
def test_op_on_constants(default_engine, case):
    """Floats are folded by the kernels, and small integers by the compiler's own arithmetic."""
    for dtype in {case.dtypes[0], *({"int8"} & set(case.dtypes))}:
        with about(dtype):
            check_as_graph(default_engine, case, dtype, lambda g, array: g.constant(array))


@pytest.mark.parametrize("op", FORWARD)
def test_the_table_covers_every_input_attr_and_dtype(op):
    record, rows = catalogue()[op], [case for case in CASES if case.op == op]
    assert rows, f"{op} needs a row in table/rows.py"
    used = {name for case in rows for name in (*case.operands, *case.attrs)}
    assert used == {spec["name"] for spec in record["inputs"] + record["attrs"]}
    taken = {dtype for spec in record["inputs"] for dtype in TAKEN.get(spec["takes"], ())}
    assert taken <= {dtype for case in rows for dtype in case.dtypes}
    assert record["differentiable"] == (f"{op}_bp" in catalogue()) == any(case.is_smooth for case in rows)


@pytest.mark.parametrize("op", catalogue())
def test_the_catalogues_example_runs(default_engine, op):
    record = catalogue()[op]
    inputs = {
        name: np.array(x["data"], x["dtype"]) if isinstance(x, dict) else x
        for name, x in record["example"]["inputs"].items()
    }
    result = default_engine.run_op(op, inputs, record["example"]["attrs"])
    assert {out["name"] for out in record["outputs"] if not out["when"]} <= result.keys()
    assert all(np.isfinite(x).all() for x in tensors(result).values())
