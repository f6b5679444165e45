"""A BERT encoder with random weights, as a graph and in PyTorch. By default it has all-MiniLM-L6-v2's shape."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional

import opserve

EPSILON = 1e-12


class Encoder:
    def __init__(self, layers: int = 6, width: int = 384, heads: int = 12, words: int = 30522, positions: int = 512):
        self.layers, self.width, self.heads, self.words = layers, width, heads, words
        rng = np.random.default_rng(0)
        shapes: dict[str, tuple[int, ...]] = {"words": (words, width), "positions": (positions, width)}
        shapes["types"] = (2, width)
        products = dict.fromkeys("qkvo", (width, width)) | {"up": (4 * width, width), "down": (width, 4 * width)}
        for layer in range(layers):
            for name, shape in products.items():
                shapes |= {f"{name}{layer}": shape, f"{name}{layer}.bias": shape[:1]}
        for norm in range(2 * layers + 1):
            shapes |= {f"norm{norm}": (width,), f"norm{norm}.bias": (width,)}
        self.weights = {name: 0.05 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        for norm in range(2 * layers + 1):
            self.weights[f"norm{norm}"] += 1

    def tokens(self, lengths: list[int], seed: int = 0) -> dict[str, Any]:
        rng, mask = np.random.default_rng(seed), np.arange(max(lengths)) < np.array(lengths)[:, None]
        ids, types = rng.integers(0, self.words, mask.shape), rng.integers(0, 2, mask.shape)
        return {"ids": ids, "types": types, "mask": mask.astype(np.int64)}

    def graph(self, pooled: bool = False) -> dict[str, Any]:
        """Its output is `hidden`, or if `pooled` the `embedding`: the mean of the real tokens, normalised."""
        g, w = opserve.Graph(), self.weights
        ids, types, mask = (g.input(name, "int64", ["batch", "time"]) for name in ("ids", "types", "mask"))

        def linear(x: Any, name: str) -> Any:
            return g.matmul(x, w[name], transpose_b=True) + w[f"{name}.bias"]

        def norm(x: Any, index: int) -> Any:
            return g.layer_norm(x, w[f"norm{index}"], w[f"norm{index}.bias"], epsilon=EPSILON)

        positions = g.slice(w["positions"], starts=[0], ends=["time"])
        x = norm(g.gather(w["words"], ids) + positions + g.gather(w["types"], types), 0)
        for layer in range(self.layers):
            shape = [0, 0, self.heads, self.width // self.heads]
            q, k, v = (g.reshape(linear(x, f"{name}{layer}"), shape=shape) for name in "qkv")
            seen = g.reshape(g.attention(q, k, v, key_mask=mask, layout="bthd"), shape=[0, 0, self.width])
            x = norm(linear(seen, f"o{layer}") + x, 2 * layer + 1)
            x = norm(linear(g.gelu(linear(x, f"up{layer}")), f"down{layer}") + x, 2 * layer + 2)
        if pooled:
            total = g.reduce_sum(x * g.cast(mask, "float32")[..., None], [1], keepdims=False)
            x = total / g.sqrt(g.reduce_sum(total * total, [1]))
        g.output("embedding" if pooled else "hidden", x)
        return g.to_dict()

    def in_pytorch(self, device: Any, dtype: torch.dtype, pooled: bool = False) -> Any:
        """A function from the inputs to the output, both on the host, that runs eagerly."""
        w = {name: torch.from_numpy(array).to(device, dtype) for name, array in self.weights.items()}

        def linear(x: torch.Tensor, name: str) -> torch.Tensor:
            return functional.linear(x, w[name], w[f"{name}.bias"])

        def norm(x: torch.Tensor, index: int) -> torch.Tensor:
            return functional.layer_norm(x, [self.width], w[f"norm{index}"], w[f"norm{index}.bias"], EPSILON)

        @torch.inference_mode()
        def run(inputs: dict[str, Any]) -> Any:
            ids, types, mask = (torch.from_numpy(inputs[name]).to(device) for name in ("ids", "types", "mask"))
            keep, by_head = mask.bool()[:, None, None], (*ids.shape, self.heads, -1)
            x = norm(w["words"][ids] + w["positions"][: ids.shape[1]] + w["types"][types], 0)
            for layer in range(self.layers):
                q, k, v = (linear(x, f"{name}{layer}").view(by_head).transpose(1, 2) for name in "qkv")
                seen = functional.scaled_dot_product_attention(q, k, v, keep).transpose(1, 2).flatten(2)
                x = norm(linear(seen, f"o{layer}") + x, 2 * layer + 1)
                x = norm(linear(functional.gelu(linear(x, f"up{layer}")), f"down{layer}") + x, 2 * layer + 2)
            if pooled:
                x = functional.normalize((x * mask[..., None]).sum(1))
            return x.cpu().numpy()

        return run
