"""Dynamic batching and slices. The worker is kept busy while calls queue, so each batch is known."""

from contextlib import ExitStack

import numpy as np
import pytest

from opserve_engine import Engine, Invalid
from tests.support import Server, wait_until
from tests.support.calls import call, node, occupied, start_call, wait_for_calls

rng = np.random.default_rng(0)
TABLE = rng.standard_normal((50, 32), np.float32)
W = rng.standard_normal((32, 32), np.float32) / 6
ENCODER = {
    "inputs": {name: {"dtype": "int64", "shape": ["batch", "time"]} for name in ("ids", "mask")},
    "constants": {"table": TABLE, "w": W, "zero": np.array(0)},
    "nodes": [
        node("gather", {"x": "table", "indices": "ids"}, "embedded"),
        node("matmul", {"a": "embedded", "b": "w"}, "projected"),
        node("reshape", {"x": "projected"}, "heads", shape=["batch", "time", 2, 16]),
        node("attention", {"q": "heads", "k": "heads", "v": "heads", "key_mask": "mask"}, "seen", layout="bthd"),
        node("reshape", {"x": "seen"}, "merged", shape=["batch", "time", 32]),
        node("layer_norm", {"x": "merged"}, "hidden"),
        node("gather", {"x": "hidden", "indices": "zero"}, "first", axis=1),
    ],
    "outputs": ["hidden", "first"],
}
OPTIONS = {"plain": {}, "rows": {"batch": True}, "padded": {"batch": True, "padding_mask": "mask"}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server("--max-batch-flops", 1e8, data_dir=tmp_path_factory.mktemp("store")) as running:
        for name, options in OPTIONS.items():
            call(running, f"/v1/graphs/{name}", {"graph": ENCODER, "options": options}, "PUT")
        yield running


def sentences(rows, length):
    return {"inputs": {"ids": rng.integers(0, 50, (rows, length)), "mask": np.ones((rows, length), np.int64)}}


def run_together(server, name, bodies, hang_up=()):
    """Each call's status and reply, and how many runs they took."""
    before = server.metric("opserve_batch_requests_count", graph=name)
    with ExitStack() as stack:
        with occupied(server):
            pending = []
            for body in bodies:
                pending.append(stack.enter_context(start_call(server, f"/v1/graphs/{name}/run", body)))
                wait_for_calls(server, 2 + len(pending))
            for index in sorted(hang_up, reverse=True):
                pending.pop(index).close()
            wait_for_calls(server, 2 + len(pending))
        results = [connection.result() for connection in pending]
    return results, server.metric("opserve_batch_requests_count", graph=name) - before


def assert_as_if_alone(server, name, bodies, results):
    for body, (status, reply) in zip(bodies, results, strict=True):
        assert status == 200, reply
        alone = call(server, f"/v1/graphs/{name}/run", body)["outputs"]
        assert reply["outputs"].keys() == alone.keys()
        for output, array in alone.items():
            assert reply["outputs"][output].shape == array.shape
            assert reply["outputs"][output].tobytes() == array.tobytes()


def test_waiting_calls_are_batched_and_keep_their_bits(server):
    bodies = [sentences(rows, 9) for rows in (10, 2, 10, 1)]
    bodies[1]["inputs"] = {name: array.tolist() for name, array in reversed(bodies[1]["inputs"].items())}
    results, runs = run_together(server, "rows", bodies)
    assert runs == 1
    assert_as_if_alone(server, "rows", bodies, results)
    embedded = TABLE[bodies[3]["inputs"]["ids"][0]].astype(np.float64) @ W
    heads = embedded.reshape(9, 2, 16).swapaxes(0, 1)
    weights = np.exp(heads @ heads.swapaxes(1, 2) / 4)
    merged = (weights / weights.sum(-1, keepdims=True) @ heads).swapaxes(0, 1).reshape(9, 32)
    expected = (merged - merged.mean(-1, keepdims=True)) / np.sqrt(merged.var(-1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(results[3][1]["outputs"]["hidden"][0], expected, atol=1e-4)


@pytest.mark.parametrize(("name", "expected_runs"), [("padded", 1), ("rows", 5), ("plain", 6)])
def test_different_lengths_are_batched_only_with_a_padding_mask(server, name, expected_runs):
    bodies = [sentences(rows, length) for rows, length in [(1, 70), (2, 130), (1, 70), (1, 3), (3, 65), (1, 17)]]
    bodies[1]["inputs"]["mask"][1, 100:] = 0
    results, runs = run_together(server, name, bodies)
    assert runs == expected_runs
    assert_as_if_alone(server, name, bodies, results)


def test_short_calls_are_not_padded_to_a_far_longer_one(server):
    bodies = [sentences(4, 4), sentences(4, 4), sentences(1, 500)]
    assert run_together(server, "padded", bodies)[1] == 2


def test_one_bad_call_fails_alone(server):
    bodies = [sentences(1, 8) for _ in range(8)]
    bodies[5]["inputs"]["ids"][0, 3] = 50
    results, _ = run_together(server, "padded", bodies)
    status, error = results.pop(5)
    assert (status, error["code"]) == (422, "invalid")
    assert "gather" in error["error"]
    assert_as_if_alone(server, "padded", bodies[:5] + bodies[6:], results)


@pytest.mark.parametrize(("rows", "expected_runs"), [([32] * 4, 4), ([16] * 4, 2), ([40, 1, 1], 2)])
def test_the_cap_counts_rows(server, rows, expected_runs):
    assert run_together(server, "rows", [sentences(count, 4) for count in rows])[1] == expected_runs


def test_a_caller_that_leaves_takes_nothing_from_the_rest(server):
    bodies = [sentences(1, 8) for _ in range(3)]
    results, runs = run_together(server, "rows", bodies, hang_up=[0])
    assert runs == 1
    assert_as_if_alone(server, "rows", bodies[1:], results)


@pytest.mark.parametrize(
    "extra",
    [{"constants": {"w": 2 * W}}, {"grad": {"of": "first", "wrt": ["w"]}}, {"outputs": ["w"]}, {"profile": True}],
    ids=["constants", "grad", "outputs", "profile"],
)
def test_calls_that_ask_for_more_are_never_batched(server, extra):
    bodies = [sentences(1, 8) | extra for _ in range(3)]
    results, runs = run_together(server, "rows", bodies)
    assert runs == 3
    assert_as_if_alone(server, "rows", bodies, results)


def test_calls_for_different_outputs_are_kept_apart(server):
    bodies = [sentences(1, 8) | {"outputs": [name]} for name in ("first", "hidden", "first", "hidden")]
    results, runs = run_together(server, "padded", bodies)
    assert runs == 2
    assert_as_if_alone(server, "padded", bodies, results)


def test_a_large_call_runs_in_slices_and_keeps_its_bits(server):
    body = sentences(7, 400)
    body["inputs"]["mask"][3, 100:] = 0
    results, runs = run_together(server, "padded", [body])
    assert 2 <= runs <= 7
    engine = Engine()
    whole = engine.run(engine.compile(ENCODER, padding_mask="mask"), body["inputs"])
    assert {name: x.tobytes() for name, x in results[0][1]["outputs"].items()} == {
        name: x.tobytes() for name, x in whole.items()
    }
    body["inputs"]["ids"][6, 0] = 50
    with pytest.raises(Invalid) as unsliced:
        engine.run(engine.compile(ENCODER, padding_mask="mask"), body["inputs"])
    assert run_together(server, "padded", [body])[0][0][1]["error"] == unsliced.value.message


def test_a_query_is_answered_before_the_bulk_calls_that_came_first(server):
    bodies = [*(sentences(8, 500) for _ in range(4)), sentences(1, 16)]
    seen = len(wait_until(server.logs))
    results, _ = run_together(server, "padded", bodies)

    def answered():
        lines = [line for line in server.logs()[seen:] if line.get("shapes", {}).get("ids") in ([8, 500], [1, 16])]
        return len(lines) == 5 and lines

    first = wait_until(answered)[0]
    assert (first["shapes"]["ids"], first["batch"]) == ([1, 16], 1)
    assert_as_if_alone(server, "padded", bodies, results)


def test_calls_that_padding_would_change_are_not_padded(server):
    inputs = {name: {"dtype": "float32", "shape": ["batch", "time"]} for name in ("x", "mask")}
    nodes = [
        node("log", {"x": "x"}, "logs"),
        node("mul", {"a": "logs", "b": "mask"}, "kept"),
        node("reduce_sum", {"x": "kept"}, "y", axes=[1]),
    ]
    graph = {"inputs": inputs, "nodes": nodes, "outputs": ["y"]}
    call(server, "/v1/graphs/logs", {"graph": graph, "options": OPTIONS["padded"]}, "PUT")
    bodies = [{"inputs": {"x": [x], "mask": [[1] * len(x)]}} for x in ([0.5, 0.25], [1, 2, 3])]
    results, _ = run_together(server, "logs", bodies)
    assert results[0][1]["outputs"]["y"].item() == pytest.approx(np.log(0.125))
    assert_as_if_alone(server, "logs", bodies, results)
