"""Nested lists of numbers to arrays, strictly: NumPy alone would take null, "3" and 1.9 for an integer."""

import math
import reprlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from ..context import checked, slices
from .values import MAX_RANK, Array, dtype_name

NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_EXACT = 2**53  # Up to here, a float64 holds every whole number.
_STEP = 1 << 16  # Items looked at between checkpoints.


class BadTensor(Exception):
    """The reason why a value is no tensor. Whoever knows the value's place adds that."""


@dataclass(slots=True)
class LongList:
    """A list too long to hold as Python objects: runs of its items, as arrays wherever they are numbers."""

    runs: list[Array | list[Any]]

    def __repr__(self) -> str:
        """As messages show it, the engine's too."""
        return "a long list of numbers"


def show(value: Any) -> str:
    """A caller's value, short enough for a message."""
    if value is None or type(value) is bool:
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, bytes | memoryview):
        return "binary data"
    return reprlib.repr(value)


def to_array(value: Any, dtype: np.dtype[Any] | None = None) -> Array:
    """A number or nested list as an array of `dtype`; by default bool, int64 or float64, as it is written.

    A mix of integers and floats is float64, unless that would round an integer and int64 holds all of it exactly.
    """
    if type(value) is LongList:
        return _join([block for run in checked(value.runs) for block in _blocks(run, dtype)])
    array = _as_written(value)
    return array if dtype is None else _convert(array, dtype)


def _blocks(run: Array | list[Any], dtype: np.dtype[Any] | None) -> list[Array]:
    if not isinstance(run, list):
        return [run if dtype is None else _convert(run, dtype)]
    if LongList in map(type, run):
        return [to_array(item, dtype)[None] for item in checked(run)]
    return [to_array(run, dtype)]


def _join(blocks: list[Array]) -> Array:
    if len({block.shape[1:] for block in blocks}) > 1:
        raise BadTensor("the list is ragged: its items differ in shape")
    if blocks[0].ndim > MAX_RANK:
        raise BadTensor(f"the rank must be at most {MAX_RANK}")
    if len({block.dtype.kind == "b" for block in blocks}) > 1:
        raise BadTensor("true and false cannot be mixed with numbers")
    dtypes = {block.dtype for block in blocks}
    dtype = np.dtype(np.int64) if len(dtypes) > 1 and _needs_int64(blocks) else np.result_type(*dtypes)
    joined, start = np.empty((sum(map(len, blocks)), *blocks[0].shape[1:]), dtype), 0
    for block in checked(blocks):
        joined[start : start + len(block)] = block
        start += len(block)
    return joined


def _needs_int64(blocks: list[Array]) -> bool:
    """Whether float64 would round one of these int64 blocks, while int64 holds the float64 ones."""
    is_rounded = False
    for block in checked(blocks):
        if block.dtype.kind == "i":
            large = block[(block > _EXACT) | (block < -_EXACT)]
            is_rounded = is_rounded or large.astype(np.float64).tolist() != large.tolist()
        elif not ((block == np.trunc(block)) & (block >= -(2.0**63)) & (block < 2.0**63)).all():
            return False
    return is_rounded


def _as_written(value: Any) -> Array:
    shape: list[int] = []
    level, kinds = [value], {type(value)}
    while list in kinds:
        if len(kinds) > 1:
            raise BadTensor("the list is ragged: it has both lists and single values at one depth")
        lengths = _distinct(len, level)
        if len(lengths) > 1:
            raise BadTensor(f"the list is ragged: it has rows of {min(lengths)} and of {max(lengths)} items")
        if len(shape) == MAX_RANK:
            raise BadTensor(f"the rank must be at most {MAX_RANK}")
        shape += lengths
        level = level[0] if len(level) == 1 else _flatten(level)
        kinds = _distinct(type, level)
    if not kinds <= {int, float, bool}:
        level = list(map(_number, level))
        kinds = _distinct(type, level)
    if bool in kinds and len(kinds) > 1:
        raise BadTensor("true and false cannot be mixed with numbers")
    try:
        array = np.fromiter(
            level, np.bool_ if bool in kinds else np.float64 if float in kinds else np.int64, len(level)
        )
    except OverflowError:
        array = np.array(level, np.float64)
    if len(kinds) > 1 and np.abs(array).max() >= _EXACT and array.tolist() != level:
        with suppress(OverflowError, ValueError):  # Past int64, or not finite.
            if (whole := list(map(int, level))) == level:
                array = np.array(whole, np.int64)
    return array.reshape(shape)


def _distinct(feature: Callable[[Any], Any], items: list[Any]) -> set[Any]:
    if len(items) <= _STEP:
        return set(map(feature, items))
    return {found for part in slices(len(items), _STEP) for found in set(map(feature, items[part]))}


def _flatten(rows: list[list[Any]]) -> list[Any]:
    flat: list[Any] = []
    for part in slices(len(rows), _STEP // (len(rows[0]) + 1) + 1):
        flat += chain.from_iterable(rows[part])
    return flat


def _number(item: Any) -> Any:
    if type(item) in (int, float, bool):
        return item
    if type(item) is str and item in NON_FINITE:
        return NON_FINITE[item]
    raise BadTensor(f"the values must be numbers, but one is {show(item)}")


def _convert(array: Array, dtype: np.dtype[Any]) -> Array:
    if array.dtype == dtype:
        return array
    if array.dtype.kind == "b":
        raise BadTensor(f"true and false are not {dtype_name(dtype)} values")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    if dtype.kind not in "iub":
        if np.isfinite(converted).all():
            return converted
        lost = np.isfinite(array) & ~np.isfinite(converted)
    elif array.dtype.kind == "f":
        lost = (converted != array) | (np.abs(array) > _EXACT)  # Past 2^53, parsing has already rounded it.
    else:
        lost = converted != array
    if lost.any():
        raise BadTensor(f"{dtype_name(dtype)} cannot hold {array[lost][0]}")
    return converted
