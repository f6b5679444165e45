"""DistilBERT: BERT under other names, with no token types."""

from ..._graph import Value
from ..layers import activation
from ..transformer import Transformer

_EPSILON = 1e-12


class DistilBert(Transformer, model_types=["distilbert"]):
    prefix = "distilbert."
    width_key, heads_key, depth_key = "dim", "n_heads", "n_layers"

    def hidden_states(self) -> Value:
        act = activation(self.config, "activation", "gelu")
        x = self.embedded_tokens() + self.position_embeddings()
        x = self.layer_norm(x, "embeddings.LayerNorm", _EPSILON)
        for index in range(self.depth):
            layer = f"transformer.layer.{index}"
            attended = self.attend(*(self.linear(x, f"{layer}.attention.{part}_lin") for part in "qkv"))
            x = self.linear(attended, f"{layer}.attention.out_lin") + x
            x = self.layer_norm(x, f"{layer}.sa_layer_norm", _EPSILON)
            x = self.linear(act(self.linear(x, f"{layer}.ffn.lin1")), f"{layer}.ffn.lin2") + x
            x = self.layer_norm(x, f"{layer}.output_layer_norm", _EPSILON)
        return x

    def sequence_logits(self, hidden: Value) -> Value:
        return self.classifier(self.graph.relu(self.linear(hidden[:, 0], "pre_classifier")), "classifier")
