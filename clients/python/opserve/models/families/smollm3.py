"""SmolLM3: Llama with no positions in every fourth layer."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from ..._graph import Value
from ...errors import Invalid
from ..transformer import SLIDING
from .llama import Llama

if TYPE_CHECKING:
    from ..gguf import GgufModel


class SmolLm3(Llama, model_types=["smollm3"], gguf=["smollm3"]):
    tied_by_default = True
    defaults: ClassVar = {"num_key_value_heads": 4, "rope_theta": 2e6}

    def has_positions(self, index: int) -> bool:
        if not self._listed:
            return bool((index + 1) % self.config.size("no_rope_layer_interval", 4))
        return bool(self._listed[index])

    @cached_property
    def _listed(self) -> list[int]:
        """In spite of the setting's name, a 1 says that a layer has RoPE."""
        if 0 < len(listed := self.config.items("no_rope_layers", int)) < self.depth:
            raise Invalid(f'config.json has {self.depth} layers, but {len(listed)} "no_rope_layers"')
        return listed

    def rotated(self, x: Value, heads: int, index: int) -> Value:
        return self.rotation(x, heads) if self.has_positions(index) else x

    def window(self, layer: int) -> int | None:
        if kinds := self.layer_types():
            slides = kinds[layer] == SLIDING
        else:
            is_on = self.config.get("use_sliding_window", False) and "sliding_window" in self.config
            slides = is_on and not self.has_positions(layer)
        return self.config.size("sliding_window") if slides else None

    @classmethod
    def from_gguf(cls, file: "GgufModel") -> dict[str, Any]:
        config = super().from_gguf(file)
        file.tensors.unpair_rows(config["head_dim"])
        return config | {"no_rope_layers": list(map(int, file.metadata.items("attention.rope_pattern", bool)))}
