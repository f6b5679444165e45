"""Phi-3 and Phi-4: Llama with its projections stored together, and RoPE that may turn only part of a head."""

from typing import TYPE_CHECKING, Any, ClassVar

from ..._graph import Value
from ..settings import Settings
from .llama import Llama

if TYPE_CHECKING:
    from ..gguf import GgufModel


class Phi3(Llama, model_types=["phi3"], gguf=["phi3"]):
    defaults: ClassVar = {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}
    rotates_in_part = replaces_own_code = True

    @classmethod
    def read_config(cls, config: Settings) -> Settings:
        config, scaling = super().read_config(config), config.section("rope_scaling")
        if scaling.get("rope_type", scaling.get("type", "")) in ("su", "yarn"):  # LongRoPE's names in early releases
            config.data["rope_scaling"] = scaling.data | {"rope_type": "longrope"}
        return config

    def projections(self, x: Value, index: int) -> list[Value]:
        sizes = [heads * self.head_size for heads in (self.heads, self.key_heads, self.key_heads)]
        self.check_width(layer := f"layers.{index}.self_attn.qkv_proj", 0, sum(sizes), self.heads_key)
        return self.split_linear(x, layer, sizes)

    def window(self, layer: int) -> int | None:
        window = self.config.size("sliding_window", self.max_tokens)
        return window if window < self.max_tokens else None

    def feed_forward(self, x: Value, index: int) -> Value:
        gate, up = self.split_linear(x, f"layers.{index}.mlp.gate_up_proj", 2)
        return self.linear(self.activate(gate) * up, f"layers.{index}.mlp.down_proj")

    def takes_bias(self, layer: str) -> bool:
        return layer == "score"

    @classmethod
    def from_gguf(cls, file: "GgufModel") -> dict[str, Any]:
        config, trained = super().from_gguf(file), "original_max_position_embeddings"
        return config | {
            "sliding_window": file.metadata.size("attention.sliding_window", 0, least=0) or None,
            trained: (config["rope_scaling"] or {}).get(trained),
        }
