"""Qwen3.5 with a mixture of experts in place of its feed-forwards, and one more expert that every token has."""

from typing import TYPE_CHECKING, Any

from ..._graph import Value
from ..experts import experts_from_gguf, mixture, route
from .qwen3_5 import Qwen35

if TYPE_CHECKING:
    from ..gguf import GgufModel


class Qwen35Moe(Qwen35, model_types=["qwen3_5_moe_text", "qwen3_5_moe"], gguf=["qwen35moe"]):
    def feed_forward(self, x: Value, index: int) -> Value:
        g, layer = self.graph, f"layers.{index}.mlp"
        shared = self.gated(x, *(f"{layer}.shared_expert.{part}_proj" for part in ("gate", "up", "down")))
        share = g.sigmoid(x @ self.weight(f"{layer}.shared_expert_gate.weight", [-1, 1]))
        routing = route(self, x, f"{layer}.gate", self.config.size("num_experts_per_tok", 8))
        chosen = mixture(self, x, routing, self.activate, f"{layer}.experts.gate_up_proj", f"{layer}.experts.down_proj")
        return share * shared + chosen

    @classmethod
    def from_gguf(cls, file: "GgufModel") -> dict[str, Any]:
        return super().from_gguf(file) | experts_from_gguf(file, "layers.{}.mlp.experts")
