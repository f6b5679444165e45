"""Comparisons that the engine's tests share."""

import inspect
from contextlib import contextmanager

import ml_dtypes
import numpy as np
import pytest

from .table import FLOATS
from .table.case import tensors


@contextmanager
def about(subject):
    """Says which turn of a loop failed."""
    try:
        yield
    except Exception as error:
        error.add_note(str(subject))
        raise


def for_each_row(rows):
    """Makes a test of one row into a test for each op. One for each row would spend most of its time in pytest."""

    def decorate(check):
        @pytest.mark.parametrize("op", dict.fromkeys(case.op for case in rows))
        def test(op, **fixtures):
            for case in rows:
                if case.op == op:
                    with about(case):
                        check(case=case, **fixtures)

        parameters = inspect.signature(check).parameters.values()
        test.__signature__ = inspect.Signature([p.replace(name="op") if p.name == "case" else p for p in parameters])
        return test

    return decorate


def assert_close(actual, expected, dtype=None, *, by_element=False, roundings=1):
    """`actual` may be off by its own rounding, plus the error of float32 (or float64) arithmetic on numbers of the
    size of the largest result, or with `by_element` of each result. NaN and infinities must match."""
    expected, dtype = np.asarray(expected), dtype or actual.dtype.name
    assert (actual.dtype.name, actual.shape) == (dtype, expected.shape)
    with np.errstate(all="ignore"):
        if dtype not in FLOATS:
            np.testing.assert_array_equal(actual, expected.astype(dtype))
            return
        limits, actual, exact = ml_dtypes.finfo(dtype), actual.astype(float), expected.astype(float)
        rounded = exact.astype(dtype).astype(float)
        finite = np.isfinite(rounded)
        size = np.where(finite, np.abs(exact), 0)
        scale = np.maximum(size, 0.1) if by_element else size.max(initial=1)
        arithmetic = (2e-14 if dtype == "float64" else 2e-6) * (1 if by_element else 2)
        allowed = arithmetic * scale + float(limits.eps) / 2 * (size if roundings == 1 else roundings * scale)
        same = (actual == rounded) | (np.isnan(actual) & np.isnan(rounded))
        wrong = ~np.where(finite, np.abs(actual - exact) <= allowed, same)
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.size} differ, first at {np.argwhere(wrong)[0]}: "
        f"{actual[wrong][:5].tolist()} should be {exact[wrong][:5].tolist()}"
    )


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes(), f"{(actual != expected).sum()} of {actual.size} differ"


def pairs(actual, expected):
    """The tensors of two results, side by side."""
    actual, expected = tensors(actual), tensors(expected)
    assert actual.keys() == expected.keys()
    return [(actual[name], expected[name]) for name in expected]


def assert_derivative(function, x, gradient, seeds, rng, step=1e-6):
    """`gradient` is that of Σ seeds · function(x), as a central difference in a random direction finds it."""
    assert (gradient.dtype, gradient.shape) == (x.dtype, x.shape)
    direction = rng.standard_normal(x.shape)
    ahead, behind = (function(np.asarray(x + sign * step * direction)) for sign in (1, -1))
    with np.errstate(invalid="ignore"):  # the mean of nothing is NaN, and its largest element −Inf, at any x
        changes = [(a - b) * seed for a, b, seed in zip(ahead, behind, seeds, strict=True) if x.size]
    measured, terms = sum(change.sum() for change in changes) / (2 * step), gradient * direction
    allowed = 2e-6 * (1 + np.linalg.norm(terms))
    assert abs(terms.sum() - measured) <= allowed, f"the gradient gives {terms.sum()}, and differences {measured}"
