"""Qwen2: Llama with biases, and maybe a sliding window in its later layers. Qwen3 norms each head's query and key."""

from ..._graph import Value
from ..transformer import SLIDING
from .llama import Llama


class Qwen2(Llama):
    def window(self, layer: int) -> int | None:
        if not (self.config.get("use_sliding_window", False) and "sliding_window" in self.config):
            return None
        kinds = self.layer_types()
        slides = kinds[layer] == SLIDING if kinds else layer >= self.config.get("max_window_layers", 28)
        return self.config.size("sliding_window") if slides else None


class Qwen3(Qwen2):
    def query_or_key(self, x: Value, stem: str, heads: int) -> Value:
        by_head = self.split_heads(super().query_or_key(x, stem, heads), heads)
        return self.join_heads(self.norm(by_head, f"{stem}_norm"), heads)
