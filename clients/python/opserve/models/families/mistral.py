"""Mistral: Llama with a sliding window."""

from ..transformer import FULL
from .llama import Llama


class Mistral(Llama, model_types=["mistral"]):
    def window(self, layer: int) -> int | None:
        unbounded = self.config.data.get("sliding_window", ...) is None  # a null, and not a setting left out
        if unbounded or self.layer_types()[layer : layer + 1] == [FULL]:
            return None
        return self.config.size("sliding_window", 4096)

    def takes_bias(self, layer: str) -> bool:
        return layer == "score"
