"""Models as people really have them: old and new opsets, functions, external data, and damage."""

import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import opserve
from opserve import Invalid, from_onnx

X = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)
W = np.arange(4096, dtype=np.float32).reshape(4, 1024)


def parse(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "my" : 1]>\n{text}')


@pytest.fixture
def run(engine):
    return lambda model, **inputs: engine.run(from_onnx(model).to_dict(), inputs)


@pytest.fixture
def linear():
    model = parse("g (float[batch, time, 4] x) => (float[batch, time, 1024] y) { h = MatMul(x, w) y = Relu(h) }")
    model.graph.initializer.append(numpy_helper.from_array(W, "w"))
    return model


def test_names_are_kept(linear, engine):
    graph = from_onnx(linear)
    assert graph.inputs == {"x": {"dtype": "float32", "shape": ["batch", "time", 4]}}
    assert (list(graph.constants), list(graph.outputs)) == (["w"], ["y"])
    hidden = engine.run(graph.to_dict(), {"x": X}, outputs=["h"], constants={"w": -W})["h"]
    # The terms are in the thousands and cancel, so the bound is float32's for a sum of four: a share of their sizes.
    assert (abs(hidden - X.astype(float) @ -W) <= 4 * 2**-24 * (abs(X) @ W)).all()


def test_a_weight_that_is_also_listed_as_an_input_is_a_constant(linear):
    linear.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, W.shape))
    assert list(from_onnx(linear).inputs) == ["x"]


def test_outputs_may_be_inputs_or_constants(run):
    model = parse("g (float[N] x) => (x, c, y) { c = Constant <value_ints = [1, 2]> () y = Cast <to = 1> (x) }")
    result = run(model, x=X[0, 0])
    assert {name: array.tolist() for name, array in result.items()} == {
        "x": list(X[0, 0]),
        "c": [1, 2],
        "y": list(X[0, 0]),
    }


@pytest.mark.parametrize("size", [None, -1, "?", "", "None"])
def test_sizes_without_names_vary_independently(size, run):
    a, b, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [size, 4]) for name in "aby")
    model = helper.make_model(helper.make_graph([helper.make_node("Concat", "ab", "y", axis=0)], "g", [a, b], [y]))
    assert [spec["shape"] for spec in from_onnx(model).inputs.values()] == [["a_0", 4], ["b_0", 4]]
    np.testing.assert_array_equal(run(model, a=X[0], b=X[1, :1])["y"], X.reshape(6, 4)[:4])


@pytest.mark.parametrize(
    ("opset", "body", "expected"),
    [
        (11, "y = Softmax(x)", np.exp(X) / np.exp(X).sum((1, 2), keepdims=True)),
        (12, "y = LogSoftmax <axis = 2> (x)", X - np.log(np.exp(X).sum(2, keepdims=True))),
        (13, "y = Softmax <axis = 1> (x)", np.exp(X) / np.exp(X).sum(1, keepdims=True)),
        (11, "y = ReduceSum <axes = [0, -1], keepdims = 0> (x)", X.sum((0, 2))),
        (11, "u = Unsqueeze <axes = [0, 2]> (x) y = Squeeze <axes = [2]> (u)", X[None]),
        (11, "z, y = Split <axis = 2, split = [1, 3]> (x)", X[..., 1:]),
        (13, "z, y = Split <axis = 2> (x)", X[..., 2:]),
        (11, "y = Dropout <ratio = 0.5> (x)", X),
        (7, "y = Add(x, x)", 2 * X),
    ],
)
def test_older_opsets_keep_their_meaning(opset, body, expected, run):
    result = run(parse(f"g (float[A, B, C] x) => (y) {{ {body} }}", opset), x=X)
    np.testing.assert_allclose(result["y"], expected.astype(np.float32), atol=1e-6, strict=True)


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize(
    ("base", "exponent", "expected"),
    [
        (np.float16(-1), np.int64(2049), -1),
        (np.float16(-1), np.int32(70_001), -1),
        (np.float16(-1), np.float32(2049), -1),
        (np.float16(2), np.float32(15.003), 2**15.003),
        (np.float32(-1), np.int64(2**24 + 1), -1),
        (np.int32(0), np.int64(2**32), 0),
        (np.int64(9), np.float32(0.5), 3),
        (np.float16(3), np.int64(2), 9),
    ],
)
def test_pow_keeps_an_exponent_that_its_bases_dtype_cannot_hold(base, exponent, expected, is_constant, run):
    inputs = {"x": np.array([base]), "e": np.array([exponent])}
    declared = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), [1]) for n, x in inputs.items()
    ]
    constants = [numpy_helper.from_array(inputs.pop("e"), "e")] if is_constant else []
    graph = helper.make_graph(
        [helper.make_node("Pow", "xe", "y")], "g", declared, [onnx.ValueInfoProto(name="y")], constants
    )
    np.testing.assert_array_equal(
        run(helper.make_model(graph), **inputs)["y"], np.array([expected], base.dtype), strict=True
    )


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhld,lrd->bhlr", [(2, 3, 4, 5), (4, 6, 5)]),
        ("ibnd,jbnd->bnij", [(4, 2, 3, 5), (6, 2, 3, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (1, 5, 4, 2)]),
        ("ab, bc, cd -> da", [(2, 3), (3, 4), (4, 5)]),
        ("ij,kl->li", [(2, 3), (4, 5)]),
        ("bA", [(2, 3)]),
        ("i,i", [(3,), (3,)]),
    ],
)
def test_einsum(equation, shapes, run):
    inputs = {f"x{at}": np.random.default_rng(at).standard_normal(shape) for at, shape in enumerate(shapes)}
    declared = ", ".join(f"double{list(x.shape)} {name}" for name, x in inputs.items())
    model = parse(f'g ({declared}) => (y) {{ y = Einsum <equation = "{equation}"> ({", ".join(inputs)}) }}')
    np.testing.assert_allclose(run(model, **inputs)["y"], np.einsum(equation, *inputs.values()), strict=True)


