"""Tiny models with recurrent layers, as folders and as llama.cpp's converter lays them out."""

import json
import re

import numpy as np
import safetensors.numpy

from tests.support.gguf_files import vocabulary_of
from tests.support.models import write_files, write_llama

WIDTH, HEAD_SIZE = 64, 16
KEY_HEADS, VALUE_HEADS, DEPTH, VALUE_DEPTH = 2, 4, 12, 24
KEYS, VALUES = KEY_HEADS * DEPTH, VALUE_HEADS * VALUE_DEPTH

_ATTENTION = {"self_attn.k_proj": ("attn_k", WIDTH // 2, WIDTH), "self_attn.v_proj": ("attn_v", WIDTH // 2, WIDTH)}
# For each kind of layer and for all ("*"): each weight's name in a checkpoint, its name in a GGUF file and its shape.
_WEIGHTS = {
    "qwen3_5_text": {
        "*": {
            "input_layernorm": ("attn_norm", WIDTH),
            "post_attention_layernorm": ("post_attention_norm", WIDTH),
            **{f"mlp.{part}_proj": (f"ffn_{part}", WIDTH, WIDTH) for part in ("gate", "up", "down")},
        },
        "full_attention": _ATTENTION
        | {"self_attn.q_proj": ("attn_q", 2 * WIDTH, WIDTH), "self_attn.o_proj": ("attn_output", WIDTH, WIDTH)}
        | {f"self_attn.{part}_norm": (f"attn_{part}_norm", HEAD_SIZE) for part in "qk"},
        "linear_attention": {
            "linear_attn.in_proj_qkv": ("attn_qkv", 2 * KEYS + VALUES, WIDTH),
            "linear_attn.in_proj_z": ("attn_gate", VALUES, WIDTH),
            "linear_attn.in_proj_b": ("ssm_beta", VALUE_HEADS, WIDTH),
            "linear_attn.in_proj_a": ("ssm_alpha", VALUE_HEADS, WIDTH),
            "linear_attn.conv1d": ("ssm_conv1d", 2 * KEYS + VALUES, 1, 4),
            "linear_attn.dt_bias": ("ssm_dt.bias", VALUE_HEADS),
            "linear_attn.A_log": ("ssm_a", VALUE_HEADS),
            "linear_attn.norm": ("ssm_norm", VALUE_DEPTH),
            "linear_attn.out_proj": ("ssm_out", WIDTH, VALUES),
        },
    },
    "lfm2": {
        "*": {
            "operator_norm": ("attn_norm", WIDTH),
            "ffn_norm": ("ffn_norm", WIDTH),
            **{f"feed_forward.w{n}": (f"ffn_{x}", WIDTH, WIDTH) for n, x in enumerate(("gate", "down", "up"), 1)},
        },
        "full_attention": _ATTENTION
        | {"self_attn.q_proj": ("attn_q", WIDTH, WIDTH), "self_attn.out_proj": ("attn_output", WIDTH, WIDTH)}
        | {f"self_attn.{part}_layernorm": (f"attn_{part}_norm", HEAD_SIZE) for part in "qk"},
        "conv": {
            "conv.in_proj": ("shortconv.in_proj", 3 * WIDTH, WIDTH),
            "conv.conv": ("shortconv.conv", WIDTH, 1, 3),
            "conv.out_proj": ("shortconv.out_proj", WIDTH, WIDTH),
        },
    },
}
_CONFIGS = {
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": KEY_HEADS,
        "linear_num_value_heads": VALUE_HEADS,
        "linear_key_head_dim": DEPTH,
        "linear_value_head_dim": VALUE_DEPTH,
    },
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"]},
}
_FINAL_NORMS = {"qwen3_5_text": ("norm", "output_norm"), "lfm2": ("embedding_norm", "token_embd_norm")}
FAMILIES = list(_CONFIGS)


def _listed(family, layer_types):
    """Each weight but the embeddings and the head."""
    yield f"model.{_FINAL_NORMS[family][0]}.weight", f"{_FINAL_NORMS[family][1]}.weight", (WIDTH,)
    for index, kind in enumerate(layer_types):
        for name, (own, *shape) in (_WEIGHTS[family]["*"] | _WEIGHTS[family][kind]).items():
            ending = "" if name.endswith(("dt_bias", "A_log")) else ".weight"
            yield f"model.layers.{index}.{name}{ending}", f"blk.{index}.{own}{ending}", shape


def _has_offset(family, name):
    return family != "lfm2" and name.endswith("norm.weight") and "linear_attn" not in name


def write_hybrid(folder, family, *, seed=0, **options):
    """`write_llama`'s folder with other layers. Their states fade slowly, so that a wrong one shows for long."""
    config = {"model_type": family, "head_dim": HEAD_SIZE, "rope_theta": 1e4, "tie_word_embeddings": False}
    config |= _CONFIGS[family] | options
    write_llama(folder, seed=seed, layers=0, num_hidden_layers=len(config["layer_types"]), **config)
    weights, random = safetensors.numpy.load_file(folder / "model.safetensors"), np.random.default_rng(seed)
    del weights["model.norm.weight"]
    for name, _, shape in _listed(family, config["layer_types"]):
        mean = -4 if "A_log" in name else "norm" in name and not _has_offset(family, name)
        weights[name] = random.normal(mean, 0.2 if len(shape) == 1 else shape[-1] ** -0.5, shape).astype(np.float32)
    return write_files(folder, {"model.safetensors": weights})


def _in_turns(array, axis=0):
    """Its last entries along the axis are the value heads'. They are to take the key heads in turns."""
    count = VALUES if array.shape[axis] >= VALUES else VALUE_HEADS
    heads = np.arange(array.shape[axis] - count, array.shape[axis]).reshape(KEY_HEADS, VALUE_HEADS // KEY_HEADS, -1)
    return array.take([*range(array.shape[axis] - count), *heads.swapaxes(0, 1).ravel()], axis)


def converted(folder):
    """The folder's metadata and tensors, as a GGUF file has them."""
    config = json.loads((folder / "config.json").read_text())
    family, kinds = config["model_type"], config["layer_types"]
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors = {"token_embd.weight": weights["model.embed_tokens.weight"], "output.weight": weights["lm_head.weight"]}
    for name, own, _ in _listed(family, kinds):
        array = weights[name][:, 0] if weights[name].ndim == 3 else weights[name]
        if re.search(r"linear_attn\.(?!norm)", name):
            array = _in_turns(array, int("out_proj" in name))
        tensors[own] = -np.exp(array) if "A_log" in name else array + _has_offset(family, name)
    model = {
        "context_length": config["max_position_embeddings"],
        "embedding_length": WIDTH,
        "feed_forward_length": WIDTH,
        "block_count": len(kinds),
        "attention.head_count": 4,
        "attention.head_count_kv": [2 * (kind != "conv") for kind in kinds] if family == "lfm2" else 2,
        "attention.layer_norm_rms_epsilon": 1e-5 if family == "lfm2" else 1e-6,
        "rope.freq_base": config["rope_theta"],
    }
    if family == "lfm2":
        model["shortconv.l_cache"] = 3
    else:
        model |= {"ssm.conv_kernel": 4, "ssm.state_size": DEPTH, "ssm.inner_size": VALUES}
        model |= {"ssm.group_count": KEY_HEADS, "ssm.time_step_rank": VALUE_HEADS, "full_attention_interval": 2}
        model |= {"rope.dimension_count": HEAD_SIZE // 4, "rope.dimension_sections": [1, 1, 0, 0]}
    architecture = "lfm2" if family == "lfm2" else "qwen35"
    metadata = {"general.architecture": architecture} | {f"{architecture}.{key}": x for key, x in model.items()}
    return metadata | vocabulary_of(json.loads((folder / "tokenizer.json").read_text())), tensors
