"""A refusal names the op, the node, the rule and what was received, and `where` points at the part to change."""

import numpy as np
import pytest

from opserve_engine import Engine, Invalid, Limits, Spec, TooLarge

from .graphs import Builder, normal

X, INTS = normal(2, 3), np.array([[1, 2, 3], [4, 5, 6]])
QKV = dict.fromkeys("qkv", normal(2, 4, 5, 8))
SEQUENCES = dict.fromkeys(("queries", "keys", "values"), normal(1, 4, 3))

BAD_CALLS = [
    ("matmul", {"a": X, "b": X}, {}, "inputs.b", "the inner sizes must match, but a is [2, 3] and b is [2, 3]"),
    ("matmul", {"a": normal(2, 3, 3), "b": normal(4, 3, 3)}, {}, "inputs.b", "broadcast"),
    ("matmul", {"a": X, "b": X.T.astype("float16")}, {}, "inputs.b", "a is float32 and b is float16"),
    ("matmul", {"a": X}, {}, "inputs.b", "missing"),
    ("add", {"a": X, "b": X.T}, {}, "inputs.b", "[3, 2]"),
    ("softmax", {"x": INTS}, {}, "inputs.x", "floating, but is int64"),
    ("softmax", {"x": X}, {"axis": 2}, "attrs.axis", "rank 2"),
    ("softmax", {"x": X}, {"axes": 1}, "attrs.axes", 'Did you mean "axis"?'),
    ("layer_norm", {"x": X, "gian": X}, {}, "inputs.gian", 'Did you mean "gain"?'),
    ("layer_norm", {"x": X, "gain": normal(2)}, {}, "inputs.gain", "gain is [2]"),
    ("layer_norm", {"x": X}, {"epsilon": -1}, "attrs.epsilon", "-1"),
    ("layer_norm", {"x": X}, {"axes": [1, -1]}, "attrs.axes", "repeat"),
    ("gelu", {"x": X}, {"approximate": "fast"}, "attrs.approximate", "tanh"),
    ("attention", QKV | {"mask": normal(5, 5)}, {}, "inputs.mask", "bias"),
    ("attention", QKV | {"mask": np.ones((3, 5), bool)}, {}, "inputs.mask", "[2, 4, 5, 5]"),
    ("attention", QKV | {"key_mask": np.ones(5, bool)}, {}, "inputs.key_mask", "[B, 5]"),
    ("attention", QKV | {"key_lengths": np.ones(3, int)}, {}, "inputs.key_lengths", "batch"),
    ("attention", QKV | dict.fromkeys("kv", normal(2, 3, 5, 8)), {}, "inputs.k", "multiple"),
    ("attention", QKV | {"v": normal(2, 4, 6, 8)}, {}, "inputs.v", "length"),
    ("attention", QKV | {"q": normal(2, 5, 8)}, {}, "inputs.v", "same number of axes"),
    ("attention", dict.fromkeys("qkv", normal(5, 8)) | {"key_mask": normal(2, 5) > 0}, {}, "inputs.key_mask", "row"),
    ("attention", QKV, {"window": [-2, 0]}, "attrs.window[0]", "-2"),
    ("reshape", {"x": X}, {"shape": [4, -1]}, "attrs.shape", "[2, 3]"),
    ("reshape", {"x": X, "shape": np.array([-1, -1])}, {}, "inputs.shape", "one -1"),
    ("reshape", {"x": X}, {"shape": ["rows", -1]}, "attrs.shape", '"rows"'),
    ("slice", {"x": X}, {"starts": [0], "ends": [1], "steps": [0]}, "attrs.steps", "0"),
    ("concat", {"x": [X, X.T]}, {"axis": 0}, "inputs.x[1]", "[3, 2]"),
    ("split", {"x": X}, {"split": [1, 2]}, "attrs.split", "[1, 2]"),
    ("top_k", {"x": X}, {"k": 4}, "attrs.k", "is 4"),
    ("batched_gemm", {"a": [X, X], "b": [X.T, X]}, {}, "inputs.b[1]", "inner sizes"),
    ("batched_gemm", {"a": [X], "b": [X.T], "alphas": normal(2)}, {}, "inputs.alphas", "[2]"),
    ("matmul_bp", {"a": X, "b": X.T, "grad": X}, {}, "inputs.grad", "[2, 2]"),
]
# Only a run can find these.
BAD_DATA = [
    ("gather", {"x": X, "indices": np.array([0, 2])}, "index 2 is out of range"),
    ("gather", {"x": X, "indices": np.array([-(2**63)])}, "out of range"),
    ("gather", {"x": X[:0], "indices": np.array([0])}, "out of range"),
    ("gather", {"x": INTS, "indices": np.array([-3])}, "index -3 is out of range"),
    ("gather_bp", {"x": X, "indices": np.array([7]), "grad": X[:1]}, "index 7 is out of range"),
    ("gather_elements", {"x": X, "indices": np.array([[0, 0, 2]])}, "index 2 is out of range"),
    ("gather_nd", {"x": X, "indices": np.array([[0, 3]])}, "index 3 is out of range"),
    ("div", {"a": INTS, "b": INTS - 1}, "zero"),
    ("mod", {"a": INTS, "b": INTS - 1}, "zero"),
    ("dot_product_attention", SEQUENCES | {"mask": np.array([[1, 0.5, 0]])}, "0 and 1"),
    ("dot_product_attention", SEQUENCES | {"mask": np.array([[1, 2, 0]])}, "0 and 1"),
    ("dot_product_attention", SEQUENCES | {"mask": np.array([[1, np.nan, 0]], "float16")}, "0 and 1"),
]


