"""The GGUF files of the models in decoders.py, with the keys, names and layouts of llama.cpp's converter."""

import json
import math
import re

import numpy as np
import safetensors.numpy

from tests.support.gguf_files import own_name, paired_rows, vocabulary_of

from .decoders import MODELS

_NAMES = {
    "qkv_proj": "attn_qkv",
    "mlp.gate_up_proj": "ffn_up",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale.weight",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "pre_feedforward_layernorm": "ffn_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    **{f"post_feedforward_layernorm{x}": f"post_ffw_norm{x}" for x in ("", "_1", "_2")},
}


def converted(folder, name):
    """The metadata and tensors of a folder that has the published layout."""
    config = json.loads((folder / "config.json").read_text())
    config, family = config.get("text_config", config), MODELS[name][0].partition("_")[0]
    head_size, tensors = config.get("head_dim", 16), {}
    names = _NAMES | ({"post_attention_layernorm": "post_attention_norm"} if "gemma" in family else {})
    for key, array in safetensors.numpy.load_file(folder / "model.safetensors").items():
        if re.search("vision|audio|multi_modal", key):
            continue
        if family in ("granite", "smollm3") and re.search("[qk]_proj", key):
            array = array[paired_rows(len(array), head_size)]
        tensors[_own_name(key, names)] = array + 1 if family == "gemma3" and "norm" in key else array
    keys = {
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "block_count": config["num_hidden_layers"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.layer_norm_rms_epsilon": config.get("rms_norm_eps", 1e-6),
        "attention.sliding_window": config.get("sliding_window"),
        "rope.freq_base": config.get("rope_theta", 1e6),
        **dict.fromkeys(["attention.key_length", "attention.value_length"], config.get("head_dim")),
    } | _OWN_KEYS[family](config, tensors)
    metadata = {"general.architecture": family, "general.quantization_version": 2}
    metadata |= {f"{family}.{key}": value for key, value in keys.items()}
    return metadata | vocabulary_of(json.loads((folder / "tokenizer.json").read_text())), tensors


def _own_name(key, names):
    layer, block = key.removesuffix(".weight"), "".join(f"blk.{x}." for x in re.findall(r"\.(\d+)\.", key))
    own = next((own for ending, own in names.items() if layer.endswith(f".{ending}")), None)
    return block + own + key[len(layer) :] if own else own_name(key)


def _gemma3(config, tensors):
    scaling = config.get("rope_scaling", {})
    return {"rope.scaling.type": scaling.get("rope_type"), "rope.scaling.factor": scaling.get("factor")}


def _gemma4(config, tensors):
    slides, size = [kind == "sliding_attention" for kind in config["layer_types"]], config["global_head_dim"]
    tensors["rope_freqs.weight"] = np.where(np.arange(size // 2) < size // 8, 1, 1e30).astype(np.float32)
    usual = config["num_key_value_heads"]
    own = config["num_global_key_value_heads"]
    lengths = "attention.key_length", "attention.value_length", "rope.dimension_count"
    return {
        **dict.fromkeys(lengths, size),
        **{f"{key}_swa": config["head_dim"] for key in lengths},
        "attention.head_count_kv": [usual if x else own for x in slides] if own else usual,
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": config["num_kv_shared_layers"],
        "embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
        "final_logit_softcapping": config["final_logit_softcapping"],
        "rope.freq_base_swa": 1e4,
        "expert_count": config.get("num_experts"),
        "expert_used_count": config.get("top_k_experts"),
        "expert_feed_forward_length": config.get("moe_intermediate_size"),
    }


def _phi3(config, tensors):
    trained = config["original_max_position_embeddings"]
    keys = {
        "rope.scaling.original_context_length": trained,
        "rope.dimension_count": int(16 * config.get("partial_rotary_factor", 1)),
    }
    if scaling := config.get("rope_scaling"):
        tensors |= {f"rope_factors_{x}.weight": np.float32(scaling[f"{x}_factor"]) for x in ("short", "long")}
        keys["rope.scaling.attn_factor"] = math.sqrt(1 + math.log(config["max_position_embeddings"] / trained, trained))
    return keys


def _granite(config, tensors):
    scales = {"attention.scale": "attention", "embedding_scale": "embedding", "residual_scale": "residual"}
    return {key: config[f"{x}_multiplier"] for key, x in scales.items()} | {"logit_scale": config["logits_scaling"]}


_OWN_KEYS = {"gemma3": _gemma3, "gemma4": _gemma4, "phi3": _phi3, "granite": _granite, "smollm3": lambda *_: {}}