FUNCTIONS = """
g (float[A, B, C] x) => (y, z) {
    top = Constant <value_float = 0.5> ()
    y = my.Twice <slope = 0.25> (x, top)
    z = my.Leak(x)
}
<domain: "my", opset_import: ["" : 18, "my" : 1]>
Twice <slope> (x, top) => (y) { h = my.Leak <by: float = @slope> (x) y = my.Leak <by: float = @slope> (h, top) }
<domain: "my", opset_import: ["" : 18]>
Leak <by: float = 0.125> (x, top) => (y) { h = LeakyRelu <alpha: float = @by> (x) y = Clip(h, , top) }
"""


def test_functions_are_inlined_with_their_attributes_and_optional_inputs(run):
    result = run(parse(FUNCTIONS), x=X)
    np.testing.assert_array_equal(result["y"], np.where(X < 0, X / 16, X).clip(max=0.5))
    np.testing.assert_array_equal(result["z"], np.where(X < 0, X / 8, X))


def test_a_function_that_calls_itself_is_refused():
    text = 'g (float[N] x) => (y) { y = my.F(x) } <domain: "my", opset_import: ["my" : 1]> F (x) => (y) { y = my.F(x) }'
    with pytest.raises(Invalid, match="nested over"):
        from_onnx(parse(text))


def test_one_message_lists_everything_that_is_missing():
    model = parse("""
    g (float[N, 4] x, uint16[N] small, bool flag, float[1, 1, 1] cube) => (y) {
        a = my.Fused(x)
        b = NonZero(a)
        c, where = MaxPool <kernel_shape = [1]> (cube)
        d = Bernoulli(x)
        e = If(flag) <then_branch = t () => (p) { p = Tan(x) }, else_branch = f () => (q) { q = Relu(x) }>
        f = NonZero(x)
        y = Gelu(c)
    }""")
    with pytest.raises(Invalid) as refusal:
        from_onnx(model)
    assert refusal.value.message == (
        "the model needs what opserve lacks: Bernoulli, Gelu (not part of opset 18), MaxPool (with indices), NonZero, "
        "Tan, my.Fused, the dtype uint16. Export the model again with an opset that has its ops. Quantize to int8 or "
        "uint8, or push the float model with a precision of int8. Draw random numbers in the caller, and send them as "
        "an input. Cut the model around the other ops with onnx.utils.extract_model and run those in the caller, or "
        "write them with the ops that opserve has."
    )


