import asyncio

import httpx
import numpy as np
import pytest

from opserve_service.api.v2.protocol import DATATYPES

kserve = pytest.importorskip("kserve")


def call(method, *args, **options):
    async def use():
        async with kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2")) as client:
            return await getattr(client, method)(*args, **options)

    return asyncio.run(use())


def tensor(name, array, binary):
    made = kserve.InferInput(name, list(array.shape), DATATYPES[array.dtype.name])
    made.set_data_from_numpy(array, binary_data=binary or array.dtype == np.float16)
    return made


def test_health(models):
    assert (call("is_server_live", models.url), call("is_server_ready", models.url)) == (True, True)
    assert [call("is_model_ready", models.url, name) for name in ("v2.scale", "v2.absent")] == [True, False]


@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize("binary_out", [True, False])
def test_every_dtype_that_the_client_has(models, every_dtype, binary_in, binary_out):
    lacked = every_dtype.pop("bfloat16")
    inputs = [tensor(name, array, binary_in) for name, array in every_dtype.items()]
    inputs.append(kserve.InferInput("bfloat16", list(lacked.shape), "BF16", data=lacked.tolist()))
    outputs = [
        kserve.protocol.infer_type.RequestedOutput(f"{name}_out", {"binary_data": binary_out}) for name in every_dtype
    ]
    request = kserve.InferRequest("v2.reverse", inputs, request_id="7", request_outputs=outputs)
    reply = call("infer", models.url, request, "v2.reverse")
    assert (reply.id, reply.model_name) == ("7", "v2.reverse")
    for output, array in zip(reply.outputs, every_dtype.values(), strict=True):
        np.testing.assert_array_equal(output.as_numpy(), array[::-1], strict=True)


def test_an_error_reaches_the_caller_as_a_sentence(models, x):
    request = kserve.InferRequest("v2.scale", [tensor("z", x, binary=True)])
    with pytest.raises(httpx.HTTPStatusError, match=r'input "[xz]"'):
        call("infer", models.url, request, "v2.scale")
