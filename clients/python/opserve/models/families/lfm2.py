"""LFM2: most layers have a short convolution between two gates in place of attention."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from ..._graph import Value
from ..transformer import FULL
from .llama import Llama

if TYPE_CHECKING:
    from ..gguf import GgufModel
    from ..settings import Settings

_CONV = "conv"
_GGUF_NAMES = {
    "operator_norm": "attn_norm",
    "conv.conv": "shortconv.conv",
    "conv.in_proj": "shortconv.in_proj",
    "conv.out_proj": "shortconv.out_proj",
    "self_attn.out_proj": "attn_output",
}


class Lfm2(Llama, model_types=["lfm2"], gguf=["lfm2"]):
    final_norm = "embedding_norm"
    tied_by_default = True
    defaults: ClassVar = {"rope_theta": 1e6, "num_key_value_heads": 8, "max_position_embeddings": 128_000}

    @classmethod
    def read_config(cls, config: "Settings") -> "Settings":
        config = super().read_config(config)
        if "tie_embedding" in config:
            config.data["tie_word_embeddings"] = config.required("tie_embedding", bool)
        return config

    @cached_property
    def attending(self) -> set[int] | range:
        """The layers that have attention."""
        if kinds := self.layer_types([_CONV, FULL]):
            return {index for index, kind in enumerate(kinds) if kind == FULL}
        return set(self.config.items("full_attn_idxs", int)) if "full_attn_idxs" in self.config else range(self.depth)

    def block(self, x: Value, index: int) -> Value:
        layer = f"layers.{index}"
        x += self.mixer(self.norm(x, f"{layer}.operator_norm"), index)
        return x + self.feed_forward(self.norm(x, f"{layer}.ffn_norm"), index)

    def mixer(self, x: Value, index: int) -> Value:
        if index not in self.attending:
            return self.short_conv(x, f"layers.{index}.conv")
        q, k, v = self.projections(x, index)
        return self.linear(self.attention(q, k, v, index), f"layers.{index}.self_attn.out_proj")

    def short_conv(self, x: Value, layer: str) -> Value:
        g, width = self.graph, self.config.size("hidden_size")
        self.check_width(f"{layer}.in_proj", 0, 3 * width, "hidden_size")
        before, after, values = g.split(self.linear(x, f"{layer}.in_proj"), num_outputs=3, axis=2)
        filters = self.weight(f"{layer}.conv.weight", [width, self.config.size("conv_L_cache", 3)])
        convolved = g.causal_conv(before * values, filters, self.bias(f"{layer}.conv"), self.mask)
        return self.linear(after * convolved, f"{layer}.out_proj")

    def query_or_key(self, x: Value, stem: str, heads: int) -> Value:
        return self.normed_heads(x, f"{stem}_layernorm", heads)

    def feed_forward(self, x: Value, index: int) -> Value:
        return self.gated(x, *(f"layers.{index}.feed_forward.{part}" for part in ("w1", "w3", "w2")))

    def takes_bias(self, layer: str) -> bool:
        return layer == "score" or (".conv." in layer and self.config.get("conv_bias", False))

    @property
    def epsilon(self) -> float:
        return self.config.number("norm_eps", 1e-5, above=0)

    @classmethod
    def from_gguf(cls, file: "GgufModel") -> dict[str, Any]:
        config = super().from_gguf(file)
        names = {f"layers.{{}}.{own}": f"blk.{{}}.{name}" for own, name in _GGUF_NAMES.items()}
        file.tensors.rename(names | {cls.final_norm: "token_embd_norm"})
        return config | {
            "layer_types": [
                FULL if heads else _CONV for heads in file.for_each_layer("attention.head_count_kv", int, 1)
            ],
            "conv_L_cache": file.metadata.size("shortconv.l_cache"),
            "conv_bias": True,
            "norm_eps": config["rms_norm_eps"],
        }
