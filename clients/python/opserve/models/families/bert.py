"""BERT: learned positions and token types, and a layer norm after each residual sum."""

from typing import TYPE_CHECKING, Any

from ..._graph import Value
from ..layers import activation
from ..transformer import Transformer

if TYPE_CHECKING:
    from ..gguf import GgufModel

_TYPES = "embeddings.token_type_embeddings"


class Bert(Transformer, model_types=["bert"], gguf=["bert"]):
    prefix = "bert."

    def hidden_states(self) -> Value:
        self.config.expect(position_embedding_type="absolute")
        act = activation(self.config, "hidden_act", "gelu")
        x = self.norm(self.embeddings(), "embeddings.LayerNorm")
        for index in range(self.depth):
            layer = f"encoder.layer.{index}"
            x = self.attention_block(x, f"{layer}.attention")
            inner = act(self.linear(x, f"{layer}.intermediate.dense"))
            x = self.norm(self.linear(inner, f"{layer}.output.dense") + x, f"{layer}.output.LayerNorm")
        return x

    def embeddings(self) -> Value:
        return self.embedded_tokens() + self.token_types() + self.position_embeddings()

    def token_types(self) -> Value:
        return self.embedding(self.input("token_type_ids"), _TYPES, self.rows(f"{_TYPES}.weight"))

    def first_token_type(self) -> Value:
        """For a model that gives every token the same."""
        return self.weight(name := f"{_TYPES}.weight", (self.rows(name), -1))[0]

    def attention_block(self, x: Value, block: str) -> Value:
        attended = self.attend(*(self.linear(x, f"{block}.self.{part}") for part in ("query", "key", "value")))
        return self.norm(self.linear(attended, f"{block}.output.dense") + x, f"{block}.output.LayerNorm")

    def norm(self, x: Value, layer: str) -> Value:
        return self.layer_norm(x, layer, self.config.number("layer_norm_eps", 1e-12, above=0))

    def sequence_logits(self, hidden: Value) -> Value:
        return self.classifier(self.graph.tanh(self.linear(hidden[:, 0], "pooler.dense")), "classifier")

    @classmethod
    def from_gguf(cls, file: "GgufModel") -> dict[str, Any]:
        epsilon = file.metadata.number("attention.layer_norm_epsilon", above=0)
        return super().from_gguf(file) | {"layer_norm_eps": epsilon}
