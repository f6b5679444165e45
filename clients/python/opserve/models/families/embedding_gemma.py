"""EmbeddingGemma: Gemma 3, whose tokens see both ways."""

from collections.abc import Sequence

from ..._graph import Value
from ..settings import Settings, unsupported
from .gemma3 import Gemma3


class EmbeddingGemma(Gemma3, model_types=["gemma3_text"]):
    causal = False

    @classmethod
    def fits(cls, config: Settings) -> bool:
        return config.get("use_bidirectional_attention", False)

    def window(self, layer: int) -> int | None:
        """The config counts the tokens on both sides."""
        window = super().window(layer)
        return window and window // 2 + 1

    def next_token_logits(self, hidden: Value, tokens: Sequence[int] | None = None) -> Value:
        raise unsupported('Generating text with a model that sees both ways ("use_bidirectional_attention")')
