"""Convolution and pooling read their windows where they lie, and so never lay them all out."""

from collections.abc import Sequence

import numpy as np

from ..._native import MAP_FUNCTIONS
from ...compiler.matching import either_order, operands
from ...compiler.rewrite import Uses, rewrite
from ...core.ir import Node, Value, constant
from ...core.sizes import fixed, product
from ...ops.elementwise import convert
from ...ops.layout import RESHAPE, concat, narrow, permute, view_as
from ...ops.reductions import REDUCE
from ...ops.windows import WINDOWS, Slide
from .panels import in_panels
from .passes import OVER_WINDOWS, plain_product
from .registry import lowers
from .steps import Steps
from .views import View

# By the number that the kernel is given.
_METHODS = ("copy", "sum", "mean", "max", "product", "winograd")
_LONGEST_TURNED_WINDOW = 128  # as the kernel has it
# A product takes the channels in chunks of about this much depth, or in Winograd's way of this many.
_CHUNK_DEPTH, _WINOGRAD_CHUNK = 640, 128
# Winograd's F(2, 3) multiplies by these combinations of a filter's three taps.
_COMBINATIONS = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)
# Transforming the pixels repays itself from this many channels and filters on. Transforming the filters in each call
# does while there are this few of both together.
_LEAST_TRANSFORMED, _MOST_TRANSFORMED_IN_CALL = 16, 128 * 128


def reduce_windows(results: Sequence[Value]) -> list[Value]:
    return rewrite(rewrite(results, _reduction), _mean)


def _reduction(node: Node, uses: Uses) -> Value | None:
    if node.primitive is RESHAPE and (kept := node.inputs[0].made_by(RESHAPE)) and kept.inputs[0].made_by(OVER_WINDOWS):
        return view_as(kept.inputs[0], node.out.shape)  # so that a bias may join it
    if node.primitive is not REDUCE or node.attrs["axes"] != (node.out.rank - 2,):
        return None
    [terms], kind = node.inputs, node.attrs["kind"]
    if kind not in ("sum", "max") or terms.dtype != "float32" or uses[terms] > 1:
        return None
    for taps, weights in [(terms, None), *(either_order(terms, "mul") if kind == "sum" else ())]:
        windows = taps.made_by(WINDOWS)
        if windows and taps.shape == terms.shape and (not weights or weights.shape == terms.shape[-2:]):
            inputs = [windows.inputs[0], weights and convert(weights, "float32"), None, None]
            attrs = windows.attrs | {"method": kind, "activation": None, "depth": terms.shape[-2]}
            return OVER_WINDOWS(inputs, "float32", (*terms.shape[:-2], terms.shape[-1]), **attrs)
    return None


def _mean(node: Node, uses: Uses) -> Value | None:
    sums, counts = operands(node.out, "div") or (None, None)
    pooled = sums and sums.made_by(OVER_WINDOWS)
    if not (pooled and counts) or pooled.attrs["method"] != "sum" or pooled.inputs[1] or uses[pooled.out] > 1:
        return None
    if pooled.out.shape != node.out.shape or counts.shape[-1:] not in ((), (1,)):
        return None
    inputs = [pooled.inputs[0], None, None, convert(counts, "float32")]
    return OVER_WINDOWS(inputs, "float32", node.out.shape, **pooled.attrs | {"method": "mean"})


def windows_of(rows: Value) -> Node | None:
    """The WINDOWS whose windows are these rows."""
    flattened = rows.made_by(RESHAPE)
    windows = flattened.inputs[0].made_by(WINDOWS) if flattened else None
    return windows if windows and windows.out.shape[:-2] == rows.shape[:-1] else None


