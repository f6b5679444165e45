"""The soak's calls. Each is made from its index alone, and those of tensors are checked against NumPy."""

import time
from contextlib import suppress
from queue import SimpleQueue

import numpy as np

import opserve
from tests.support.runaways import RUNAWAYS, large_folding, long_compiling

from .dialects import Dialects
from .texts import Texts

GOOD = ("right", "refused rightly", "stopped rightly")
WIDTH, WORDS = 128, 500


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def standardized(x):
    x = x.astype(np.float64)
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def attended(q, k, v):
    weights = np.exp(q.astype(np.float64) @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1]))
    return weights / weights.sum(-1, keepdims=True) @ v


class Workload:
    def __init__(self, server, client, folder):
        self.client, self.texts = client, Texts(client, folder)
        self.dialects = Dialects(server)
        self.free_names = SimpleQueue()
        for number in range(4):
            self.free_names.put(f"model-{number}")
        rng = np.random.default_rng(0)
        self.table, self.w = normal(rng, WORDS, WIDTH), normal(rng, WIDTH, WIDTH) / 16
        self.projected = self.table.astype(np.float64) @ self.w

        g = opserve.Graph()
        ids, mask = (g.input(name, "int64", ["batch", "time"]) for name in ("ids", "mask"))
        heads = g.reshape(g.gather(self.table, ids) @ self.w, shape=["batch", "time", 1, WIDTH])
        seen = g.attention(heads, heads, heads, key_mask=mask, layout="bthd")
        g.output("hidden", g.layer_norm(g.reshape(seen, shape=["batch", "time", WIDTH])))
        self.encoder = client.register("encoder", g, batch=True, padding_mask="mask")

        self.squares = g = opserve.Graph()
        h = g.input("x", "float32", ["rows", "inner"]) @ g.input("w", "float32", ["inner", 8])
        g.output("loss", g.reduce_sum(h * h))

    def check(self, index):
        """What became of this call."""
        rng = np.random.default_rng(index)
        try:
            if index % 10 == 0:
                return self.bad_call(rng)
            if index % 250 == 1:
                return self.runaway(index)
            if index % 10 == 5:
                texts = self.texts
                kinds = [texts.chat, texts.stream, texts.hang_up, texts.schema, texts.long_text]
                kinds += [self.dialects.other_dialect] * 2
                kind = kinds[rng.integers(len(kinds))]
                return "right" if kind(rng) else f"wrong: {kind.__name__}"
            if index % 250 == 2:
                kind = self.push_and_delete
            else:
                kinds = [self.layer_norm, self.matmul, self.attention, self.encode, self.gradient]
                kinds += [self.large, self.encode_in_bulk, self.fold]
                kind = kinds[rng.choice(len(kinds), p=[0.25, 0.15, 0.1, 0.386, 0.1, 0.01, 0.002, 0.002])]
            result, expected = kind(rng)
        except opserve.OpserveError as error:
            return f"lost: {error.code}"
        close = result.shape == expected.shape and abs(result - expected).max() <= 1e-4 * max(1, abs(expected).max())
        return "right" if close else f"wrong: {kind.__name__}"

    def layer_norm(self, rng):
        x = normal(rng, rng.integers(1, 9), rng.integers(16, 800))
        return self.client.ops.layer_norm(x), standardized(x)

    def matmul(self, rng):
        rows, inner, columns = rng.integers(1, 80, 3)
        a, b = normal(rng, rows, inner), normal(rng, inner, columns)
        return self.client.ops.matmul(a, b), a.astype(np.float64) @ b

    def attention(self, rng):
        q, k, v = normal(rng, 3, 1, 2, rng.integers(1, 80), 32)
        return self.client.ops.attention(q, k, v), attended(q, k, v)

    def encode(self, rng, rows=2, shortest=8, longest=64):
        """Rows of mixed lengths, whose padding must come back as zeros."""
        lengths = rng.integers(shortest, longest + 1, rng.integers(rows // 2, rows + 1))
        ids = rng.integers(0, WORDS, (len(lengths), lengths.max()))
        mask = np.arange(lengths.max()) < lengths[:, None]
        expected = np.zeros((*ids.shape, WIDTH))
        for row, length in enumerate(lengths):
            h = self.projected[ids[row, :length]]
            expected[row, :length] = standardized(attended(h, h, h))
        return self.encoder.run({"ids": ids, "mask": mask.astype(np.int64)})["hidden"], expected

    def encode_in_bulk(self, rng):
        return self.encode(rng, rows=24, shortest=100, longest=200)

    def push_and_delete(self, rng):
        """Two versions of a graph with new weights, a rollback, and the end of both. Names come round again."""
        x, weights = normal(rng, 3, 2 * WIDTH), normal(rng, 2, 2 * WIDTH, 2 * WIDTH)
        name = self.free_names.get()
        try:
            versions = []
            for w in weights:
                g = opserve.Graph()
                g.output("y", g.input("x", "float32", ["rows", 2 * WIDTH]) @ w)
                versions.append(self.client.register(name, g, batch=True))
            newest = self.client.run(name, {"x": x})["y"]
            versions[0].activate()
            results = np.stack([self.client.run(name, {"x": x})["y"], newest])
            with suppress(opserve.NotFound):  # the SDK sends it again if the process is killed before it replies
                self.client.graph(name).delete()
        finally:
            self.free_names.put(name)
        return results, x.astype(np.float64) @ weights

    def fold(self, rng):
        seed, values = int(rng.integers(1000)), 96 * int(rng.integers(100, 2000))
        body = large_folding(seed, values=values)
        result = self.client.run(body["graph"], body["inputs"])["y"]
        return result, np.array([(seed + 1.0) * 2**18 * values])

    def runaway(self, index):
        make = RUNAWAYS[index // 250 % len(RUNAWAYS)]
        body = make(index, layers=1000) if make is long_compiling else make(index)
        for _ in range(2000):  # the SDK would not wait out a 429 within so short a deadline
            try:
                self.client.run(body["graph"], body["inputs"], grad=body.get("grad"), timeout_ms=100)
                return "wrong: a runaway call was answered"
            except opserve.Deadline:
                return "stopped rightly"
            except (opserve.Busy, opserve.Unavailable):
                time.sleep(0.05)
        return "lost: busy"

    def gradient(self, rng):
        rows, inner = rng.integers(1, 40, 2)
        x, w = normal(rng, rows, inner), normal(rng, inner, 8)
        grads = self.client.grad(self.squares, {"x": x, "w": w}, of="loss", wrt=["w"])
        return grads["w"], 2 * x.T.astype(np.float64) @ x @ w

    def large(self, rng):
        x = np.arange(rng.integers(100_000, 600_000), dtype=np.float32) % 1000 + rng.integers(1000)
        return self.client.ops.neg(x), -x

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
        expected, make_call = faults[rng.integers(len(faults))]
        try:
            make_call()
        except expected:
            return "refused rightly"
        return "wrong: a bad call was answered"
