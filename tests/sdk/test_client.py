"""Op calls, gradients and the store's calls, through both clients, against a real server."""

import asyncio
import functools
import importlib.util
import inspect
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import ml_dtypes
import numpy as np
import pytest

import opserve
from opserve import wire
from opserve._op_calls import method_name
from opserve._ops import Ops

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def close(got, expected, tolerance=1e-5):
    assert got.shape == np.shape(expected)
    np.testing.assert_allclose(got, expected, atol=tolerance, rtol=tolerance)


def linear(weight):
    g = opserve.Graph()
    g.output("y", g.input("x", "float32", ["batch", len(weight)]) @ g.constant("w", weight))
    return g


class Recording(httpx.HTTPTransport):
    def __init__(self):
        super().__init__()
        self.requests = []

    def handle_request(self, request):
        self.requests.append(request)
        return super().handle_request(request)

    def bytes_sent(self):
        return sum(int(request.headers.get("content-length", 0)) for request in self.requests)


def test_generated_methods_are_current():
    spec = importlib.util.spec_from_file_location(
        "generate", Path(__file__).parents[2] / "clients/python/generate_ops.py"
    )
    spec.loader.exec_module(generator := importlib.util.module_from_spec(spec))
    assert generator.TARGET.read_text("utf-8") == generator.source(), "run clients/python/generate_ops.py"


def test_every_ops_example_gives_the_same_through_http_its_method_and_a_graph(client, server):
    def flat(results):
        return [x for item in results for x in flat(item)] if isinstance(results, tuple | list) else [results]

    for op, record in client.catalogue().items():
        example, method = record["example"], method_name(op)
        reply = server.http.post(f"/v1/ops/{op}", json=example).raise_for_status().json()
        expected = [wire.tensor(tensor, op) for tensor in flat(list(reply["outputs"].values()))]
        arguments = example.get("inputs", {}) | example.get("attrs", {})
        g = opserve.Graph()
        for i, value in enumerate(flat(getattr(g, method)(**arguments))):
            g.output(f"y{i}", value)
        for got in flat(getattr(client.ops, method)(**arguments)), client.run(g, {}).values():
            for array, wanted in zip(got, expected, strict=True):
                np.testing.assert_array_equal(array, wanted, op)


def test_attention_and_its_weights(client):
    q, k, v = normal(3, 1, 2, 5, 8)
    scores = np.tril(np.exp(q @ k.mT / np.sqrt(8)))
    weights = scores / scores.sum(-1, keepdims=True)
    close(client.ops.attention(q, k, v, causal=True), weights @ v)
    close(client.ops.attention(q, k, v, causal=True, with_weights=True, device="cpu", timeout_ms=60_000)[1], weights)


@pytest.mark.parametrize("size", [3, 300])
def test_any_layout_goes_in_and_writable_arrays_come_out(client, size):
    x = normal(size, 2 * size)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for given in (
        x.T,
        x[::-1, ::2],
        x.astype(">f4"),
        np.broadcast_to(x[0], x.shape),
        unaligned,
        list(x),
        x.data,
        x[0, 0],
    ):
        out = client.ops.neg(given)
        assert out.dtype == np.float32 and out.flags.writeable and out.flags.aligned
        np.testing.assert_array_equal(out, -np.asarray(given))


def test_python_numbers_take_the_dtype_of_their_use(client):
    assert client.ops.softmax([[1, 1]]).dtype == np.float32
    assert client.ops.mul(np.ones(2, ml_dtypes.bfloat16), np.sqrt(4)).dtype == ml_dtypes.bfloat16
    assert client.ops.add(np.int8([1, 2]), range(2)).tolist() == [1, 3]


def test_a_bare_list_with_a_float_in_it_is_exact_as_int64_or_refused(client, server):
    zero = {"dtype": "int64", "data": 0}
    reply = server.http.post("/v1/ops/add", json={"inputs": {"a": [2**53 + 1, 1.0], "b": zero}})
    assert reply.json()["outputs"]["out"]["data"] == client.ops.add([2**53 + 1, 1.0], zero).tolist() == [2**53 + 1, 1]
    with pytest.raises(opserve.Invalid, match="cannot hold"):
        client.ops.add([2**53 + 1, 1.5], zero)


