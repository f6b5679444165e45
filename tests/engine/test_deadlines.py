"""Every op stops soon after its deadline, whichever axis is huge.

The rows of the table are grown, one size at a time, as far as the limits admit. Their inputs take no memory: they are
broadcast, or they are pages that were never written. A kernel that did not stop would run for seconds or for days.
"""

import math
import mmap
import os
import time
from contextlib import contextmanager, suppress

import numpy as np
import pytest

from opserve.context import Context
from opserve_engine import Cancel, Cancelled, Engine, Invalid, Limits, TooLarge, catalogue
from opserve_engine.backends.cpu.steps import Steps

from .checks import about
from .graphs import Builder, normal
from .table import CASES
from .table.case import each, tensors

DEADLINE = 0.002
# Of the processor's time, which a busy machine does not stretch. Stopping takes a few milliseconds.
MOST_SECONDS = 1
SIZES = [1 << bits for bits in range(40, 10, -2)]
# These read shapes alone.
NEVER_LONG = {"shape", "size"}
# Binding reads the whole of this op's input, which no request could make as large as the zeros here.
BROADCAST_ONLY = {"sequence_mask"}


@pytest.fixture(autouse=True)
def dirty_memory():
    """Overrides the fixture that would write to all of these gigabytes."""


@pytest.fixture(scope="module")
def engine():
    # AddressSanitizer takes a time to allocate that grows with the size.
    return Engine(threads=2, limits=Limits(32 << 20 if "libasan" in os.environ.get("LD_PRELOAD", "") else 4 << 30))


@pytest.fixture(scope="module")
def zeros():
    pages = mmap.mmap(-1, 16 << 30, mmap.MAP_PRIVATE, mmap.PROT_READ)

    def of_shape(shape, dtype):
        if math.prod(shape) * dtype.itemsize > len(pages) or math.prod(filter(None, shape)) > 1 << 56:
            raise TooLarge("there are not that many zeros")
        return np.ndarray(shape, dtype, pages)

    return of_shape


@contextmanager
def promptly():
    start = time.process_time()
    yield
    assert time.process_time() - start < MOST_SECONDS


def size_attrs(case):
    names = (spec["name"] for spec in case.record["attrs"] if spec["as_input"])
    return {name: case.attrs[name] for name in names if name in case.attrs and name not in ("axis", "axes")}


def axes_by_size(case):
    """The axes of inputs, and the items of attrs, that have each size. An axis beside an empty one counts as another,
    since it costs neither memory nor operations."""
    shapes = {name: x.shape for name, x in tensors(case.operands).items()}
    empty = tuple((name, shape.index(0)) for name, shape in shapes.items() if 0 in shape)
    found = {}
    for name, sizes in (shapes | size_attrs(case)).items():
        for axis, size in enumerate(np.ravel(sizes).tolist()):
            found.setdefault(size, set()).add((name, axis, empty))
    return {size: axes for size, axes in found.items() if size > 1}


def grown(engine, op, case, size, zeros, broadcast):
    """A function from n to the row's call, with n wherever the row has `size`."""

    def named(x):
        return [*map(named, x)] if isinstance(x, list | tuple) else "n" if x == size else x

    def operand(array):
        name, shape = f"x{len(g.inputs)}", named(array.shape)
        if not (broadcast and "n" in shape):
            return g.input(name, array, shape)
        first = array[tuple(np.s_[:1] if x == "n" else np.s_[:] for x in shape)]
        return g.expand(g.input(name, first), shape=shape)

    def feeds(n):
        shapes = {name: [n if x == "n" else x for x in spec["shape"]] for name, spec in g.inputs.items()}
        return {
            name: x if list(x.shape) == shapes[name] else zeros(shapes[name], x.dtype) for name, x in g.feeds.items()
        }

    g, arrays = Builder(), case.inputs(case.dtypes[0])
    g.input("ruler", np.empty((size, 0)), ["n", 0])
    inputs = each(operand, arrays)
    attrs = case.attrs | {name: named(x) for name, x in size_attrs(case).items()}
    results = engine.run_op(case.op, arrays, case.attrs)
    names = g.node(case.op, inputs, attrs, len(tensors(results)))
    if op != case.op:
        is_list, count = isinstance(results["out"], list), len(tensors({"out": results["out"]}))
        one = np.ones((), tensors(results)["out[0]" if is_list else "out"].dtype)
        grads = [g.node("expand", {"x": one, "shape": g.shape(name)})[0] for name in names[:count]]
        gradients = engine.run_op(op, arrays | {"grad": results["out"]}, case.attrs)
        names = g.node(op, inputs | {"grad": grads if is_list else grads[0]}, attrs, len(tensors(gradients)))
    graph = engine.compile(g.graph(*names))
    return lambda n: engine.bind(graph, feeds(n))


