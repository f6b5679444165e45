"""A text model that is called as a graph takes no negative id."""

import numpy as np
import pytest

import opserve
from tests.support.calls import error_of

GOOD = {"input_ids": [[2, 5, 3]], "attention_mask": [[1, 1, 1]], "token_type_ids": [[0, 0, 0]]}


@pytest.mark.parametrize("name", ["input_ids", "token_type_ids"])
def test_a_negative_id_is_refused_on_either_route(server, name):
    inputs, message = GOOD | {name: [[0, -1, 0]]}, f"an id must be 0 or more, but {name}[0, 1] is -1"
    error = error_of(server.http.post("/v1/graphs/embed/run", json={"inputs": inputs}), 422, "invalid")
    assert (error["error"], error["where"]) == (message, f"inputs.{name}")

    tensors = [{"name": key, "datatype": "INT64", "shape": [1, 3], "data": row} for key, [row] in inputs.items()]
    reply = server.http.post("/v2/models/embed/infer", json={"inputs": tensors})
    assert reply.is_client_error and message in reply.json()["error"]


def test_padding_may_hold_a_negative_id(client):
    padded = {name: [[*row, 0 if name == "attention_mask" else -100]] for name, [row] in GOOD.items()}
    model = client.graph("embed")
    np.testing.assert_array_equal(model.run(padded)["embedding"], model.run(GOOD)["embedding"])


def test_gather_in_any_other_graph_counts_from_the_end(client, folders, name):
    graph = opserve.from_pretrained(folders["embed"])
    graph.text = None
    model = client.register(name, graph)
    negative, last = (model.run(GOOD | {"token_type_ids": [[0, index, 0]]}) for index in (-1, 1))
    np.testing.assert_array_equal(negative["embedding"], last["embedding"])
