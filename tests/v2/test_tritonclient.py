import asyncio

import numpy as np
import pytest

from tests.store.helpers import Api

triton = pytest.importorskip("tritonclient.http")
aio = pytest.importorskip("tritonclient.http.aio")
utils = pytest.importorskip("tritonclient.utils")


@pytest.fixture
def triton_client(models):
    with triton.InferenceServerClient(f"127.0.0.1:{models.port}") as connected:
        yield connected


def tensor(name, array, binary=True):
    datatype = utils.np_to_triton_dtype(array.dtype)
    return triton.InferInput(name, array.shape, datatype).set_data_from_numpy(array, binary or datatype == "BF16")


def test_health_and_metadata(triton_client):
    assert (triton_client.is_server_live(), triton_client.is_server_ready()) == (True, True)
    assert "binary_tensor_data" in triton_client.get_server_metadata()["extensions"]
    asked = [("v2.scale", ""), ("v2.scale", "2"), ("v2.scale", "3"), ("v2.absent", "")]
    assert [triton_client.is_model_ready(*model) for model in asked] == [True, True, False, False]
    assert triton_client.get_model_metadata("v2.scale") == {
        "name": "v2.scale",
        "versions": ["1", "2"],
        "platform": "opserve",
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 4]}],
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [-1, 4]}],
    }
    index = [entry for entry in triton_client.get_model_repository_index() if entry["name"] == "v2.scale"]
    assert index == [{"name": "v2.scale", "version": version, "state": "READY"} for version in "12"]


def test_the_config_of_a_model_that_batches_leaves_axis_0_out(triton_client):
    batching, plain = (triton_client.get_model_config("v2.scale", version) for version in "12")
    assert batching["max_batch_size"] > 1
    assert batching["input"] == [{"name": "x", "data_type": "TYPE_FP32", "dims": [4]}]
    assert (plain["max_batch_size"], plain["output"][0]["dims"]) == (0, [-1, 4])


@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize("binary_out", [True, False, None])
def test_every_dtype_in_every_form(triton_client, every_dtype, binary_in, binary_out):
    inputs = [tensor(name, array, binary_in) for name, array in every_dtype.items()]
    outputs = [triton.InferRequestedOutput(f"{name}_out", bool(binary_out)) for name in every_dtype]
    result = triton_client.infer("v2.reverse", inputs, outputs=None if binary_out is None else outputs)
    for name, array in every_dtype.items():
        assert ("data" in result.get_output(f"{name}_out")) == (binary_out is False)
        np.testing.assert_array_equal(result.as_numpy(f"{name}_out"), array[::-1], strict=True)


def test_non_finite_numbers_cross_as_json(triton_client):
    x = np.diag([np.inf, np.nan, 1, 1]).astype(np.float32)
    output = triton.InferRequestedOutput("x", binary_data=False)
    result = triton_client.infer("v2.scale", [tensor("x", x, binary=False)], outputs=[output])
    np.testing.assert_array_equal(result.as_numpy("x"), x)


def test_versions_ids_and_parameters(triton_client, x):
    for version, served, factor in [("", "1", 2), ("2", "2", 3)]:
        options = {"request_id": 'a "b"', "priority": 1, "timeout": 30_000_000, "parameters": {"tenant": "mine"}}
        result = triton_client.infer("v2.scale", [tensor("x", x)], version, **options)
        assert (result.get_response()["id"], result.get_response()["model_version"]) == ('a "b"', served)
        np.testing.assert_array_equal(result.as_numpy("y"), x * factor)


@pytest.mark.parametrize("coding", ["gzip", "deflate"])
@pytest.mark.parametrize(("rows", "binary"), [(3, True), (3, False), (600_000, True), (10_000, False)])
def test_compression_both_ways(triton_client, coding, rows, binary):
    x = np.arange(rows * 4, dtype=np.float32).reshape(rows, 4) % 100
    options = {"request_compression_algorithm": coding, "response_compression_algorithm": coding}
    outputs = [triton.InferRequestedOutput("y", binary)]
    result = triton_client.infer("v2.scale", [tensor("x", x, binary)], outputs=outputs, **options)
    np.testing.assert_array_equal(result.as_numpy("y"), x * 2)


def test_errors_reach_the_caller_as_sentences(triton_client, x):
    shared = triton.InferInput("x", x.shape, "FP32").set_shared_memory("region", x.nbytes)
    for model, inputs, options, status, words in [
        ("v2.scal", [tensor("x", x)], {}, "404", 'Did you mean "v2.scale"'),
        ("v2.scale", [tensor("x", x.astype(np.float64))], {}, "422", "float32"),
        ("v2.scale", [tensor("x", x.T)], {}, "422", "[4, 3]"),
        ("v2.scale", [tensor("x", np.array([b"text"], object))], {}, "422", "BYTES"),
        ("v2.scale", [shared], {}, "422", "shared memory"),
        ("v2.scale", [tensor("x", x)], {"outputs": [triton.InferRequestedOutput("y", class_count=2)]}, "422", "top_k"),
        ("v2.scale", [tensor("x", x)], {"sequence_id": 7}, "422", "sequences"),
        ("v2.scale", [tensor("x", x)], {"timeout": 1}, "504", "0.001 ms"),
    ]:
        with pytest.raises(utils.InferenceServerException) as caught:
            triton_client.infer(model, inputs, **options)
        assert (caught.value.status(), words in caught.value.message()) == (status, True), caught.value


def test_the_async_client(models, x):
    compressed = {"request_compression_algorithm": "gzip", "response_compression_algorithm": "deflate"}

    async def use():
        async with aio.InferenceServerClient(f"127.0.0.1:{models.port}") as client:
            assert await client.is_model_ready("v2.scale")
            assert (await client.get_model_metadata("v2.scale"))["versions"] == ["1", "2"]
            assert "v2.scale" in [entry["name"] for entry in await client.get_model_repository_index()]
            with pytest.raises(utils.InferenceServerException, match="no graph"):
                await client.infer("v2.absent", [tensor("x", x)], **compressed)
            calls = (client.infer("v2.scale", [tensor("x", x + i)], **(compressed if i % 2 else {})) for i in range(16))
            return await asyncio.gather(*calls)

    for i, result in enumerate(asyncio.run(use())):
        np.testing.assert_array_equal(result.as_numpy("y"), (x + i) * 2)


def test_keys_and_roles_are_those_of_v1(start_server, tmp_path, x):
    keys = tmp_path / "keys"
    keys.write_text("app infer infer-key-0123456789\n")
    server = start_server("--api-key", "admin-key-0123456789", "--key-file", keys)
    Api(server).put("g", 2)
    key = {"Authorization": "Bearer infer-key-0123456789"}
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        assert (client.is_server_ready(), client.is_model_ready("g")) == (True, False)
        np.testing.assert_array_equal(client.infer("g", [tensor("x", x)], headers=key).as_numpy("y"), x * 2)
        for output, headers, status in [("y", None, "401"), ("h", key, "403"), ("w", key, "403")]:
            with pytest.raises(utils.InferenceServerException) as caught:
                client.infer("g", [tensor("x", x)], outputs=[triton.InferRequestedOutput(output)], headers=headers)
            assert caught.value.status() == status