def refusal(kind, function, *arguments, **options):
    with pytest.raises(kind) as raised:
        function(*arguments, **options)
    return raised.value


def as_second_node(op, inputs, attrs):
    g = Builder()
    g.neg(g.input("first", X))
    [out] = g.node(op, inputs, attrs)
    g.nodes[1]["name"] = "culprit"
    return g.graph(out), g.feeds


@pytest.mark.parametrize(("op", "inputs", "attrs", "where", "words"), BAD_CALLS, ids=[call[0] for call in BAD_CALLS])
def test_a_bad_call_of_an_op(default_engine, op, inputs, attrs, where, words):
    alone = refusal(Invalid, default_engine.run_op, op, inputs, attrs)
    assert alone.where == where and alone.message.startswith(f"{op}: ") and words in alone.message
    in_graph = refusal(Invalid, default_engine.run, *as_second_node(op, inputs, attrs))
    assert in_graph.where == f"nodes[1].{where}"
    assert in_graph.message == alone.message.replace(op, f'{op} (node "culprit")', 1)


@pytest.mark.parametrize(("op", "inputs", "words"), BAD_DATA, ids=[call[0] for call in BAD_DATA])
def test_bad_data(engine, op, inputs, words):
    assert words in refusal(Invalid, engine.run_op, op, inputs).message
    in_graph = refusal(Invalid, engine.run, *as_second_node(op, inputs, {}))
    assert in_graph.where.startswith("nodes[1]") and '"culprit"' in in_graph.message and words in in_graph.message


def test_an_empty_gather_reads_no_index(default_engine):
    for shape, axis, expected in [((2, 0), 0, (1, 0)), ((0, 2), 1, (0, 1))]:
        out = default_engine.run_op("gather", {"x": normal(*shape), "indices": [5]}, {"axis": axis})["out"]
        assert out.shape == expected


def test_unknown_names_get_the_nearest(default_engine):
    assert '"matmul"' in refusal(Invalid, default_engine.run_op, "matmull", {}).message
    assert refusal(Invalid, Engine, device="tpu").where == "device"
    assert "baseline" in refusal(Invalid, Engine, isa="mmx").message


