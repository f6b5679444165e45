"""Granite: Llama with multipliers on its embeddings, its scores, what each block adds, and its logits."""

from typing import TYPE_CHECKING, Any

from ..._graph import Value
from .llama import Llama

if TYPE_CHECKING:
    from ..gguf import GgufModel


class Granite(Llama, model_types=["granite"], gguf=["granite"]):
    def embedded_tokens(self) -> Value:
        return super().embedded_tokens() * self.config.number("embedding_multiplier", 1)

    def mixer(self, x: Value, index: int) -> Value:
        return super().mixer(x, index) * self.config.number("residual_multiplier", 1)

    def feed_forward(self, x: Value, index: int) -> Value:
        return super().feed_forward(x, index) * self.config.number("residual_multiplier", 1)

    @property
    def attention_scale(self) -> float:
        return self.config.number("attention_multiplier", 1)

    def adjusted(self, logits: Value) -> Value:
        return logits / self.config.number("logits_scaling", 1, above=0)

    @classmethod
    def from_gguf(cls, file: "GgufModel") -> dict[str, Any]:
        config, metadata = super().from_gguf(file), file.metadata
        file.tensors.unpair_rows(config["head_dim"])
        metadata.expect(**{"rope.scaling.finetuned": True})  # which here says whether there is RoPE at all
        return config | {  # a 0 says that there is none
            "embedding_multiplier": metadata.number("embedding_scale", 0) or 1,
            "residual_multiplier": metadata.number("residual_scale", 0) or 1,
            "attention_multiplier": metadata.number("attention.scale", 0) or config["head_dim"] ** -0.5,
            "logits_scaling": metadata.number("logit_scale", 0) or 1,
        }
