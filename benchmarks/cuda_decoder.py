"""A Llama with random weights, as a graph and in PyTorch. By default it has SmolLM2-135M's shape."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from tokenizers import Tokenizer, models
from torch import Tensor
from torch.nn import functional

import opserve

EPSILON, THETA = 1e-5, 100_000.0


class Llama:
    def __init__(self, layers: int = 30, heads: int = 9, key_heads: int = 3, depth: int = 64, words: int = 49152):
        self.layers, self.heads, self.key_heads, self.depth, self.words = layers, heads, key_heads, depth, words
        self.width, rng = heads * depth, np.random.default_rng(0)
        width, keys, inner = self.width, key_heads * depth, self.width * 8 // 3
        attention = {"q": (width, width), "k": (keys, width), "v": (keys, width), "o": (width, width)}
        mlp = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        shapes, norms = {"embed_tokens": (words, width)}, ["norm"]
        for layer in range(layers):
            shapes |= {f"layers.{layer}.self_attn.{name}_proj": shape for name, shape in attention.items()}
            shapes |= {f"layers.{layer}.mlp.{name}_proj": shape for name, shape in mlp.items()}
            norms += [f"layers.{layer}.input_layernorm", f"layers.{layer}.post_attention_layernorm"]
        self.weights = {name: 0.02 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        self.weights |= {name: 1 + 0.02 * rng.standard_normal(width, np.float32) for name in norms}

    def graph(self) -> dict[str, Any]:
        """Read from a folder, as a served model is."""
        config = {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "hidden_size": self.width,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.key_heads,
            "vocab_size": self.words,
            "max_position_embeddings": 8192,
            "rms_norm_eps": EPSILON,
            "rope_theta": THETA,
            "tie_word_embeddings": True,
        }
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            Tokenizer(models.WordLevel({"?": 0}, "?")).save(f"{folder}/tokenizer.json")
            weights = {f"model.{name}.weight": array for name, array in self.weights.items()}
            safetensors.numpy.save_file(weights, f"{folder}/model.safetensors")
            graph = opserve.from_pretrained(folder)
        graph.text = None
        return graph.to_dict()

    def in_pytorch(self, device: Any, dtype: torch.dtype) -> Any:
        """A function that reads a prompt and then one token a step, eagerly and with a KV cache. Each step's logits
        come to the host, and the last are returned."""
        w = {name: torch.from_numpy(array).to(device, dtype) for name, array in self.weights.items()}
        frequencies = THETA ** -(torch.arange(0, self.depth, 2, dtype=torch.float64, device=device) / self.depth)

        def norm(x: Tensor, name: str) -> Tensor:
            return functional.rms_norm(x, [self.width], w[name], EPSILON)

        def attention(x: Tensor, layer: str, cache: Tensor, turns: tuple[Tensor, Tensor], new: slice) -> Tensor:
            projected = (functional.linear(x, w[f"{layer}.{name}_proj"]) for name in "qkv")
            q, k, v = (torch.unflatten(y, 2, (-1, self.depth)).transpose(1, 2) for y in projected)
            q, k = (y * turns[0][new] + y.roll(self.depth // 2, 3) * turns[1][new] for y in (q, k))
            cache[0, :, :, new], cache[1, :, :, new] = k, v
            keys, values = cache[:, :, :, : new.stop]
            seen = functional.scaled_dot_product_attention(q, keys, values, is_causal=new.start == 0, enable_gqa=True)
            return functional.linear(seen.transpose(1, 2).flatten(2), w[f"{layer}.o_proj"])

        def mlp(x: Tensor, layer: str) -> Tensor:
            gate, up = (functional.linear(x, w[f"{layer}.{name}_proj"]) for name in ("gate", "up"))
            return functional.linear(functional.silu(gate) * up, w[f"{layer}.down_proj"])

        @torch.inference_mode()
        def run(tokens: Any, prompt: int) -> Tensor:
            streams, length = tokens.shape
            caches = torch.empty(
                self.layers, 2, streams, self.key_heads, length, self.depth, dtype=dtype, device=device
            )
            angles = torch.arange(length, device=device)[:, None] * frequencies
            turns = angles.cos().repeat(1, 2).to(dtype), torch.cat([-angles.sin(), angles.sin()], 1).to(dtype)
            for new in steps(prompt, length):
                x = w["embed_tokens"][torch.from_numpy(tokens[:, new]).to(device)]
                for index, cache in enumerate(caches):
                    layer = f"layers.{index}"
                    x = x + attention(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn", cache, turns, new)
                    x = x + mlp(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
                logits = functional.linear(norm(x[:, -1], "norm"), w["embed_tokens"]).cpu()
            return logits

        return run


def steps(prompt: int, length: int) -> list[slice]:
    """The positions that each step reads."""
    return [slice(0, prompt), *(slice(at, at + 1) for at in range(prompt, length))]
