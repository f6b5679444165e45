"""Qwen2: Llama with biases, and maybe a sliding window in its later layers. Qwen3 norms each head's query and key."""

from functools import cached_property

from ..._graph import Value
from ..transformer import SLIDING
from .llama import Llama


class Qwen2(Llama, model_types=["qwen2"], gguf=["qwen2"]):
    def window(self, layer: int) -> int | None:
        unbounded = self.config.data.get("sliding_window", ...) is None  # a null, and not a setting left out
        if unbounded or not self.config.get("use_sliding_window", False):
            return None
        kinds = self.layer_types()
        slides = kinds[layer] == SLIDING if kinds else layer >= self.config.size("max_window_layers", 28, least=0)
        return self.config.size("sliding_window", 4096) if slides else None

    def takes_bias(self, layer: str) -> bool:
        return layer.endswith(("score", "q_proj", "k_proj", "v_proj"))


class Qwen3(Qwen2, model_types=["qwen3"], gguf=["qwen3"]):
    @cached_property
    def head_size(self) -> int:
        return self.config.size("head_dim", 128)

    def takes_bias(self, layer: str) -> bool:
        return ".mlp." not in layer and Llama.takes_bias(self, layer)

    def query_or_key(self, x: Value, stem: str, heads: int) -> Value:
        return self.normed_heads(x, f"{stem}_norm", heads)
