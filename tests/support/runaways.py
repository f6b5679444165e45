"""Small bodies for /v1/run that ask for minutes of work, each in another stage."""

from .calls import node


def _call(nodes, constants=None):
    inputs = {"x": {"dtype": "float32", "shape": [1]}}
    graph = {"inputs": inputs, "constants": constants or {}, "nodes": nodes, "outputs": [nodes[-1]["outputs"][0]]}
    return {"graph": graph, "inputs": {"x": [1]}}


def long_folding(seed=0):
    return _call(
        [
            node("constant_of_shape", {}, "a", shape=[1000, 10**7 + seed], value=1),
            node("matmul", {"a": "a", "b": "a"}, "product", transpose_b=True),
            node("reduce_sum", {"x": "product"}, "y"),
        ]
    )


def many_keys(seed=0):
    return _call(
        [
            node("expand", {"x": "x"}, "q", shape=[1, 1, 1, 4]),
            node("expand", {"x": "x"}, "k", shape=[1, 1, 10**12 + seed, 4]),
            node("attention", {"q": "q", "k": "k", "v": "k"}, "y"),
        ]
    )


def long_compiling(seed=0, layers=5000):
    """Each of these nodes becomes dozens, and more again for its gradient."""
    nodes = [node("expand", {"x": "x"}, "h0", shape=[1, 2, 3 + seed])]
    for layer in range(layers):
        inputs = dict.fromkeys(("queries", "keys", "values"), f"h{layer}")
        nodes.append(node("dot_product_attention", inputs, f"h{layer + 1}"))
    return _call(nodes) | {"grad": {"of": f"h{layers}", "wrt": ["x"]}}


def long_shape(seed=0):
    """The shape of its result depends on a value that takes long to compute."""
    return _call(
        [
            node("expand", {"x": "x"}, "q", shape=[1, 1, 1_000_000 + seed, 4]),
            node("attention", {"q": "q", "k": "q", "v": "q"}, "seen"),
            node("reduce_max", {"x": "seen"}, "most"),
            node("cast", {"x": "most"}, "length", to="int64"),
            node("sequence_mask", {"lengths": "length"}, "y"),
        ]
    )


RUNAWAYS = [long_folding, many_keys, long_compiling, long_shape]


def large_folding(seed, doublings=18, values=24 << 20):
    """Two kilobytes that fold to four times `values` bytes, from a constant that is reached along 2^18 paths."""
    nodes = [node("add", {"a": f"c{step}", "b": f"c{step}"}, f"c{step + 1}") for step in range(doublings)]
    nodes += [
        node("tile", {"x": f"c{doublings}"}, "tiled", repeats=[values // 96]),
        node("cum_sum", {"x": "tiled"}, "sums", axis=0),
        node("mul", {"a": "sums", "b": "x"}, "scaled"),
        node("reduce_max", {"x": "scaled"}, "y"),
    ]
    return _call(nodes, {"c0": {"dtype": "float32", "data": [seed + 1] * 96}})
