"""ModernBERT: rotary positions, a gated feed-forward, and attention that in most layers sees only a window."""

from ..._graph import Value
from .. import pooling
from ..layers import activation
from ..rope import read_rope
from ..transformer import FULL, SLIDING, Transformer

_THETAS = {FULL: ("global_rope_theta", 160_000.0), SLIDING: ("local_rope_theta", 10_000.0)}
_BIASES = {".attn.": "attention_bias", ".mlp.": "mlp_bias", "norm": "norm_bias", "head.dense": "classifier_bias"}


class ModernBert(Transformer, model_types=["modernbert"]):
    prefix = "model."
    token_embeddings = "embeddings.tok_embeddings"

    def hidden_states(self) -> Value:
        config = self.config
        act = activation(config, "hidden_activation", "gelu")
        period = config.size("global_attn_every_n_layers", 3)
        kinds = self.layer_types() or [SLIDING if index % period else FULL for index in range(self.depth)]
        reaches = {
            FULL: None,
            SLIDING: config.size("sliding_window", config.size("local_attention", 128) // 2, least=0),
        }
        rotations = {}
        for kind in dict.fromkeys(kinds):
            parameters = config.section("rope_parameters").section(kind) | config.section("rope_scaling")
            rope = read_rope(config, parameters, config.number(*_THETAS[kind], above=1), self.head_size)
            rotations[kind] = rope.at(self.positions[None])

        x = self.norm(self.embedded_tokens(), "embeddings.norm")
        for index, kind in enumerate(kinds):
            layer = f"layers.{index}"
            normed = self.norm(x, f"{layer}.attn_norm") if index else x
            q, k, v = self.split_linear(normed, f"{layer}.attn.Wqkv", 3)
            q, k = rotations[kind](q, self.heads), rotations[kind](k, self.heads)
            x += self.linear(self.attend(q, k, v, reach=reaches[kind]), f"{layer}.attn.Wo")
            gate, up = self.split_linear(self.norm(x, f"{layer}.mlp_norm"), f"{layer}.mlp.Wi", 2)
            x += self.linear(act(gate) * up, f"{layer}.mlp.Wo")
        return self.norm(x, "final_norm")

    def norm(self, x: Value, layer: str) -> Value:
        return self.layer_norm(x, layer, self.config.number("norm_eps", 1e-5, above=0))

    def takes_bias(self, layer: str) -> bool:
        return all(self.config.get(key, False) for part, key in _BIASES.items() if part in layer)

    def sequence_logits(self, hidden: Value) -> Value:
        if self.config.choice("classifier_pooling", ["cls", "mean"], "cls") == "cls":
            return self.token_logits(hidden[:, 0])
        return self.token_logits(pooling.mean(hidden, self.graph.cast(self.mask, "bool")))

    def token_logits(self, hidden: Value) -> Value:
        act = activation(self.config, "classifier_activation", "gelu")
        return self.classifier(self.norm(act(self.linear(hidden, "head.dense")), "head.norm"), "classifier")
