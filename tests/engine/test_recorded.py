"""Calls whose results were worked out elsewhere: edge cases, and recordings of ND4J 1.0.0-M2.1."""

import json
from pathlib import Path

import numpy as np
import pytest

from opserve_engine import Invalid

from .checks import pairs
from .table.case import each

DATA = Path(__file__).parent.parent / "data"
CALLS = [call for name in ("edge_cases", "nd4j_recorded") for call in json.loads((DATA / f"{name}.json").read_text())]


def array(tensor, dtype=None):
    return np.array([*map(float, tensor["data"])]).astype(dtype or tensor["dtype"]).reshape(tensor["shape"])


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call["name"])
def test_recorded_call(engine, call):
    arguments = call["op"], each(array, call["inputs"]), call["attrs"]
    if call.get("status") == 422:
        with pytest.raises(Invalid, match=call["op"]):
            engine.run_op(*arguments)
        return
    for actual, tensor in pairs(engine.run_op(*arguments), call["expected"]):
        expected = array(tensor, "float64")
        assert (actual.dtype.name, actual.shape) == (tensor["dtype"], expected.shape)
        allowed = call["tolerance"] * np.abs(expected).max(initial=1)
        np.testing.assert_allclose(actual.astype(float), expected, rtol=0, atol=allowed)
