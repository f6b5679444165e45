"""Chooses what each product multiplies in, and packs constant weights. Packing is more graph, which folding runs."""

from collections.abc import Container, Sequence
from functools import cache

from ..._native import BLOCK_FORMATS, WEIGHT_FORMATS, Runtime
from ...compiler.calibration import SMALLEST_SIDE, Calibration
from ...compiler.fold import constant_results
from ...compiler.matching import is_dequantized
from ...compiler.packing import SEGMENTED_ATTENTION
from ...compiler.rewrite import Uses, rewrite
from ...core.ir import Node, Primitive, Value, schedule
from ...core.origin import Origin
from ...core.sizes import Shape, fixed
from ...core.tensors import DTYPES
from ...ops.attention import ATTENTION, ATTENTION_BACKWARD
from ...ops.layout import view_as
from .panels import in_panels
from .passes import FUSED_MATMUL, OVER_WINDOWS
from .windows import as_convolution, windows_of

# native/formats.h has the table of formats, which kernels are given by number.
FORMAT_NUMBERS = {name: number for number, name in enumerate(WEIGHT_FORMATS)}

# [..., K], and perhaps a factor for each of K -> [..., words], for a product of this `format`.
QUANTIZE = Primitive("quantize", flops=lambda node: 8 * node.inputs[0].count)
# [K, N], likewise -> [panels, words].
QUANTIZE_WEIGHTS = Primitive("quantize_weights", flops=QUANTIZE.flops)
# FUSED_MATMUL of what those two make, over this `depth`.
INTEGER_MATMUL = Primitive("matmul", flops=lambda node: node.out.count * (2 * node.attrs["depth"]))

# What an attention may multiply in, by the number that its kernel is given.
ROUNDINGS = (None, "bfloat16", "int16", "int8")

_INT8_GROUP = 64  # elements that share a scale
_ATTENTIONS = (ATTENTION, SEGMENTED_ATTENTION)


