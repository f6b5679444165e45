"""Models with recurrent layers, for the table of architectures."""

from typing import Any, NamedTuple

import numpy as np

from .random_models import EMBEDDINGS, VOCABULARY, RandomModel, normal, ones

_HEAD_SIZE, _LINEAR_HEAD_SIZE, _LINEAR_KEY_HEADS, _TAPS, _INTERVAL = 256, 128, 16, 4, 4


class Layers(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, Any]
    state_bytes: int


def _named(index: int, layer: dict[str, Any]) -> dict[str, Any]:
    return {f"blk.{index}.{name}.weight": x for name, x in layer.items()}


def _feed_forward(index: int, width: int, inner: int) -> dict[str, Any]:
    return _named(index, {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)})


def _attention(width: int, heads: int, key_heads: int, head_size: int, parts_of_q: int = 1) -> dict[str, Any]:
    return {
        **dict.fromkeys(["attn_q_norm", "attn_k_norm"], ones(head_size)),
        **dict.fromkeys(["attn_k", "attn_v"], (key_heads * head_size, width)),
        "attn_q": (parts_of_q * heads * head_size, width),
        "attn_output": (width, heads * head_size),
    }


def qwen35_layers(width: int, heads: int, key_heads: int, value_heads: int, depth: int) -> Layers:
    """All of a Qwen3.5 but its embeddings and feed-forwards."""
    values = value_heads * _LINEAR_HEAD_SIZE
    channels = 2 * _LINEAR_KEY_HEADS * _LINEAR_HEAD_SIZE + values
    metadata = {
        "block_count": depth,
        "context_length": 262_144,
        "embedding_length": width,
        "attention.head_count": heads,
        "attention.head_count_kv": key_heads,
        "attention.key_length": _HEAD_SIZE,
        "attention.value_length": _HEAD_SIZE,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7,
        "rope.dimension_count": _HEAD_SIZE // 4,
        "rope.dimension_sections": [11, 11, 10, 0],
        "full_attention_interval": _INTERVAL,
        "ssm.conv_kernel": _TAPS,
        "ssm.state_size": _LINEAR_HEAD_SIZE,
        "ssm.group_count": _LINEAR_KEY_HEADS,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": values,
    }
    tensors: dict[str, Any] = {"output_norm.weight": ones(width)}
    for index in range(depth):
        tensors |= _named(index, dict.fromkeys(["attn_norm", "post_attention_norm"], ones(width)))
        if (index + 1) % _INTERVAL == 0:
            tensors |= _named(index, _attention(width, heads, key_heads, _HEAD_SIZE, parts_of_q=2))
            continue
        layer = {
            **dict.fromkeys(["ssm_alpha", "ssm_beta"], (value_heads, width)),
            "attn_qkv": (channels, width),
            "attn_gate": (values, width),
            "ssm_conv1d": normal(channels, _TAPS, seed=index, deviation=0.5),
            "ssm_norm": ones(_LINEAR_HEAD_SIZE),
            "ssm_out": (width, values),
        }
        rates = -np.geomspace(0.01, 4, value_heads, dtype=np.float32)
        tensors |= _named(index, layer) | {f"blk.{index}.ssm_a": rates, f"blk.{index}.ssm_dt.bias": ones(value_heads)}
    return Layers(metadata, tensors, (depth - depth // _INTERVAL) * 4 * values * _LINEAR_HEAD_SIZE)


def _qwen35(size: str, width: int, inner: int) -> RandomModel:
    metadata, tensors, state_bytes = qwen35_layers(width, heads=8, key_heads=2, value_heads=16, depth=24)
    for index in range(metadata["block_count"]):
        tensors |= _feed_forward(index, width, inner)
    metadata["feed_forward_length"], tensors[EMBEDDINGS] = inner, (VOCABULARY, width)
    return RandomModel(f"Qwen3.5-{size}", "qwen35", metadata, tensors, state_bytes)


def _lfm2() -> RandomModel:
    width, inner, depth, heads, key_heads, taps, attending = 2048, 8192, 16, 32, 8, 3, (2, 5, 8, 10, 12, 14)
    metadata = {
        "block_count": depth,
        "context_length": 128_000,
        "embedding_length": width,
        "feed_forward_length": inner,
        "attention.head_count": heads,
        "attention.head_count_kv": [key_heads * (index in attending) for index in range(depth)],
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 1e6,
        "shortconv.l_cache": taps,
    }
    tensors: dict[str, Any] = {EMBEDDINGS: (VOCABULARY, width), "token_embd_norm.weight": ones(width)}
    for index in range(depth):
        convolution = {
            "shortconv.in_proj": (3 * width, width),
            "shortconv.conv": normal(width, taps, seed=index, deviation=0.5),
            "shortconv.out_proj": (width, width),
        }
        mixer = _attention(width, heads, key_heads, width // heads) if index in attending else convolution
        tensors |= _named(index, mixer | dict.fromkeys(["attn_norm", "ffn_norm"], ones(width)))
        tensors |= _feed_forward(index, width, inner)
    return RandomModel("LFM2-1.2B", "lfm2", metadata, tensors)


HYBRIDS = [_qwen35("0.8B", 1024, 3584), _lfm2()]