@pytest.mark.parametrize(
    ("opset", "text", "message"),
    [
        (9, "g (float[N] x) => (y) { y = Slice <starts = [0], ends = [1]> (x) }", r"opset 11\)\. Raise the model"),
        (18, "g (float[N] x) => (y) { y = com.microsoft.nchwc.Conv(x) }", r"nchwc\.Conv\. .*ORT_ENABLE_EXTENDED"),
        (18, "g (float[N] x) => (y) { y = com.microsoft.BeamSearch(x) }", "push the model's Hugging Face folder"),
        (18, "g (float[N] x) => (y) { y = com.microsoft.Gelu <fast = 1> (x) }", r"Gelu \(fast\)\. Push the file as"),
        (18, "g (float[N] x) => (y) { y = com.microsoft.BiasGelu(, x) }", "its input x is left out"),
        (18, "g (float[N] x) => (y) { h = Relu(y) y = Relu(h) }", 'no value "h" is defined'),
        (999, "g (float[N] x) => (y) { y = Relu(x) }", "opset 999, but the installed onnx package stops at"),
        (18, "g (float[] x) => (y) { y = Relu(x) }", r'unknown rank \("x"\)'),
        (18, "g (float[N] x) => (y) { y = Relu(h) }", r'Relu \(node "y"\): no value "h" is defined'),
        (18, "g (float[N] x) => (z) { y = Relu(x) }", 'outputs: no value "z"'),
        (18, "g (float[2, 3] x) => (y) { y = MatMul(x, x) }", r'MatMul \(node "y"\) is not valid ONNX'),
        (18, "g (float[N] x) => (y) { y = Relu <slope = 1> (x) }", "not valid ONNX.*slope"),
    ],
)
def test_refusals_name_the_cause(opset, text, message):
    with pytest.raises(Invalid, match=message):
        from_onnx(parse(text, opset))


@pytest.fixture
def external(linear, tmp_path):
    (tmp_path / "model").mkdir()
    onnx.save(linear, tmp_path / "model/m.onnx", save_as_external_data=True, location="m.data")
    return tmp_path / "model/m.onnx"


def test_external_data(external):
    for model in external, str(external), onnx.load(external):
        np.testing.assert_array_equal(from_onnx(model).constants["w"], W)
    with pytest.raises(Invalid, match="give the path"):
        from_onnx(onnx.load(external, load_external_data=False))


def test_external_data_that_is_cut_off_or_missing(external):
    data = external.with_suffix(".data")
    data.write_bytes(data.read_bytes()[:100])
    with pytest.raises(Invalid, match='the data of "w" cannot be read'):
        from_onnx(external)
    data.unlink()
    with pytest.raises(Invalid, match=r"m\.data"):
        from_onnx(external)


