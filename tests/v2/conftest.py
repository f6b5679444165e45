import numpy as np
import pytest

from opserve.wire import DTYPES
from tests.store.helpers import Api

# With no nodes it would not reach a kernel, so each dtype is reversed by a gather.
REVERSING = {
    "inputs": {dtype: {"dtype": dtype, "shape": [2, "n"]} for dtype in DTYPES},
    "constants": {"order": {"dtype": "int64", "data": [1, 0]}},
    "nodes": [
        {"op": "gather", "inputs": {"x": dtype, "indices": "order"}, "outputs": [f"{dtype}_out"]} for dtype in DTYPES
    ],
    "outputs": [f"{dtype}_out" for dtype in DTYPES],
}


@pytest.fixture(scope="session")
def models(server):
    """The shared server, with `v2.scale` (version 1 doubles and is current, version 2 triples) and `v2.reverse`."""
    api = Api(server)
    api.put("v2.scale", 2, options={"batch": True})
    api.put("v2.scale", 3, activate=False)
    api("PUT", "/v1/graphs/v2.reverse", {"graph": REVERSING})
    return server


@pytest.fixture
def x():
    return np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture(params=[3, 0], ids=["filled", "empty"])
def every_dtype(request):
    """bool and the bytes come first, so the wider ones lie unaligned in a binary body."""
    values = np.arange(2 * request.param).reshape(2, request.param) * 1.5
    return {name: values.astype(dtype) for name, dtype in reversed(DTYPES.items())}