def test_lists_of_tensors_and_sizes_as_tensors(client):
    a, b = [normal(2, 3), normal(1, 4)], [normal(3, 2), normal(4, 5)]
    for outs in client.ops.batched_gemm(a, b), client.run_op("batched_gemm", {"a": a, "b": b})["out"]:
        for out, left, right in zip(outs, a, b, strict=True):
            close(out, left @ right)
    assert (
        client.ops.reshape(a[0], np.array([3, 2])).shape == client.ops.reshape(a[0], (np.int64(3), -1)).shape == (3, 2)
    )
    assert client.ops.cast(a[0], np.float16).dtype == np.float16


@pytest.mark.parametrize("given", [[[1], [1, 2]], [None], "x", np.ones(2, complex), object(), [np.ones(2), np.ones(3)]])
def test_what_is_no_tensor_is_named(client, given):
    with pytest.raises(opserve.Invalid) as caught:
        client.ops.neg(given)
    assert caught.value.where == "inputs.x"


def test_errors_are_typed(client):
    with pytest.raises(opserve.Invalid, match="matmul") as caught:
        client.ops.matmul(normal(2, 3), normal(2, 3))
    assert (caught.value.status, caught.value.code) == (422, "invalid") and caught.value.request_id
    with pytest.raises(opserve.Invalid, match='"axis"'):
        client.ops.softmax([1], axsi=0)
    with pytest.raises(opserve.NotFound, match='"softmax"'):
        client.ops.sofmax([1])
    with pytest.raises(opserve.TooLarge):
        client.ops.sequence_mask([2**40])
    for name in "..", "m/versions/1", "":
        with pytest.raises(opserve.Invalid, match="not a valid name"):
            client.graph(name).delete()


def test_ops_that_only_the_server_knows_can_be_called(client, monkeypatch):
    monkeypatch.delattr(Ops, "top_k")
    monkeypatch.delattr(Ops, "concat")
    values, indices = client.ops.top_k([3, 9, 4], k=2, device="cpu")
    assert (values.tolist(), indices.tolist()) == ([9, 4], [1, 2])
    assert client.ops.concat([[1], [2, 3]], axis=0).tolist() == [1, 2, 3]


def test_gradients(client):
    x, w, other, seed = normal(2, 3), normal(3, 4), normal(3, 4), normal(2, 4)
    d_x, d_w = client.ops.matmul_bp(x, w, seed)
    close(d_x, seed @ w.T)
    close(d_w, x.T @ seed)
    assert len(client.ops.layer_norm_bp(x, bias=w[:, 0], grad=x)) == 2
    for graph in linear(w), client.register("sdk-grad", linear(w)):
        grads = client.grad(graph, {"x": x}, of="y", wrt=["x", "w"], seed=seed, constants={"w": other})
        close(grads["x"], seed @ other.T)
        close(grads["w"], d_w)
        close(grads.outputs["y"], x @ other)
    close(client.run(linear(w), {"x": x}, grad={"of": "y", "wrt": "x"}).grads["x"], np.ones((2, 4)) @ w.T)


def test_explain_sends_no_data_and_profile_times_steps(server, client):
    g, x = linear(normal(64, 2)), normal(1000, 64)
    with opserve.Client(server.url, transport=(wire_log := Recording())) as watched:
        plan = watched.explain(g, {"x": x})
    assert wire_log.bytes_sent() < 2000
    assert plan["outputs"] == {"y": {"dtype": "float32", "shape": [1000, 2]}} and plan["flops"] == 2 * 1000 * 64 * 2
    assert client.explain(g, {"x": {"dtype": "float32", "shape": (1000, 64)}}) == plan
    result = client.run(g, {"x": x}, profile=True)
    assert [step["op"] for step in result.profile] == ["matmul"] and result.request_id and result.version is None