def test_bare_values_take_their_dtype_from_the_op(default_engine):
    def dtype_of(op, **inputs):
        return default_engine.run_op(op, inputs)["out"].dtype.name

    assert dtype_of("add", a=[1, 2], b=3) == "float32"
    assert dtype_of("add", a=[1, 2], b=np.ones(2, "int8")) == "int8"
    assert dtype_of("gather", x=X.astype("float16"), indices=[1]) == "float16"
    for bare in (1.9, 300):
        assert refusal(Invalid, dtype_of, "add", a=bare, b=np.ones(2, "int8")).where == "inputs.a"


def relu_node(**changes):
    return {"op": "relu", "inputs": {"x": "x"}, "outputs": ["y"]} | changes


GRAPH = {
    "inputs": {"x": {"dtype": "float32", "shape": ["n", 3]}, "more": {"dtype": "float32", "shape": ["n"]}},
    "nodes": [relu_node()],
    "outputs": ["y"],
}


@pytest.mark.parametrize(
    ("change", "where", "words"),
    [
        ({"format": 2}, "format", "2"),
        ({"node": []}, "node", '"nodes"'),
        ({"nodes": [relu_node(op="rellu")]}, "nodes[0].op", '"relu"'),
        ({"nodes": [relu_node(inputs={"x": "y"})]}, "nodes[0].inputs.x", "before"),
        ({"nodes": [relu_node(inputs={"x": ["x"]})]}, "nodes[0].inputs.x", "one value"),
        ({"nodes": [relu_node(outputs=["y", "z"])]}, "nodes[0].outputs", "2 outputs"),
        ({"nodes": [relu_node(), relu_node()]}, "nodes[1].outputs[0]", "twice"),
        ({"constants": {"x": X}}, "constants.x", "twice"),
        ({"outputs": ["x", "yy"]}, "outputs[1]", '"y"'),
        ({"outputs": ["y", "y"]}, "outputs[1]", "twice"),
        ({"inputs": {"x": {"dtype": "float", "shape": []}}}, "inputs.x.dtype", "float32"),
        ({"inputs": {"x": {"dtype": "float32", "shape": [-1, 3]}}}, "inputs.x.shape", "name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_graph(default_engine, change, where, words):
    error = refusal(Invalid, default_engine.compile, GRAPH | change)
    assert error.where == where and words in error.message


@pytest.mark.parametrize(
    ("call", "where", "words"),
    [
        ({"inputs": {}}, "inputs.x", "missing"),
        ({"inputs": {"x": X, "mor": X}}, "inputs.mor", '"more"'),
        ({"inputs": {"x": X.T}}, "inputs.x", "[n, 3], but is [3, 2]"),
        ({"inputs": {"x": X.astype(float)}}, "inputs.x", "float32, but is float64"),
        ({"inputs": {"x": X.astype(complex)}}, "inputs.x", "complex"),
        ({"inputs": {"x": X, "more": X[0]}}, "inputs.more", '"n" is 2 in input "x", but 3'),
        ({"inputs": {"x": Spec("float32", (2, 3))}}, "inputs.x", "no data"),
        ({"inputs": {"x": X}, "outputs": ["z"]}, "outputs[0]", '"z"'),
        ({"inputs": {"x": X}, "constants": {"w": X}}, "constants.w", '"w"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_call_of_a_graph(default_engine, call, where, words):
    error = refusal(Invalid, default_engine.run, GRAPH, **call)
    assert error.where == where and words in error.message


@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        ("matmul", {"a": normal(65536, 1), "b": normal(1, 65536)}, {}),
        ("sequence_mask", {"lengths": np.array([2**40])}, {}),
        ("sequence_mask", {"lengths": np.array([2**63 - 1])}, {}),
        ("expand", {"x": X}, {"shape": [2**32, 2**32, 1, 1]}),
        ("tile", {"x": X}, {"repeats": [2**62, 2**62]}),
        ("pad", {"x": X}, {"pads": [0, 0, 2**63 - 1, 0]}),
        ("range", {}, {"limit": 10**30}),
        ("one_hot", {"indices": INTS}, {"depth": 2**40}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_small_call_with_a_huge_result_is_refused_when_it_is_bound(default_engine, op, inputs, attrs):
    refusal(TooLarge, default_engine.bind_op, op, inputs, attrs)
    refusal(TooLarge, default_engine.bind, *as_second_node(op, inputs, attrs))


def test_limits_admit_a_call_that_fits_exactly_and_refuse_it_with_one_less():
    inputs = {"a": normal(30, 20), "b": normal(20, 10)}
    call = Engine(limits=Limits(memory_bytes=1200, flops=12_000)).bind_op("matmul", inputs)
    assert (call.peak_bytes, call.flops) == (30 * 10 * 4, 2 * 30 * 20 * 10)
    for limits, words in [(Limits(memory_bytes=1199), "1,200 bytes"), (Limits(flops=11_999), "12,000 operations")]:
        assert words in refusal(TooLarge, Engine(limits=limits).bind_op, "matmul", inputs).message


def test_nodes_outputs_and_rank_are_limited():
    engine, g = Engine(limits=Limits(nodes=3, outputs=2)), Builder()
    names = [g.neg(g.input("x", X)) for _ in range(3)]
    assert len(engine.run(g.graph(*names[:2]), g.feeds)) == 2
    assert refusal(TooLarge, engine.run, g.graph(*names), g.feeds).where == "outputs"
    assert refusal(TooLarge, engine.run, g.graph(g.neg("x")), g.feeds).where == "nodes"
    refusal(TooLarge, engine.run_op, "split", {"x": X}, {"axis": 1, "num_outputs": 3})
    assert "12" in refusal(Invalid, engine.run_op, "unsqueeze", {"x": normal(*[1] * 12)}, {"axes": [0]}).message


def test_folding_constants_counts_against_the_limits():
    g = Builder()
    total = g.reduce_sum(g.mul(normal(1000, 1), normal(1, 1000)))
    refusal(TooLarge, Engine(limits=Limits(memory_bytes=1 << 20)).compile, g.graph(total))


POSITIONS = {
    "sliced": lambda g: g.slice(normal(512, 2), starts=[0], ends=["time"]),
    "looked up": lambda g: g.gather(normal(512, 2), g.range(limit="time")),
}


@pytest.mark.parametrize("spelling", POSITIONS)
def test_an_input_that_is_too_long_for_the_model_is_named(default_engine, spelling):
    g = Builder()
    words = g.gather(normal(9, 2), g.input("ids", np.ones((1, 512), int), ["batch", "time"]))
    compiled = default_engine.compile(g.graph(g.add(words, POSITIONS[spelling](g))))
    assert default_engine.run(compiled, g.feeds)
    error = refusal(Invalid, default_engine.run, compiled, {"ids": np.ones((1, 600), int)})
    assert error.where == "inputs.ids"
    assert error.message.startswith('input "ids" is too large: its size "time" is 600, and ')
    assert "has room for 512" in error.message


def test_bad_data_is_traced_to_its_input_and_not_blamed_on_a_size(default_engine):
    g = Builder()
    words = g.gather(normal(9, 2), g.input("ids", np.full((1, 600), 9), ["batch", "time"]))
    error = refusal(Invalid, default_engine.run, g.graph(words, POSITIONS["sliced"](g)), g.feeds)
    assert error.where == "nodes[0]" and error.message.endswith('computes from the input "ids" [1, 600]')


def test_a_suggestion_does_not_name_what_was_given(default_engine):
    graph = {"inputs": dict.fromkeys(["input_ids", "attention_mask"], GRAPH["inputs"]["x"]), "outputs": ["input_ids"]}
    for function, *arguments in [
        (default_engine.run, graph, {"input_ids": X, "token_ids": X}),
        (default_engine.run, GRAPH | {"constants": {"w1": X}}, {"x": X}, {"constants": {"w1": X, "w2": X}}),
        (default_engine.run, GRAPH, {"x": X}, {"outputs": ["y", "yy"]}),
        (default_engine.run_op, "layer_norm", {"x": X, "gain": X, "gain2": X}),
    ]:
        options = arguments.pop() if len(arguments) > 2 else {}
        assert "Did you mean" not in refusal(Invalid, function, *arguments, **options).message
