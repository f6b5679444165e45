"""The kernel workloads, in float32, with their float64 references."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .harness import Arrays, Workload


def _random(**shapes: tuple[int, ...]) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def _error(results: Sequence[Any], expected: Sequence[Any]) -> float:
    pairs = zip(results, expected, strict=True)
    return max(float(np.abs(got - want).max() / (1e-4 * max(1, np.abs(want).max()))) for got, want in pairs)


def _listed(shape: Sequence[int]) -> str:
    return ",".join(map(str, shape))


@dataclass(frozen=True)
class Attention:
    shape: tuple[int, int, int, int]
    target: float
    kind: str = "dense"  # or "causal", or "padded"
    keys: int | None = None
    backward: bool = False
    enough_share = 0.85  # of the ceiling, since the softmax is no part of `flops`

    @property
    def name(self) -> str:
        over = f" over {self.keys} keys" if self.keys else ""
        return f"Attention{' and gradient' * self.backward}, {self.kind} {_listed(self.shape)}{over}"

    def lengths(self) -> Any:
        return np.linspace(self.shape[2] // 8, self.shape[2], self.shape[0]).astype(np.int32)

    def flops(self) -> float:
        """Of the scores that are visible: 2 products forward, and 5 more backward."""
        batch, heads, queries, depth = self.shape
        keys = {"dense": self.keys or queries, "causal": (queries + 1) / 2, "padded": self.lengths().mean()}[self.kind]
        return float(2 * batch * heads * queries * keys * depth * (7 if self.backward else 2))

    def inputs(self) -> Arrays:
        keys = (*self.shape[:2], self.keys or self.shape[2], self.shape[3])
        inputs = _random(q=self.shape, k=keys, v=keys, **({"grad": self.shape} if self.backward else {}))
        if self.kind == "padded":
            inputs["mask"] = (np.arange(keys[2]) < self.lengths()[:, None])[:, None, None, :]
        return inputs

    def error(self, inputs: Arrays, results: Sequence[Any]) -> float:
        """Checks the first and the last head."""
        errors = []
        for head in ((0, 0), (-1, -1)):
            q, k, v = (inputs[name][head].astype(np.float64) for name in "qkv")
            scale = self.shape[3] ** -0.5
            visible = (
                np.tri(len(q), dtype=bool)
                if self.kind == "causal"
                else inputs["mask"][head]
                if self.kind == "padded"
                else True
            )
            weights = np.exp(q @ k.T * scale) * visible
            weights /= weights.sum(-1, keepdims=True)
            expected = [weights @ v]
            if self.backward:
                grad = inputs["grad"][head]
                d_scores = weights * (grad @ v.T - (grad * expected[0]).sum(-1, keepdims=True)) * scale
                expected += [d_scores @ k, d_scores.T @ q, weights.T @ grad]
            errors.append(_error([result[head] for result in results], expected))
        return max(errors)


@dataclass(frozen=True)
class LayerNorm:
    shape: tuple[int, int]
    target: float
    enough_share = 1.0  # of a copy's speed

    @property
    def name(self) -> str:
        return f"Layer norm {_listed(self.shape)}"

    def flops(self) -> None:
        """It is bound by memory."""

    def copied_bytes(self) -> int:
        return 4 * self.shape[0] * self.shape[1]

    def inputs(self) -> Arrays:
        return _random(x=self.shape, gain=self.shape[1:], bias=self.shape[1:])

    def error(self, inputs: Arrays, results: Sequence[Any]) -> float:
        x = inputs["x"].astype(np.float64)
        normal = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return _error(results, [normal * inputs["gain"] + inputs["bias"]])


@dataclass(frozen=True)
class Matmul:
    shape: tuple[int, int, int, int]  # batch, rows, depth, columns
    target: float

    @property
    def name(self) -> str:
        return f"Matmul {_listed(self.shape)}"

    def flops(self) -> float:
        return 2.0 * float(np.prod(self.shape))

    def inputs(self) -> Arrays:
        batch, rows, depth, columns = self.shape
        return _random(a=(batch, rows, depth), b=(batch, depth, columns))

    def error(self, inputs: Arrays, results: Sequence[Any]) -> float:
        return _error(results, [inputs["a"].astype(np.float64) @ inputs["b"].astype(np.float64)])


Kernel = Attention | LayerNorm | Matmul

KERNELS: list[Workload] = [
    Attention((8, 12, 128, 64), 1.3),
    Attention((2, 12, 512, 64), 1.3),
    Attention((1, 8, 2048, 64), 1.3),
    Attention((1, 8, 2048, 64), 2, "causal"),
    Attention((8, 12, 256, 64), 2, "padded"),
    Attention((32, 12, 32, 32), 1),
    Attention((1, 32, 1, 128), 1, keys=2048),
    Attention((2, 12, 512, 64), 2, backward=True),
    Attention((1, 8, 2048, 64), 2.5, "causal", backward=True),
    LayerNorm((3000, 1024), 1.3),
    LayerNorm((4096, 768), 1.3),
    LayerNorm((65536, 64), 1.3),
    Matmul((4096, 8, 8, 8), 1.3),
    Matmul((1024, 32, 32, 32), 1.3),
    Matmul((96, 128, 64, 128), 1),
    Matmul((8, 512, 512, 512), 1.1),
    Matmul((1, 1024, 768, 3072), 1.1),
]
