"""Tiny mixtures of experts."""

import itertools

import numpy as np
import safetensors.numpy

from opserve.wire import DTYPES

from . import hybrids
from .gguf_files import converted, write_decoder
from .models import change, write_files

EXPERTS, USED, INNER, WIDTH = 32, 2, 32, 64
SHAPES = {"gate": (INNER, WIDTH), "up": (INNER, WIDTH), "down": (WIDTH, INNER)}


def write_mixture(folder, stacks, dtype="float32", is_hybrid=False, **options):
    """A Qwen3-MoE with its experts apart, or a Qwen3.5 whose dense feed-forward becomes its shared expert. Returns the
    GGUF form of all but the `stacks`."""
    if is_hybrid:
        metadata, tensors = hybrids.converted(hybrids.write_hybrid(folder, "qwen3_5_text", **options))
    else:
        metadata, tensors = converted(write_decoder(folder, "qwen3", head_dim=16, **options))
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    for layer, part in itertools.product(range(2), SHAPES):
        mlp, dense = f"model.layers.{layer}.mlp", tensors.pop(f"blk.{layer}.ffn_{part}.weight")
        del weights[f"{mlp}.{part}_proj.weight"]
        weights |= {f"{mlp}.experts.{index}.{part}_proj.weight": x for index, x in enumerate(stacks[layer, part])}
        weights[f"{mlp}.gate.weight"] = tensors[f"blk.{layer}.ffn_gate_inp.weight"] = router = stacks[layer, "router"]
        if is_hybrid:
            weights[f"{mlp}.shared_expert.{part}_proj.weight"] = tensors[f"blk.{layer}.ffn_{part}_shexp.weight"] = dense
            weights[f"{mlp}.shared_expert_gate.weight"] = router[:1]
            tensors[f"blk.{layer}.ffn_gate_inp_shexp.weight"] = router[0]
    write_files(folder, {"model.safetensors": {name: x.astype(DTYPES[dtype]) for name, x in weights.items()}})
    settings = {"num_experts": EXPERTS, "num_experts_per_tok": USED, "norm_topk_prob": True}
    change(folder, "config.json", model_type="qwen3_5_moe_text" if is_hybrid else "qwen3_moe", **settings)
    name = metadata["general.architecture"]
    metadata |= {f"{name}.expert_count": EXPERTS, f"{name}.expert_used_count": USED}
    metadata |= {f"{name}.expert_feed_forward_length": INNER, "general.architecture": f"{name}moe"}
    return {key.replace(f"{name}.", f"{name}moe."): value for key, value in metadata.items()}, tensors


def random_stacks():
    draw, shapes = np.random.default_rng(0), SHAPES | {"router": (WIDTH,)}
    return {
        (layer, part): draw.normal(0, 0.15, (EXPERTS, *shape)).astype(np.float32)
        for layer in range(2)
        for part, shape in shapes.items()
    }