def as_convolution(node: Node, width: int, is_weight: bool) -> Value | None:
    """For a FUSED_MATMUL of windows by float32 filters, which are packed in panels of this width."""
    a, b, *rest = node.inputs
    windows = windows_of(a)
    if not windows or b.dtype != "float32" or b.rank != 2 or not all(isinstance(x, int) and x for x in b.shape):
        return None
    taps, (depth, columns) = fixed(windows.out.shape[-2]), map(fixed, b.shape)
    channels, slides = depth // taps, windows.attrs["slides"]
    filters, method, most = view_as(b, (taps, channels, columns)), "product", max(16, _CHUNK_DEPTH // taps)
    if _suits_winograd(slides, channels, columns, is_weight):
        filters, method, most = _transformed(filters, len(slides)), "winograd", _WINOGRAD_CHUNK
    chunks = -(-channels // most)
    chunk = min(channels, -(-channels // (16 * chunks)) * 16)
    panels = in_panels(_in_chunks(filters, chunk), width, "float32", 1)
    panels.name = b.name
    attrs = windows.attrs | {"method": method, "activation": node.attrs["activation"], "depth": depth, "chunk": chunk}
    return OVER_WINDOWS([windows.inputs[0], panels, *rest], "float32", node.out.shape, **attrs)


def _suits_winograd(slides: Sequence[Slide], channels: int, columns: int, is_weight: bool) -> bool:
    fits = len(slides) <= 2 and all((slide.taps, slide.stride, slide.dilation) == (3, 1, 1) for slide in slides)
    is_cheap = is_weight or channels * columns <= _MOST_TRANSFORMED_IN_CALL
    return fits and is_cheap and min(channels, columns) >= _LEAST_TRANSFORMED


def _transformed(filters: Value, axes: int) -> Value:
    combinations = constant(_COMBINATIONS if axes == 1 else np.kron(_COMBINATIONS, _COMBINATIONS))
    terms = plain_product(combinations, view_as(filters, (filters.shape[0], product(filters.shape[1:]))))
    return view_as(terms, (terms.shape[0], *filters.shape[1:]))


def _in_chunks(filters: Value, chunk: int) -> Value:
    """[taps, channels, columns] as a matrix whose rows run over chunks of channels, then taps, then channels."""
    taps, channels, columns = map(fixed, filters.shape)
    chunks, rest = divmod(channels, chunk)
    whole = view_as(narrow(filters, 1, 0, channels - rest), (taps, chunks, chunk, columns))
    parts = [permute(whole, (1, 0, 2, 3)), *([narrow(filters, 1, channels - rest, rest)] if rest else [])]
    return concat([view_as(part, (part.count // columns, columns)) for part in parts], axis=0)


def _slide(steps: Steps, out: View, inputs: Sequence[View | None], node: Node) -> None:
    attrs = node.attrs
    method = _METHODS.index(attrs.get("method", "copy"))
    activation = MAP_FUNCTIONS.index(attrs.get("activation") or "cast")
    slides = (number for x in attrs["slides"] for number in (x.taps, x.stride, x.dilation, x.before))
    steps.call("windows", [out], inputs, method, activation, float(attrs["filler"]), attrs.get("chunk", 0), *slides)


@lowers(WINDOWS)
def _copy(steps: Steps, node: Node) -> None:
    rows = steps.allocate(node.out, (*node.out.shape[:-2], product(node.out.shape[-2:])))
    [x] = node.inputs
    _slide(steps, rows, [steps.view(x) if x.dtype == "float32" else steps.dense(x)], node)


@lowers(OVER_WINDOWS)
def _over_windows(steps: Steps, node: Node) -> None:
    x, weights, bias, residual = node.inputs
    out, pixels, last = steps.allocate_for_reader(node.out), steps.view(x), steps.optional(residual, node.out.shape)
    if last and node.attrs["method"] != "mean":
        last = steps.with_adjacent_columns(last)
    if "chunk" not in node.attrs and not _folds_in_place(node, out, pixels, last):
        out, pixels = steps.allocate(node.out), steps.dense(pixels)
    _slide(steps, out, [pixels, weights and steps.dense(weights), bias and steps.dense(bias), last], node)


def _folds_in_place(node: Node, out: View, x: View, last: View | None) -> bool:
    """Whether a pooling or a depthwise convolution takes these views, even if their channels do not come last."""
    if len(slides := node.attrs["slides"]) == 1:
        return not last and fixed(slides[0].taps - 1) * slides[0].dilation < _LONGEST_TURNED_WINDOW
    if len(slides) != 2 or (last and node.attrs["method"] != "mean"):
        return False
    is_usual = slides[0].stride == slides[1].stride <= 2 and slides[0].dilation == slides[1].dilation == 1
    is_small = any(isinstance(side, int) and side < 6 for side in out.shape[1:3])  # it would fill too few lanes
    return is_usual and not is_small and all(view.strides[2] == 1 for view in (out, x, last) if view)