def test_external_data_must_lie_in_the_models_folder(external):
    external.with_suffix(".data").rename(external.parent.parent / "m.data")
    model = onnx.load(external, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../m.data"
    external.write_bytes(model.SerializeToString())
    with pytest.raises(Invalid, match='the data of "w" cannot be read'):
        from_onnx(external)


def test_external_data_may_be_linked_as_in_the_hubs_cache_but_not_to_anywhere(external, tmp_path):
    (tmp_path / "blobs").mkdir()
    data = external.with_suffix(".data")
    for file, blob in (external, "1a"), (data, "2b"):
        file.rename(tmp_path / "blobs" / blob)
        file.symlink_to(f"../blobs/{blob}")
    np.testing.assert_array_equal(from_onnx(external).constants["w"], W)
    (tmp_path / "blobs/2b").rename(tmp_path / "private")
    data.unlink()
    data.symlink_to(tmp_path / "private")
    with pytest.raises(Invalid, match="leads out of the model's folder"):
        from_onnx(external)


def test_nodes_may_come_in_any_order(run):
    model = parse("""g (float[A, B, C] x, bool flag) => (y) {
        y = If(flag) <then_branch = t () => (p) { p = Neg(q) q = Add(b, a) }, else_branch = f () => (r) { r = Abs(a) }>
        b = Mul(a, a)
        a = Relu(x)
    }""")
    np.testing.assert_array_equal(run(model, x=X, flag=True)["y"], -(X.clip(0) ** 2 + X.clip(0)))
    np.testing.assert_array_equal(run(model, x=X, flag=False)["y"], X.clip(0))


SQUEEZE = """g (float[A, %s, 4] x) => (y) <int64[1] one = {1}> {
    sizes = Shape(x)
    size = Gather(sizes, one)
    is_one = Equal(size, one)
    h = If(is_one) <then_branch = t () => (p) { p = Squeeze(x, one) }, else_branch = f () => (q) { q = Identity(x) }>
    y = Relu(h)
}"""


@pytest.mark.parametrize(("declared", "size"), [("1", 1), ("3", 3), ("B", 1), ("B", 3)])
def test_an_if_on_a_size(declared, size, engine):
    """As the TorchScript exporter writes `x.squeeze(1)`."""
    compiled, x = engine.compile(from_onnx(parse(SQUEEZE % declared)).to_dict()), X[:, :size]
    call = engine.bind(compiled, {"x": x})
    np.testing.assert_array_equal(call.run()["y"], x.squeeze().clip(0), strict=True)
    assert bool(call.binding.sizes) == declared.isdigit()  # whether it was compiled on the names of its sizes


def test_an_if_on_a_computed_value(run):
    model = parse("""g (float[A, B, C] x) => (y) <float zero = {0}> {
        total = ReduceSum <keepdims = 0> (x)
        flag = Less(total, zero)
        y = If(flag) <then_branch = t () => (p) { p = Neg(x) }, else_branch = f () => (q) { q = Identity(x) }>
    }""")
    for x in abs(X), -abs(X):
        np.testing.assert_array_equal(run(model, x=x)["y"], abs(X))


def test_a_branch_that_a_stored_condition_rules_out_may_need_anything(run):
    model = parse("""g (float[A, B, C] x) => (y) <bool training = {0}> {
        y = If(training) <then_branch = t () => (p) { p = Bernoulli(x) },
                          else_branch = f () => (q) <float two = {2}> { q = Mul(x, two) }>
    }""")
    np.testing.assert_array_equal(run(model, x=X)["y"], 2 * X)


def test_a_name_that_the_exporter_reused_may_get_two_sizes(client):
    model = parse("g (float[batch, sequence] a, float[batch, sequence] b) => (y) { y = Concat <axis = 1> (a, b) }")
    a, b = np.ones((2, 3), np.float32), np.zeros((2, 5), np.float32)
    for batch in False, True:
        found = client.register("onnx-reused-name", from_onnx(model), batch=batch).run({"a": a, "b": b})["y"]
        np.testing.assert_array_equal(found, np.hstack([a, b]))


@pytest.mark.parametrize(("factor", "size"), [(0.7, 7), (2.5, 25), (1 / 3, 3)])
def test_resize_by_a_factor_compiles_once_for_all_sizes(factor, size, engine):
    model = parse(f"g (float[B, T] x) => (y) <float[2] by = {{1, {factor}}}> {{ y = Resize(x, , by) }}")
    compiled = engine.compile(from_onnx(model).to_dict(), batch=True)
    call = engine.bind(compiled, {"x": np.ones((2, 10), np.float32)})
    assert call.run()["y"].shape == (2, size) and not call.explain()["notes"]


def test_an_integer_product_is_exact_beyond_float32(run):
    a, b = np.random.default_rng(0).integers(0, 256, (2, 2048, 32), np.uint8)
    model = parse("g (uint8[32, 2048] a) => (y) { y = MatMulInteger(a, b) }")
    model.graph.initializer.append(numpy_helper.from_array(b, "b"))
    np.testing.assert_array_equal(run(model, a=a.T)["y"], a.T.astype(np.int32) @ b, strict=True)


@pytest.mark.parametrize("scales", ["a_scale, b_scale", "b_scale, a_scale"])
@pytest.mark.parametrize("b_scale", ["float b_scale = {2}", "float[2] b_scale = {2, 2}"])
def test_a_dynamic_product_takes_activations_unrounded_whichever_scale_is_first(scales, b_scale, run):
    model = parse(f"""g (float[A, B, 4] x) => (y, fused) <int8[4, 2] b = {{0, 1, 2, 3, 4, 5, 6, 7}}, {b_scale}> {{
        a, a_scale, zero = DynamicQuantizeLinear(x)
        sums = MatMulInteger(a, b, zero)
        floats = Cast <to = 1> (sums)
        scale = Mul({scales})
        y = Mul(floats, scale)
        fused = com.microsoft.MatMulIntegerToFloat(a, b, {scales}, zero)
    }}""")
    for found in run(model, x=X).values():
        np.testing.assert_allclose(found, X @ np.arange(0, 16, 2).reshape(4, 2), atol=1e-5)


def test_onnx_runtimes_own_format_is_named(tmp_path):
    (tmp_path / "m.ort").write_bytes(b"\x14\0\0\0ORTM" + bytes(100))
    with pytest.raises(Invalid, match=r"\.ort format: push the \.onnx file"):
        from_onnx(tmp_path / "m.ort")


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n", b"PK\x03\x04" * 9])
def test_a_file_that_is_no_model(content, tmp_path):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(Invalid, match=r"not an? (whole )?ONNX model"):
        from_onnx(tmp_path / "m.onnx")


def test_a_damaged_file_gives_a_graph_or_a_refusal(tmp_path):
    rich = """g (float[B, 2, T, 4] x, bool[T, T] m) => (y) <float[4] w = {1, 2, 3, 4}, int64[1] s = {3}> {
        a, k, v, p = Attention <is_causal = 1, qk_matmul_output_mode = 2> (x, x, x, m, x, x)
        n, mean = LayerNormalization <axis = 3> (a, w)
        c = ConstantOfShape <value = float[1] {2}> (s)
        h = HardSwish(n)
        q, scale, zero = DynamicQuantizeLinear(h)
        d = com.microsoft.MatMulIntegerToFloat(q, q, scale, scale, zero)
        e = com.microsoft.MultiHeadAttention <num_heads = 2> (d, d, d, , m)
        r = Resize <mode = "linear"> (e, , w)
        i = If(m) <then_branch = t () => (u) { u = Conv <pads = [1, 1]> (r, r) }, else_branch = f () => (r) {}>
        y = Einsum <equation = "...td,d->...t"> (h, w)
    }"""
    rng, path, outcomes = random.Random(0), tmp_path / "m.onnx", set()
    for content in [parse(text, 24).SerializeToString() for text in (FUNCTIONS, rich)] * 400:
        damaged = bytearray(content)
        damaged[rng.randrange(len(damaged))] = rng.choice([rng.randrange(256), rng.randrange(12)])
        path.write_bytes(damaged)
        try:
            outcomes.add(type(from_onnx(path)))
        except Invalid:
            outcomes.add(Invalid)
    assert outcomes == {opserve.Graph, Invalid}


def test_unnamed_sizes_can_be_named_by_including_the_graph(client):
    imported = from_onnx(parse("g (float[?, ?] a, float[?, ?] b) => (y) { y = Add(a, b) }"))
    g = opserve.Graph()
    inputs = {name: g.input(name, "float32", ["batch", "time"]) for name in imported.inputs}
    for name, value in g.include(imported, inputs).items():
        g.output(name, value)
    model = client.register("onnx-named-sizes", g, batch=True)
    np.testing.assert_array_equal(model.run({"a": X[0], "b": X[1]})["y"], X[0] + X[1])


@pytest.mark.parametrize(
    ("options", "shapes"),
    [
        ({}, "a b, c d, e f"),
        ({"batch": True}, "a b, a b, a f"),
        ({"padding_mask": "mask"}, "a b, a b, e f"),
        ({"batch": True, "padding_mask": "mask"}, "a b, a b, a f"),
    ],
)
def test_sizes_that_the_exporter_named_apart_are_shared_as_the_options_need(options, shapes, client):
    model = parse(
        "g (float[a, b] x, float[c, d] mask, float[e, f] other) => (y, z) { y = Mul(x, mask) z = Neg(other) }"
    )
    pushed = client.register("onnx-named-apart", from_onnx(model), **options)
    assert ", ".join(" ".join(spec["shape"]) for spec in pushed.info()["inputs"].values()) == shapes
    inputs = {"x": X[0], "mask": np.tri(3, 4, dtype=np.float32), "other": X[1, :, :2]}
    result = pushed.run(inputs)
    np.testing.assert_array_equal(result["y"], np.tril(X[0]))
    np.testing.assert_array_equal(result["z"], -inputs["other"])
    assert not pushed.explain(inputs)["notes"]
