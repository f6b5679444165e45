"""Granite with a mixture of experts in place of its feed-forwards."""

from typing import TYPE_CHECKING, Any

from ..._graph import Value
from ..experts import experts_from_gguf, mixture, route
from .granite import Granite

if TYPE_CHECKING:
    from ..gguf import GgufModel

# The router, the gates with their inputs, and the outputs.
_PUBLISHED = "router.layer", "input_linear.weight", "output_linear.weight"
_RENAMED = "router", "experts.gate_up_proj", "experts.down_proj"


class GraniteMoe(Granite, model_types=["granitemoe"], gguf=["granitemoe"]):
    def feed_forward(self, x: Value, index: int) -> Value:
        layer = f"layers.{index}.block_sparse_moe"
        names = _RENAMED if self.has(f"{layer}.router.weight") else _PUBLISHED
        router, gate_up, down = (f"{layer}.{name}" for name in names)
        routing = route(self, x, router, self.config.size("num_experts_per_tok", 2))
        return mixture(self, x, routing, self.activate, gate_up, down) * self.config.number("residual_multiplier", 1)

    @classmethod
    def from_gguf(cls, file: "GgufModel") -> dict[str, Any]:
        file.tensors.rename({"layers.{}.block_sparse_moe.router": "blk.{}.ffn_gate_inp"})
        return super().from_gguf(file) | experts_from_gguf(file, "layers.{}.block_sparse_moe.experts")
