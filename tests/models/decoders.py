"""Small random decoders with the settings of published ones, in the layouts that transformers has had."""

import copy
import json

import torch
import transformers

from tests.support.models import byte_pairs, change

_TOKENIZER = byte_pairs(["<s>", "<pad>", "</s>"])
_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
_TOKENS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
_TINY_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_KINDS = ["sliding_attention", "sliding_attention", "full_attention"]

_GEMMA3 = {
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": 9,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "num_hidden_layers": 7,
}
_GEMMA4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 9,
    "num_hidden_layers": 6,
    "layer_types": _KINDS * 2,
    "final_logit_softcapping": 5.0,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "rope_parameters": {
        "full_attention": {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
        "sliding_attention": {"rope_theta": 1e4, "rope_type": "default"},
    },
}
_GEMMA4_SMALL = _GEMMA4 | {
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": _TOKENIZER.get_vocab_size(),
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "num_global_key_value_heads": None,
}
_GEMMA4_LARGE = _GEMMA4 | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
_PHI3 = {"rope_theta": 1e4, "rms_norm_eps": 1e-5, "auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}}
_LONG_ROPE = {"short_factor": [1, 1.1, 1.2, 1.5, 2, 2.5], "long_factor": [1, 2, 4, 9, 20, 40]}

# A model type and its settings, as in the published config.json. With a third item, they are its `text_config`.
MODELS = {
    "gemma-3-1b": ("gemma3_text", _GEMMA3 | {"sliding_window_pattern": 6, "attn_logit_softcapping": None}),
    "gemma-3-4b": (
        "gemma3_text",
        _GEMMA3 | {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}},
        {"model_type": "gemma3", "vision_config": _TINY_TOWER | {"image_size": 28, "patch_size": 14}},
    ),
    "gemma-4-e2b": (
        "gemma4_text",
        _GEMMA4_SMALL,
        {"model_type": "gemma4", "vision_config": _TINY_TOWER | {"position_embedding_size": 16}},
    ),
    "gemma-4-12b": ("gemma4_unified_text", _GEMMA4_LARGE, {"model_type": "gemma4_unified"}),
    "gemma-4-26b-a4b": (
        "gemma4_text",
        _GEMMA4_LARGE | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 32},
    ),
    "gemma-4-31b": ("gemma4_text", _GEMMA4_LARGE),
    "phi-3-mini-4k": ("phi3", _PHI3 | {"sliding_window": 9, "original_max_position_embeddings": 192}),
    "phi-4-mini": (
        "phi3",
        _PHI3
        | {"partial_rotary_factor": 0.75, "rope_scaling": _LONG_ROPE | {"type": "longrope"}, "sliding_window": 262_144}
        | {"original_max_position_embeddings": 160, "max_position_embeddings": 640, "tie_word_embeddings": True},
    ),
    "granite-3.3": (
        "granite",
        {"attention_multiplier": 0.0625, "embedding_multiplier": 12.0, "residual_multiplier": 0.22}
        | {"logits_scaling": 8.0, "rope_theta": 1e7, "tie_word_embeddings": True},
    ),
    "smollm3": (
        "smollm3",
        {"num_hidden_layers": 5, "no_rope_layers": [1, 1, 1, 0, 1], "rope_theta": 5e6, "rope_scaling": None},
    ),
}


def _settings(name, **options):
    model_type, own, *outer = MODELS[name]
    text = {"vocab_size": _TOKENIZER.get_vocab_size(), "max_position_embeddings": 192, "num_hidden_layers": 2}
    text |= _SIZES | _TOKENS | own | options | {"model_type": model_type}
    return copy.deepcopy(outer[0] | {"text_config": text} if outer else text)  # transformers changes what it is given


def save_decoder(folder, name, **options):
    """Returns the model. Its gains and scalars are random too, so that leaving one out shows."""
    config = transformers.AutoConfig.for_model(**_settings(name, **options))
    torch.manual_seed(0)
    kind = transformers.AutoModelForImageTextToText if MODELS[name][2:] else transformers.AutoModelForCausalLM
    model = kind.from_config(config, trust_remote_code=False)
    with torch.no_grad():
        for key, weight in model.state_dict().items():
            if weight.is_floating_point():
                weight += (0.05 if "proj." in key else 0.2) * torch.randn_like(weight)
    model.save_pretrained(folder)
    special = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=_TOKENIZER, **special).save_pretrained(folder)
    return model.eval()


def as_published(folder, name):
    """Gives a saved model the config.json of its time."""
    saved = json.loads((folder / "config.json").read_text())
    return change(folder, "config.json", *saved.keys() - {"architectures"}, **_settings(name))
