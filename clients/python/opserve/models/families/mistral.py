"""Mistral: Llama with a sliding window."""

from typing import TYPE_CHECKING, Any

from ..transformer import FULL
from .llama import Llama

if TYPE_CHECKING:
    from ..gguf import GgufModel


class Mistral(Llama, model_types=["mistral"], gguf=["llama"]):
    def window(self, layer: int) -> int | None:
        unbounded = self.config.data.get("sliding_window", ...) is None  # a null, and not a setting left out
        if unbounded or self.layer_types()[layer : layer + 1] == [FULL]:
            return None
        return self.config.size("sliding_window", 4096)

    def takes_bias(self, layer: str) -> bool:
        return layer == "score"

    @classmethod
    def from_gguf(cls, file: "GgufModel") -> dict[str, Any]:
        """A file calls both families Llama, and only a window tells them apart."""
        config, window = super().from_gguf(file), file.metadata.size("attention.sliding_window", 0, least=0)
        file.tensors.unpair_rows(config["head_dim"])
        return config | ({"sliding_window": window} if window else {"model_type": "llama"})
