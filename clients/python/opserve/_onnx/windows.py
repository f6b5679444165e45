"""Converters for the ops of convolutional networks."""

import functools
from fractions import Fraction
from typing import Any

import numpy as np

from .._graph import Value
from .converter import CONVERTERS, Site, converts
from .ops import axes_from
from .tensors import Unsupported


@converts("Conv")
def conv(
    at: Site, x: Value, filters: Value, bias: Value | None = None, *, kernel_shape: object = None, **placement: Any
) -> Value:
    return at.graph.conv(x, filters, bias, **_placed(placement))


def _placed(placement: dict[str, Any]) -> dict[str, Any]:
    """Some exporters write an empty `auto_pad`, which ONNX Runtime takes for none."""
    return placement | {"auto_pad": placement.get("auto_pad") or "NOTSET"}


@converts("ConvTranspose")
def _conv_transpose(
    at: Site,
    x: Value,
    filters: Value,
    bias: Value | None = None,
    *,
    group: int,
    kernel_shape: object = None,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    **placement: Any,
) -> Value:
    """The gradient of a convolution at its input, cut by `pads` or to the size that is asked for."""
    g, axes, auto_pad = at.graph, (at.rank(filters) or 2) - 2, _placed(placement)["auto_pad"]
    if not axes:
        raise Unsupported("filters of unknown rank")
    strides, dilations = (placement.get(name, [1] * axes) for name in ("strides", "dilations"))
    sizes = (g.shape(x, start=2) - 1) * strides + (g.shape(filters, start=2) - 1) * dilations + 1
    shape = g.concat([at.size(x, 0), at.size(filters, 1) * group, sizes], axis=0)
    whole = g.expand(g.cast_like(0, x), shape=shape)
    whole, _ = g.conv_bp(whole, filters, grad=x, strides=strides, dilations=dilations, group=group)
    extra = output_padding or [0] * axes
    if output_shape or auto_pad.startswith("SAME"):
        wanted = np.array(output_shape[-axes:]) if output_shape else g.shape(x, start=2) * strides
        front = (g.relu(sizes + extra - wanted) + int(auto_pad != "SAME_UPPER")) / 2
        margins = g.concat([-front, wanted - sizes + front], axis=0)
    else:
        margins = (np.array([0] * axes + extra) - placement.get("pads", 0)).tolist()
    out = g.pad(whole, pads=margins, axes=[*range(2, 2 + axes)])
    return out if bias is None else out + g.reshape(bias, [-1] + [1] * axes)


@converts("MaxPool")
def _max_pool(at: Site, x: Value, *, storage_order: int = 0, **placement: Any) -> Value:
    if at.wants(1):
        raise Unsupported("with indices")
    return at.graph.node("max_pool", {"x": x}, _placed(placement))[0]


@converts("AveragePool")
def average_pool(at: Site, x: Value, **placement: Any) -> Value:
    return at.graph.node("average_pool", {"x": x}, _placed(placement))[0]


def global_pool(op: str, at: Site, x: Value) -> Value:
    return at.graph.node(op, {"x": x, "axes": axes_from(at, x, 2)})[0]


CONVERTERS["GlobalAveragePool"] = functools.partial(global_pool, "reduce_mean")
CONVERTERS["GlobalMaxPool"] = functools.partial(global_pool, "reduce_max")


@converts("BatchNormalization")
def _batch_norm(
    at: Site, x: Value, *statistics: Value, epsilon: float, momentum: float, training_mode: int = 0
) -> Value:
    if training_mode or any(at.outputs[1:]):
        raise Unsupported("training mode")
    dtypes = {at.dtype(value) for value in (x, *statistics)}
    wide = at.dtype(x) if len(dtypes) == 1 else "float64" if "float64" in dtypes else "float32"
    out = at.graph.batch_norm(*(at.cast(value, wide) for value in (x, *statistics)), epsilon=epsilon)
    return out if wide == at.dtype(x) else at.graph.cast_like(out, x)


@converts("InstanceNormalization")
def _instance_norm(at: Site, x: Value, gain: Value, bias: Value, *, epsilon: float) -> Value:
    return at.graph.instance_norm(x, gain, bias, epsilon=epsilon)


@converts("Resize")
def _resize(at: Site, x: Value, *inputs: Value | None, **attrs: Any) -> Value:
    dtype = at.dtype(x)
    if attrs["mode"] == "nearest" or dtype not in ("uint8", "int8"):
        return _resized(at, x, *inputs, **attrs)
    floats = _resized(at, at.cast(x, "float32"), *inputs, **attrs)
    return at.graph.node("quantize_linear", {"x": floats, "scale": 1}, {"to": dtype})[0]


def _resized(
    at: Site,
    x: Value,
    region: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    extrapolation_value: float = 0,
    **attrs: Any,
) -> Value:
    g, alignment = at.graph, attrs["coordinate_transformation_mode"]
    if alignment.startswith("tf_"):
        raise Unsupported(f'"{alignment}"')
    if sizes is not None and keep_aspect_ratio_policy == "stretch":
        return g.resize(x, sizes=sizes, axes=axes, **attrs)
    if sizes is None and scales in at.constants:
        factors = zip(axes or range(at.constants[scales].size), at.constants[scales].ravel().tolist(), strict=True)
        return _resize_by(at, x, {axis: factor for axis, factor in factors if factor != 1}, attrs)
    old = g.cast(g.shape(x) if axes is None else g.gather(g.shape(x), axes), to="float32")
    if sizes is not None:
        pick = g.reduce_min if keep_aspect_ratio_policy == "not_larger" else g.reduce_max
        scales = g.expand(pick(g.cast(sizes, to="float32") / old), shape=g.shape(sizes))
    elif scales is None:
        raise ValueError("it has neither scales nor sizes")
    new = old * scales if sizes is None else old * scales + 0.5
    return g.resize(x, sizes=g.cast(new, to="int64"), scales=scales, axes=axes, **attrs)


def _resize_by(at: Site, x: Value, factors: dict[int, float], attrs: dict[str, Any]) -> Value:
    """The new sizes are worked out in integers, so that the graph still compiles once for all sizes."""
    if not factors:
        return x
    if not all(0 < factor < 1 << 24 for factor in factors.values()):
        raise ValueError(f"it scales by {list(factors.values())}")
    ratios = {axis: _as_meant(factor) for axis, factor in factors.items()}
    sizes = [at.size(x, axis) * ratio.numerator / ratio.denominator for axis, ratio in ratios.items()]
    scales = np.array([*factors.values()], np.float32)
    return at.graph.resize(x, sizes=at.graph.concat(sizes, axis=0), scales=scales, axes=[*factors], **attrs)


def _as_meant(factor: float) -> Fraction:
    """0.7 is a little less in float32, and 10 elements must still become 7."""
    simple = Fraction(factor).limit_denominator(10_000)
    return simple if np.float32(float(simple)) == factor else Fraction(factor)
