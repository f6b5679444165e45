"""Qwen3 with a mixture of experts in place of its feed-forwards."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..._graph import Value
from ..experts import experts_from_gguf, mixture, route
from ..settings import Settings
from .qwen import Qwen3

if TYPE_CHECKING:
    from ..gguf import GgufModel


class Qwen3Moe(Qwen3, model_types=["qwen3_moe"], gguf=["qwen3moe"]):
    @classmethod
    def read_config(cls, config: Settings) -> Settings:
        """A sliding window applies to every layer, whatever the config keeps from the dense model."""
        return super().read_config(config) | Settings({"max_window_layers": 0, "layer_types": []}, config.where)

    @cached_property
    def head_size(self) -> int:
        return self.config.size("head_dim", self.config.size("hidden_size") // self.heads)

    def feed_forward(self, x: Value, index: int) -> Value:
        if not self._has_experts(index):
            return super().feed_forward(x, index)
        layer, used = f"layers.{index}.mlp", self.config.size("num_experts_per_tok", 8)
        routing = route(self, x, f"{layer}.gate", used, self.config.get("norm_topk_prob", False))
        return mixture(self, x, routing, self.activate, f"{layer}.experts.gate_up_proj", f"{layer}.experts.down_proj")

    def _has_experts(self, index: int) -> bool:
        count = self.config.size("num_local_experts", self.config.size("num_experts", 128, least=0), least=0)
        is_due = (index + 1) % self.config.size("decoder_sparse_step", 1) == 0
        return count > 0 and is_due and index not in self.config.items("mlp_only_layers", int)

    @classmethod
    def from_gguf(cls, file: "GgufModel") -> dict[str, Any]:
        return super().from_gguf(file) | experts_from_gguf(file, "layers.{}.mlp.experts") | {"norm_topk_prob": True}
