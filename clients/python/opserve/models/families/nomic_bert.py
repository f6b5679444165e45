"""nomic-embed: GTE under other names, with no biases and a SiLU gate."""

from typing import Any, ClassVar

from ..settings import Settings
from .gte import Gte

# transformers' name for each of the authors' settings.
_KEYS = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
    "max_trained_positions": "max_position_embeddings",  # past which any scaling would change earlier tokens' angles
    "rotary_emb_base": "rope_theta",
    "layer_norm_epsilon": "layer_norm_eps",
}


class NomicBert(Gte, model_types=["nomic_bert"]):
    prefix, other_prefixes = "nomic_bert.", ("bert.",)
    defaults: ClassVar[dict[str, Any]] = {"hidden_act": "silu", "type_vocab_size": 2, "max_position_embeddings": 2048}
    authors_names: ClassVar[dict[str, str]] = {
        "embeddings.LayerNorm": "emb_ln",
        "layers.": "encoder.layers.",
        "self_attn.q_k_v_proj": "attn.Wqkv",
        "self_attn.o_proj": "attn.out_proj",
        "up_proj": "fc11",
        "gate_proj": "fc12",
        "down_proj": "fc2",
        "post_attention_layernorm": "norm1",
        "post_mlp_layernorm": "norm2",
    }

    @classmethod
    def read_config(cls, config: Settings) -> Settings:
        renamed = {key: config.data[theirs] for theirs, key in _KEYS.items() if theirs in config}
        return super().read_config(Settings({"rope_theta": 1000} | renamed, config.where) | config)

    @classmethod
    def check_config(cls, config: Settings) -> None:
        super().check_config(config)
        config.expect(activation_function="swiglu", moe_every_n_layers=0, rotary_emb_fraction=1)
        config.expect(causal=False, prenorm=False, parallel_block=False, use_rms_norm=False)
        config.expect(rotary_emb_interleaved=False, rotary_emb_scale_base=None, norm_mlp=False)
        if "head_dim" in config:
            config.expect(head_dim=config.size("hidden_size") // config.size("num_attention_heads"))
