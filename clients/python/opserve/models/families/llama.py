"""Llama: RMS norms before each block, rotary positions, grouped key heads and a gated feed-forward."""

from functools import cached_property

from ..._graph import Value
from ..layers import activation
from ..rope import Rope, read_rope
from ..transformer import Decoder


class Llama(Decoder):
    prefix = "model."
    token_embeddings = "embed_tokens"

    @cached_property
    def rope(self) -> Rope:
        parameters = self.config.section("rope_scaling" if self.config.data.get("rope_scaling") else "rope_parameters")
        return read_rope(self.config, parameters, self.config.get("rope_theta", 10_000.0), self.head_size)

    @property
    def max_tokens(self) -> int:
        return self.rope.max_tokens

    def hidden_states(self) -> Value:
        act, rotate = activation(self.config, "hidden_act", "silu"), self.rope.at(self.positions)
        key_heads = self.config.size("num_key_value_heads", self.heads)
        x = self.embedding(self.ids, self.token_embeddings)
        for index in range(self.depth):
            layer, window = f"layers.{index}", self.window(index)
            normed = self.norm(x, f"{layer}.input_layernorm")
            q = rotate(self.query_or_key(normed, f"{layer}.self_attn.q", self.heads), self.heads)
            k = rotate(self.query_or_key(normed, f"{layer}.self_attn.k", key_heads), key_heads)
            v = self.linear(normed, f"{layer}.self_attn.v_proj")
            attended = self.attend(q, k, v, key_heads=key_heads, reach=window and window - 1)
            x += self.linear(attended, f"{layer}.self_attn.o_proj")
            normed = self.norm(x, f"{layer}.post_attention_layernorm")
            inner = act(self.linear(normed, f"{layer}.mlp.gate_proj")) * self.linear(normed, f"{layer}.mlp.up_proj")
            x += self.linear(inner, f"{layer}.mlp.down_proj")
        return self.norm(x, "norm")

    def window(self, layer: int) -> int | None:
        """How many tokens each one sees in this layer, itself included, unless that is all before it."""
        return None

    def query_or_key(self, x: Value, stem: str, heads: int) -> Value:
        return self.linear(x, f"{stem}_proj")

    def norm(self, x: Value, layer: str) -> Value:
        return self.rms_norm(x, layer, self.config.get("rms_norm_eps", 1e-6))

    def token_logits(self, hidden: Value) -> Value:
        return self.classifier(hidden, "score")
