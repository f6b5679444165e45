"""The soak's calls with tensors, which are checked against NumPy."""

import json
import time
from functools import partial

import numpy as np

import opserve
from tests.support.runaways import RUNAWAYS, large_folding, long_compiling

from .kinds import ATTEMPTS, PAUSE_SECONDS, Kind, is_close, is_refused, kinds_of, normal, request

WIDTH, WORDS = 128, 500


def standardized(x):
    x = x.astype(np.float64)
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def attended(q, k, v):
    weights = np.exp(q.astype(np.float64) @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1]))
    return weights / weights.sum(-1, keepdims=True) @ v


def usually(rng, common, rare):
    """A size. Most calls repeat one, as programs do, and the rest keep the plan cache turning over."""
    return int(rng.choice(common) if rng.random() < 0.9 else rng.integers(*rare))


class Tensors:
    def __init__(self, server, client):
        self.server, self.client = server, client
        rng = np.random.default_rng(0)
        table, w = normal(rng, WORDS, WIDTH), normal(rng, WIDTH, WIDTH) / 16
        self.projected = table.astype(np.float64) @ w

        g = opserve.Graph()
        ids, mask = (g.input(name, "int64", ["batch", "time"]) for name in ("ids", "mask"))
        heads = g.reshape(g.gather(table, ids) @ w, shape=["batch", "time", 1, WIDTH])
        seen = g.attention(heads, heads, heads, key_mask=mask, layout="bthd")
        g.output("hidden", g.layer_norm(g.reshape(seen, shape=["batch", "time", WIDTH])))
        self.encoder = client.register("encoder", g, batch=True, padding_mask="mask")

        self.squares = g = opserve.Graph()
        h = g.input("x", "float32", ["rows", "inner"]) @ g.input("w", "float32", ["inner", 8])
        g.output("loss", g.reduce_sum(h * h))

    def kinds(self):
        ops = {self.layer_norm: 200, self.matmul: 130, self.attention: 80, self.op_in_json: 20, self.large_op: 4}
        graphs = {self.batched_graph: 200, self.bulk: 1, self.new_graph: 4, self.folded_graph: 1, self.explain: 4}
        others = {self.gradient: 80, self.open_inference: 30, self.bad_call: 100}
        runaways = [Kind(f"runaway: {make.__name__}", 0.25, partial(self.runaway, make)) for make in RUNAWAYS]
        return kinds_of(ops | graphs | others) + runaways

    def layer_norm(self, rng):
        x = normal(rng, rng.integers(1, 9), usually(rng, [64, 384, 768], (16, 800)))
        return is_close(self.client.ops.layer_norm(x), standardized(x))

    def matmul(self, rng):
        rows, inner, columns = (usually(rng, [1, 16, 64], (1, 80)) for _ in range(3))
        a, b = normal(rng, rows, inner), normal(rng, inner, columns)
        return is_close(self.client.ops.matmul(a, b), a.astype(np.float64) @ b)

    def attention(self, rng):
        q, k, v = normal(rng, 3, 1, 2, rng.integers(1, 80), 32)
        return is_close(self.client.ops.attention(q, k, v), attended(q, k, v))

    def op_in_json(self, rng):
        a, b = rng.integers(1000, size=(2, rng.integers(1, 50)))
        reply = request(self.server, "POST", "/v1/ops/add", json={"inputs": {"a": a.tolist(), "b": b.tolist()}})
        return reply.json()["outputs"]["out"]["data"] == (a + b).tolist()

    def large_op(self, rng):
        x = np.arange(rng.integers(100_000, 600_000), dtype=np.float32) + np.float32(rng.integers(1000))
        return np.array_equal(self.client.ops.neg(x), -x)

    def _rows(self, rng, rows=2, shortest=8, longest=64):
        """The encoder's inputs, of mixed lengths, and its result, in which padding is zeros."""
        lengths = rng.integers(shortest, longest + 1, rng.integers(rows // 2, rows + 1))
        ids = rng.integers(0, WORDS, (len(lengths), lengths.max()))
        mask = np.arange(lengths.max()) < lengths[:, None]
        expected = np.zeros((*ids.shape, WIDTH))
        for row, length in enumerate(lengths):
            h = self.projected[ids[row, :length]]
            expected[row, :length] = standardized(attended(h, h, h))
        return {"ids": ids, "mask": mask.astype(np.int64)}, expected

    def batched_graph(self, rng, **sizes):
        inputs, expected = self._rows(rng, **sizes)
        return is_close(self.encoder.run(inputs)["hidden"], expected)

    def bulk(self, rng):
        return self.batched_graph(rng, rows=24, shortest=100, longest=200)

    def open_inference(self, rng):
        inputs, expected = self._rows(rng, longest=16)
        listed = [
            {"name": name, "datatype": "INT64", "shape": x.shape, "data": x.tolist()} for name, x in inputs.items()
        ]
        body = {"inputs": listed, "parameters": {"binary_data_output": bool(rng.integers(2))}}
        reply = request(self.server, "POST", "/v2/models/encoder/infer", json=body)
        end = int(reply.headers.get("inference-header-content-length", len(reply.content)))
        [output] = json.loads(reply.content[:end])["outputs"]
        values = np.array(output["data"]) if "data" in output else np.frombuffer(reply.content[end:], np.float32)
        return is_close(values.reshape(output["shape"]), expected)

    def new_graph(self, rng):
        """No two are alike, even in their names."""
        g, name, x, w = opserve.Graph(), f"x{rng.integers(1 << 30)}", normal(rng, 3, 40), normal(rng, 40, 40)
        g.output("y", g.relu(g.input(name, "float32", ["rows", 40]) @ w))
        return is_close(self.client.run(g, {name: x})["y"], np.maximum(x.astype(np.float64) @ w, 0))

    def folded_graph(self, rng):
        seed, values = int(rng.integers(1000)), 96 * int(rng.integers(100, 2000))
        body = large_folding(seed, values=values)
        return is_close(self.client.run(body["graph"], body["inputs"])["y"], np.array([(seed + 1.0) * 2**18 * values]))

    def explain(self, rng):
        shape = rng.integers(1, 500, 2).tolist()
        plan = self.encoder.explain(dict.fromkeys(["ids", "mask"], opserve.Spec("int64", tuple(shape))))
        return plan["outputs"]["hidden"]["shape"] == [*shape, WIDTH]

    def gradient(self, rng):
        rows, inner = (usually(rng, [1, 8, 32], (1, 40)) for _ in range(2))
        x, w = normal(rng, rows, inner), normal(rng, inner, 8)
        grads = self.client.grad(self.squares, {"x": x, "w": w}, of="loss", wrt=["w"])
        return is_close(grads["w"], 2 * x.T.astype(np.float64) @ x @ w)

    def bad_call(self, rng):
        client, ones = self.client, np.ones((1, rng.integers(8, 65)), np.int64)
        faults = [
            (opserve.Invalid, lambda: self.encoder.run({"ids": WORDS * ones, "mask": ones})),
            (opserve.Invalid, lambda: self.encoder.run({"ids": ones})),
            (opserve.Invalid, lambda: client.ops.matmul(normal(rng, 2, 3), normal(rng, 4, 5))),
            (opserve.TooLarge, lambda: client.ops.sequence_mask(np.array([2**40]))),
            (opserve.NotFound, lambda: client.run_op(f"op_{rng.integers(1 << 30)}", {})),
            (opserve.NotFound, lambda: client.run(f"graph-{rng.integers(1 << 30)}", {})),
        ]
        return is_refused(*faults[rng.integers(len(faults))])

    def runaway(self, make, rng):
        """It would take minutes, and must be stopped at its deadline."""
        seed = int(rng.integers(1_000_000))
        body = make(seed, layers=1000) if make is long_compiling else make(seed)
        call = partial(self.client.run, body["graph"], body["inputs"], grad=body.get("grad"), timeout_ms=100)
        for _ in range(ATTEMPTS):  # the SDK would not wait out a 429 within so short a deadline
            try:
                return is_refused(opserve.Deadline, call)
            except (opserve.Busy, opserve.Unavailable):
                time.sleep(PAUSE_SECONDS)
        return False
