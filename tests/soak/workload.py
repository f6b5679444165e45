"""The soak's calls. Each is made from its index alone, and checked against NumPy in float64."""

import numpy as np

import opserve

GOOD = ("right", "refused rightly")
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
    def __init__(self, client):
        self.client = client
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
            kinds = [self.layer_norm, self.matmul, self.attention, self.encode, self.gradient, self.large]
            kind = kinds[rng.choice(len(kinds), p=[0.25, 0.15, 0.1, 0.39, 0.1, 0.01])]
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

    def encode(self, rng):
        ids = rng.integers(0, WORDS, (rng.integers(1, 3), rng.integers(8, 65)))
        h = self.projected[ids]
        return self.encoder.run({"ids": ids, "mask": np.ones_like(ids)})["hidden"], standardized(attended(h, h, h))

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
