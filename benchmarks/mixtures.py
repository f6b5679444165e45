"""Mixtures of experts for the table of architectures. Four layers are already a hundred times the size of a cache."""

from typing import Any

from .hybrids import qwen35_layers
from .random_models import EMBEDDINGS, HEAD, VOCABULARY, RandomModel, normal, ones

WIDTH, LAYERS = 2048, 4


def _experts(index: int, count: int, inner: int) -> dict[str, Any]:
    return {
        f"blk.{index}.ffn_gate_inp.weight": normal(count, WIDTH, seed=index),
        f"blk.{index}.ffn_gate_exps.weight": (count, inner, WIDTH),
        f"blk.{index}.ffn_up_exps.weight": (count, inner, WIDTH),
        f"blk.{index}.ffn_down_exps.weight": (count, WIDTH, inner),
    }


def _qwen3_30b() -> RandomModel:
    heads, key_heads, head_size, experts, inner = 32, 4, 128, 128, 768
    metadata = {
        "block_count": LAYERS,
        "context_length": 40_960,
        "embedding_length": WIDTH,
        "feed_forward_length": 6144,
        "attention.head_count": heads,
        "attention.head_count_kv": key_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
        "expert_count": experts,
        "expert_used_count": 8,
        "expert_feed_forward_length": inner,
    }
    tensors: dict[str, Any] = dict.fromkeys([EMBEDDINGS, HEAD], (VOCABULARY, WIDTH))
    for index in range(LAYERS):
        layer = {
            **dict.fromkeys(["attn_norm", "ffn_norm"], ones(WIDTH)),
            **dict.fromkeys(["attn_q_norm", "attn_k_norm"], ones(head_size)),
            **dict.fromkeys(["attn_k", "attn_v"], (key_heads * head_size, WIDTH)),
            "attn_q": (heads * head_size, WIDTH),
            "attn_output": (WIDTH, heads * head_size),
        }
        tensors |= {f"blk.{index}.{name}.weight": x for name, x in layer.items()} | _experts(index, experts, inner)
    tensors["output_norm.weight"] = ones(WIDTH)
    return RandomModel(f"Qwen3-30B-A3B, {LAYERS} of 48 layers", "qwen3moe", metadata, tensors)


def _qwen35_35b() -> RandomModel:
    experts, inner = 256, 512
    metadata, tensors, state_bytes = qwen35_layers(WIDTH, heads=16, key_heads=2, value_heads=32, depth=LAYERS)
    metadata |= {"expert_count": experts, "expert_used_count": 8}
    metadata |= dict.fromkeys(["expert_feed_forward_length", "expert_shared_feed_forward_length"], inner)
    tensors |= dict.fromkeys([EMBEDDINGS, HEAD], (VOCABULARY, WIDTH))
    for index in range(LAYERS):
        shared = {
            "gate_inp": normal(WIDTH, seed=index),
            "gate": (inner, WIDTH),
            "up": (inner, WIDTH),
            "down": (WIDTH, inner),
        }
        tensors |= {f"blk.{index}.ffn_{name}_shexp.weight": x for name, x in shared.items()}
        tensors |= _experts(index, experts, inner)
    return RandomModel(f"Qwen3.5-35B-A3B, {LAYERS} of 40 layers", "qwen35moe", metadata, tensors, state_bytes)


MIXTURES = [_qwen3_30b(), _qwen35_35b()]