def test_versions(client):
    first, second, x = normal(40, 40), normal(40, 40), normal(1, 40)
    one = client.register("sdk-versions", linear(first), batch=True)
    two = client.register("sdk-versions", linear(second).to_json(), activate=False)
    current = client.graph("sdk-versions")
    assert (one.version, two.version, current.run({"x": x}).version) == (1, 2, 1)
    assert one.info()["options"]["batch"]
    two.activate()
    close(client.run("sdk-versions", {"x": x})["y"], x @ second)
    close(one.run({"x": x})["y"], x @ first)
    assert one.explain({"x": opserve.Spec("float32", (7, 40))})["outputs"]["y"]["shape"] == [7, 40]
    current.activate(1)
    two.delete()
    assert [version["version"] for version in current.versions()] == [1]
    current.delete()
    assert "sdk-versions" not in [graph["name"] for graph in client.graphs()]


def test_only_missing_weights_are_uploaded(server, capsys):
    weight = normal(500, 500)
    for name, uploaded in ("sdk-first", True), ("sdk-second", False):
        with opserve.Client(server.url, transport=(wire_log := Recording())) as client:
            g = linear(weight)
            g.output("again", g["y"] @ weight.copy())
            client.register(name, g, progress=True)
        assert 0 < wire_log.bytes_sent() - uploaded * weight.nbytes < 2000
        assert ("Uploading" in capsys.readouterr().err) == uploaded


def test_stored_tensors(client):
    x = normal(3, 2).astype(ml_dtypes.bfloat16)
    ref = client.put_tensor(x.T)
    assert str(ref) == wire.ref_of(x.T) and str(ref) in [tensor["ref"] for tensor in client.tensors()]
    np.testing.assert_array_equal(client.get_tensor(ref), x.T, strict=True)
    np.testing.assert_array_equal(client.ops.transpose(ref), x)
    client.delete_tensor(ref)
    with pytest.raises(opserve.NotFound):
        client.get_tensor(ref)


def test_threads_share_a_client(client):
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda n: client.ops.add(n, 1).item(), range(40))) == list(range(1, 41))


def test_the_async_client_has_the_same_surface(server):
    x, w = normal(600, 400), normal(400, 400)

    async def calls():
        async with opserve.AsyncClient(server.url) as client:
            model = await client.register("sdk-async", linear(w))
            by_op, by_graph = await asyncio.gather(client.ops.matmul(x, w), model.run({"x": x}))
            close(by_op, x @ w, 1e-3)
            close(by_graph["y"], x @ w, 1e-3)
            with pytest.raises(opserve.NotFound):
                await client.graph("sdk-absent").info()

    asyncio.run(calls())
    assert {name for name in set(dir(opserve.Client)) ^ set(dir(opserve.AsyncClient)) if name[0] != "_"} == {
        "close",
        "aclose",
    }
    assert list(inspect.signature(opserve.Client).parameters) == list(inspect.signature(opserve.AsyncClient).parameters)


def test_api_key(secure, monkeypatch):
    connect, key = functools.partial(opserve.Client, secure.url, verify=secure.trust), secure.key
    monkeypatch.delenv("OPSERVE_API_KEY", raising=False)
    with connect() as client, pytest.raises(opserve.Unauthorized):
        client.info()
    with connect(api_key=key) as client:
        assert client.info()["version"] == opserve.__version__ and key not in repr(client)
    monkeypatch.setenv("OPSERVE_API_KEY", key + "\n")
    with connect() as client:
        assert "cpu" in json.dumps(client.info()["devices"])


def test_a_result_that_is_kept_is_not_overwritten_by_later_replies(client):
    x = np.arange(1 << 16, dtype=np.float32)
    kept = [client.ops.add(x, step)[:5] for step in range(3)]
    for _ in range(3):
        client.ops.neg(x)
    np.testing.assert_array_equal(kept, [x[:5] + step for step in range(3)])
