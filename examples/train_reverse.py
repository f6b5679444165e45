"""Train a small attention model to reverse sequences of any length up to 16, with every gradient from the server.

pip install matplotlib
python examples/train_reverse.py [URL] [--picture reverse.png]
"""

import argparse
from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure
from rich.progress import Progress

import opserve

DIGITS, LONGEST, WIDTH, BATCH = 10, 16, 48, 64
Arrays = dict[str, np.ndarray]


def initial_weights(rng: np.random.Generator) -> Arrays:
    tables = {"digit": DIGITS, "position": LONGEST, "length": LONGEST + 1}
    layers = {"up": (WIDTH, 4 * WIDTH), "query": (4 * WIDTH, WIDTH), "key": (WIDTH, WIDTH), "value": (WIDTH, WIDTH)}
    weights = {name: rng.normal(0, 1, (rows, WIDTH)) for name, rows in tables.items()}
    weights |= {name: rng.normal(0, shape[0] ** -0.5, shape) for name, shape in layers.items()}
    weights["read"] = rng.normal(0, WIDTH**-0.5, (WIDTH, DIGITS))
    return {name: array.astype(np.float32) for name, array in weights.items()}


def model(weights: Arrays) -> opserve.Graph:
    """Position i of a sequence of n digits must learn to look at position n − 1 − i."""
    g = opserve.Graph()
    digits = g.input("digits", "int64", ["batch", "time"])
    lengths = g.input("lengths", "int64", ["batch"])
    w = {name: g.constant(name, array) for name, array in weights.items()}

    x = g.layer_norm(w["digit"][digits] + w["position"][:"time"])
    asking = g.gelu(g.layer_norm(w["position"][:"time"] + w["length"][lengths][:, None]) @ w["up"])
    q, k, v = (value[:, None] for value in (asking @ w["query"], x @ w["key"], x @ w["value"]))
    seen, attention = g.attention(q, k, v, key_lengths=lengths, with_weights=True)
    g.name("attention", attention)
    g.output("logits", g.layer_norm(seen[:, 0]) @ w["read"])
    return g


def with_loss(weights: Arrays) -> opserve.Graph:
    g = opserve.Graph()
    logits = g.include(model(weights))["logits"]
    targets = g.input("targets", "int64", ["batch", "time"])
    real = g.sequence_mask(g["lengths"], "time", dtype="float32")
    surprise = -g.gather_elements(g.log_softmax(logits), targets[..., None], axis=2)[..., 0]
    g.output("loss", g.reduce_sum(surprise * real, keepdims=False) / g.reduce_sum(real, keepdims=False))
    return g


def sequences(rng: np.random.Generator, count: int) -> tuple[Arrays, np.ndarray, np.ndarray]:
    """Padded digits with their lengths, the same digits reversed, and which positions are real."""
    digits, lengths = rng.integers(0, DIGITS, (count, LONGEST)), rng.integers(1, LONGEST + 1, count)
    source = lengths[:, None] - 1 - np.arange(LONGEST)
    return {"digits": digits, "lengths": lengths}, np.take_along_axis(digits, source, 1), source >= 0


class Adam:
    def __init__(self, weights: Arrays, rate: float = 5e-3) -> None:
        self.weights, self.rate, self.steps = weights, rate, 0
        self.moments = dict.fromkeys(weights, (0, 0))

    def step(self, grads: Mapping[str, np.ndarray]) -> None:
        self.steps += 1
        for name, (mean, square) in self.moments.items():
            mean, square = self.moments[name] = 0.9 * mean + 0.1 * grads[name], 0.99 * square + 0.01 * grads[name] ** 2
            spread = np.sqrt(square / (1 - 0.99**self.steps)) + 1e-8
            self.weights[name] = self.weights[name] - self.rate * mean / (1 - 0.9**self.steps) / spread


def train(client: opserve.Client, weights: Arrays, rng: np.random.Generator, steps: int) -> list[float]:
    graph, adam, losses = with_loss(weights), Adam(weights), []
    with Progress() as bar:
        task = bar.add_task("Training", total=steps)
        for _ in range(steps):
            inputs, targets, _ = sequences(rng, BATCH)
            grads = client.grad(graph, inputs | {"targets": targets}, of="loss", wrt=list(weights), constants=weights)
            adam.step(grads)
            losses.append(float(grads.outputs["loss"]))
            bar.update(task, advance=1, description=f"Training, loss {losses[-1]:.4f}")
    return losses


def save_picture(path: str, losses: list[float], attention: np.ndarray, lengths: np.ndarray) -> None:
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    curve, *maps = figure.subplots(1, 3)
    curve.semilogy(losses)
    curve.set(title="Loss", xlabel="step")
    for axes, length in zip(maps, (LONGEST, LONGEST // 2 + 1), strict=True):
        axes.imshow(attention[list(lengths).index(length), 0, :length, :length], vmin=0, vmax=1)
        axes.set(title=f"Attention, {length} digits", xlabel="input position", ylabel="output position")
    figure.savefig(path, dpi=120)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url", nargs="?")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--picture", default="reverse.png")
    options = parser.parse_args()

    rng = np.random.default_rng(0)
    weights = initial_weights(rng)
    with opserve.Client(options.url) as client:
        losses = train(client, weights, rng, options.steps)
        inputs, targets, real = sequences(rng, 2000)
        result = client.run(model(weights), inputs, outputs=["logits", "attention"])

    right = ((result["logits"].argmax(-1) == targets) | ~real).all(axis=1)
    save_picture(options.picture, losses, result["attention"], inputs["lengths"])
    print(f"Reversed {right.sum()} of {len(right)} new sequences exactly ({right.mean():.1%}); see {options.picture}")
    return 0 if right.mean() >= 0.99 else 1


if __name__ == "__main__":
    raise SystemExit(main())
