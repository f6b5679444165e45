"""Run a BERT-base-sized encoder block on a padded batch as one graph, and check it against NumPy.

python examples/encoder_block.py [URL]
"""

import math
import sys

import numpy as np
from numpy.typing import NDArray

import opserve

WIDTH, HEADS, HIDDEN = 768, 12, 3072
HEAD = WIDTH // HEADS
EPSILON = 1e-12
Floats = NDArray[np.floating]
Weights = dict[str, Floats]


def random_weights(rng: np.random.Generator) -> Weights:
    layers = dict.fromkeys(("q", "k", "v", "out"), (WIDTH, WIDTH)) | {
        "up": (WIDTH, HIDDEN),
        "down": (HIDDEN, WIDTH),
    }
    weights = {}
    for name, (rows, columns) in layers.items():
        weights[f"{name}.weight"] = rng.normal(0, rows**-0.5, (rows, columns))
        weights[f"{name}.bias"] = rng.normal(0, 0.1, columns)
    for name in "norm1", "norm2":
        weights[f"{name}.gain"], weights[f"{name}.bias"] = rng.normal(1, 0.1, WIDTH), rng.normal(0, 0.1, WIDTH)
    return {name: array.astype(np.float32) for name, array in weights.items()}


def encoder_block(weights: Weights) -> opserve.Graph:
    g = opserve.Graph()
    x = g.input("x", "float32", ["batch", "time", WIDTH])
    lengths = g.input("lengths", "int64", ["batch"])
    w = {name: g.constant(name, array) for name, array in weights.items()}

    def linear(name: str, value: opserve.Value) -> opserve.Value:
        return value @ w[f"{name}.weight"] + w[f"{name}.bias"]

    def norm(name: str, value: opserve.Value) -> opserve.Value:
        return g.layer_norm(value, w[f"{name}.gain"], w[f"{name}.bias"], epsilon=EPSILON)

    q, k, v = (g.reshape(linear(name, x), ["batch", "time", HEADS, HEAD]) for name in "qkv")
    seen = g.attention(q, k, v, key_mask=g.sequence_mask(lengths, "time"), layout="bthd")
    x = norm("norm1", x + linear("out", g.reshape(seen, ["batch", "time", WIDTH])))
    g.output("y", norm("norm2", x + linear("down", g.gelu(linear("up", x)))))
    return g


def reference(weights: Weights, x: Floats) -> Floats:
    """The same block in float64, on one sequence with its padding cut off."""

    def linear(name: str, value: Floats) -> Floats:
        return value @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(name: str, value: Floats) -> Floats:
        standard: Floats = (value - value.mean(-1, keepdims=True)) / np.sqrt(value.var(-1, keepdims=True) + EPSILON)
        return standard * weights[f"{name}.gain"] + weights[f"{name}.bias"]

    x = x.astype(np.float64)
    q, k, v = (linear(name, x).reshape(-1, HEADS, HEAD).swapaxes(0, 1) for name in "qkv")
    scores = np.exp(q @ k.mT / math.sqrt(HEAD))
    seen = (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(-1, WIDTH)
    x = norm("norm1", x + linear("out", seen))
    up = linear("up", x)
    return norm("norm2", x + linear("down", up * (1 + np.vectorize(math.erf)(up / math.sqrt(2))) / 2))


def main(url: str | None = None) -> int:
    rng = np.random.default_rng(0)
    weights, lengths = random_weights(rng), np.array([128, 77, 30, 5])
    x = rng.standard_normal((len(lengths), 128, WIDTH), np.float32)

    with opserve.Client(url) as client:
        y = client.run(encoder_block(weights), {"x": x, "lengths": lengths})["y"]

    error = np.max([np.abs(y[row, :n] - reference(weights, x[row, :n])).max() for row, n in enumerate(lengths)])
    print(f"y is {y.dtype}{list(y.shape)}; its largest difference from NumPy is {error:.1e}")
    return 0 if error < 1e-4 else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