def is_cancelled(bind):
    """Runs the largest call that is admitted."""
    for n in SIZES:
        with promptly(), suppress(TooLarge):
            try:
                with Context(Cancel(MOST_SECONDS / 10)):  # a size may have to be read from the data
                    call = bind(n)
                call.run(Cancel(DEADLINE))
            except Cancelled:
                return True
            return False
    return False


@pytest.fixture
def only_kernel(monkeypatch):
    """Leaves all other kernels out of a plan, so that the deadline does not pass before the named one has begun."""
    call = Steps.call

    def keep(wanted):
        monkeypatch.setattr(Steps, "call", lambda self, kernel, *rest: kernel == wanted and call(self, kernel, *rest))

    return keep


def assert_stops_on_every_axis(engine, op, zeros):
    done, cancelled = set(), 0
    for case in (case for case in CASES if case.op == op.removesuffix("_bp") and not case.is_special):
        for size, axes in axes_by_size(case).items():
            if axes <= done or (op != case.op and not case.is_smooth):
                continue
            # Not every size can grow: a row's indices or other sizes may depend on it.
            with about((case, size)), suppress(Invalid):
                for broadcast in [True] if op in BROADCAST_ONLY else [False, True]:
                    cancelled += is_cancelled(grown(engine, op, case, size, zeros, broadcast))
                done |= axes
    assert cancelled or op in NEVER_LONG, "the table needs a row with a size that can grow"


@pytest.mark.parametrize("op", catalogue())
def test_an_op_stops_at_its_deadline(engine, zeros, op):
    assert_stops_on_every_axis(engine, op, zeros)


@pytest.mark.parametrize(
    ("kernel", "op"),
    [("attention_backward", "attention_bp"), ("norm_backward", "layer_norm_bp"), ("scatter_add", "gather_bp")],
)
def test_a_kernel_that_follows_others_stops_too(engine, zeros, only_kernel, kernel, op):
    only_kernel(kernel)
    assert_stops_on_every_axis(Engine(threads=2, limits=engine.limits), op, zeros)


@pytest.mark.parametrize("k", [1 << 20, 1 << 24], ids=["selecting", "sorting"])
def test_top_k_stops_while_it_compares(k):
    call = Engine(threads=1).bind_op("top_k", {"x": np.tile(normal(1 << 16), 1 << 8)}, {"k": k})
    with promptly(), pytest.raises(Cancelled):
        call.run(Cancel(MOST_SECONDS / 10))


@pytest.mark.parametrize("mask", [None, True, False])
def test_one_query_stops_among_a_trillion_keys(engine, mask):
    g = Builder()
    q = g.input("q", normal(1, 1, 1, 4))
    k = g.expand(q, shape=[1, 1, 10**12, 4])
    masks = {} if mask is None else {"mask": g.input("mask", np.array(mask))}
    call = engine.bind(g.graph(g.attention(q, k, k, **masks)), g.feeds)
    with promptly(), pytest.raises(Cancelled):
        call.run(Cancel(DEADLINE))