def choose_formats(
    results: Sequence[Value],
    precision: str | None,
    exact: Container[Origin],
    runtime: Runtime,
    has_int16: bool,
    calibration: Calibration | None,
) -> list[Value]:
    """With no `precision`, weights that their author quantized run in int8. The `exact` nodes round nothing."""
    nodes = schedule(results)
    constants, sources = constant_results(nodes)
    quantized_once = cache(_quantized)
    # A gradient recomputes attention's weights in float32, and they must be the same.
    has_gradient = any(node.primitive is ATTENTION_BACKWARD for node in nodes)
    rounding = None if has_gradient else _rounding_of_attention(precision, runtime, has_int16)

    def in_integers(node: Node, wanted: str) -> Value:
        a, b, *rest = node.inputs
        depth, columns = map(fixed, b.shape)
        recipe = calibration.recipe(b) if calibration and wanted == "int4" else None
        held = "int8" if wanted == "int4" and not (recipe and recipe.takes_int4) else wanted
        vnni = "_vnni" if held != "int16" and runtime.has_vnni else ""
        format, row_format = held + vnni, held.replace("int4", "int8") + vnni
        width, row_words, panel_words = runtime.sizes_of(FORMAT_NUMBERS[format], depth)
        shape = (-(-columns // width), panel_words)
        weights = QUANTIZE_WEIGHTS([b, recipe.for_weights if recipe else None], "int32", shape, format=format)
        weights.name = b.name
        if held == "int16" and not has_int16:
            return node.with_inputs([a, weights, *rest], format="int16_to_float32").out
        factors = recipe.for_activations if recipe else None
        if not factors and (windows := _windows_of_whole_groups(a, held)):
            [pixels], (*places, taps, _) = windows.inputs, windows.out.shape
            rounded = quantized_once(pixels, None, row_format, row_words // taps)
            words = windows.primitive([rounded], "int32", (*places, taps, row_words // taps), **windows.attrs)
            rows = view_as(words, (*places, row_words))
        else:
            rows = quantized_once(a, factors, row_format, row_words)
        attrs = node.attrs | {"format": format, "depth": depth}
        return INTEGER_MATMUL([rows, weights, *rest], a.dtype, node.out.shape, **attrs)

    def product(node: Node, is_weight: bool, wanted: str | None) -> Value | None:
        a, b, *rest = node.inputs
        width = runtime.panel_bytes // DTYPES[a.dtype].itemsize
        rounds_any = a.dtype == "float32" and _is_large(b.shape[-2:]) and node.origin not in exact
        allowed = wanted if rounds_any else "float32"
        rounds, has_integers = allowed == "bfloat16", is_weight and allowed in ("int16", "int8", "int4")
        lays_out = (rounds or has_integers) and _repays_layout(a, b, allowed)
        if not lays_out and (convolution := as_convolution(node, width, is_weight)):
            return convolution
        if allowed and has_integers:
            return in_integers(node, allowed)
        if is_weight and fixed(b.shape[1]) >= width // 2:
            panels = in_panels(b, width, "bfloat16", 2) if rounds else in_panels(b, width, b.dtype, 1)
            return node.with_inputs([a, panels, *rest], format="bfloat16_pairs" if rounds else "panels").out
        return node.with_inputs(node.inputs, format="strided_to_bfloat16").out if rounds else None

    # Decided beforehand, since rewriting replaces a weight that is computed with a product, as LoRA's are.
    def decide(node: Node) -> tuple[bool, str | None]:
        if node.out in constants:  # it is folded, so rounding would gain nothing
            return False, None
        b = node.inputs[1]
        is_weight = b in constants and b.rank == 2 and fixed(b.count) <= sources[b]
        return is_weight, precision or ("int8" if is_dequantized(b) else None)

    decisions = (decide(node) for node in nodes if _is_undecided(node))

    def rule(node: Node, uses: Uses) -> Value | Sequence[Value] | None:
        if node.primitive in _ATTENTIONS and rounding and node.out.dtype == "float32":
            rounds = node.origin not in exact and (rounding == "bfloat16" or _suits_integers(node, uses))
            return node.with_inputs(node.inputs, rounding=rounding).outputs if rounds else None
        return product(node, *next(decisions)) if _is_undecided(node) else None

    return rewrite(results, rule)


def _windows_of_whole_groups(rows: Value, precision: str | None) -> Node | None:
    """Where no scale is shared across taps, a pixel is rounded once, and not in each window that has it."""
    windows = windows_of(rows) if precision in ("int8", "int4") else None
    channels = windows.out.shape[-1] if windows else None
    return windows if isinstance(channels, int) and channels % _INT8_GROUP == 0 else None


def _repays_layout(rows: Value, filters: Value, precision: str | None) -> bool:
    """Whether a convolution gains by rounding, for which each window is copied. In float32 it is read where it lies."""
    count, least = filters.shape[-1], 128 if precision in ("int8", "int4") else 256
    return not isinstance(count, int) or count >= least or bool(_windows_of_whole_groups(rows, precision))


def _rounding_of_attention(precision: str | None, runtime: Runtime, has_int16: bool) -> str | None:
    if precision not in ("int16", "int8", "int4"):
        return precision if precision == "bfloat16" else None
    if has_int16 and runtime.has_vnni:
        return "int16" if precision == "int16" else "int8"
    # Without VNNI a multiply and an add take two instructions, which AVX-512 has too few units to overlap.
    return "int16" if has_int16 and runtime.panel_bytes < 256 else None


def _suits_integers(attention: Node, uses: Uses) -> bool:
    """Whether rounding the keys and the values repays itself, and nothing asks for the weights."""
    q, k, v, *_ = attention.inputs
    is_one_query = q.shape[2] == 1 and k.shape[2] != 1
    is_large = not is_one_query and _is_large((q.shape[3], v.shape[3]))
    return is_large and not any(uses[extra] for extra in attention.outputs[1:])


def _is_large(sides: Shape) -> bool:
    return all(not isinstance(side, int) or side >= SMALLEST_SIDE for side in sides)


def _is_undecided(node: Node) -> bool:
    return node.primitive is FUSED_MATMUL and node.attrs["format"] == "strided"


def _quantized(a: Value, factors: Value | None, format: str, words: int) -> Value:
    return QUANTIZE([a, factors], "int32", (*a.shape[:-1], words), format=format)


def precision_of(node: Node) -> str | None:
    """What a step multiplies in, if it is a product or an attention."""
    if node.primitive.name in ("matmul", "expert_matmul"):
        widens = node.attrs["format"] in BLOCK_FORMATS and node.inputs[0].dtype == node.out.dtype
        return node.out.dtype if widens else WEIGHT_FORMATS[node.attrs["format"]] or node.out.dtype
    if node.primitive is OVER_WINDOWS and node.inputs[1]:
        return node.out.dtype
    if node.primitive in (*_ATTENTIONS, ATTENTION_BACKWARD):
        return node.attrs.get("rounding") or node.out.dtype
    return None
