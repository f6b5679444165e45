"""Llama: RMS norms before each block, rotary positions, grouped key heads and a gated feed-forward."""

from functools import cached_property

from ..._graph import Value
from ...errors import Invalid
from ..layers import activation
from ..rope import Rope, read_rope
from ..transformer import Decoder


class Llama(Decoder):
    prefix = "model."
    token_embeddings = "embed_tokens"

    @cached_property
    def head_size(self) -> int:
        return self.config.size("head_dim") if "head_dim" in self.config else super().head_size

    @cached_property
    def rope(self) -> Rope:
        parameters = self.config.section("rope_scaling" if self.config.data.get("rope_scaling") else "rope_parameters")
        return read_rope(self.config, parameters, self.config.number("rope_theta", 10_000, above=1), self.head_size)

    @property
    def max_tokens(self) -> int:
        return self.rope.max_tokens

    def hidden_states(self) -> Value:
        act = activation(self.config, "hidden_act", "silu")
        key_heads = self.config.size("num_key_value_heads", self.heads)
        if self.heads % key_heads:
            raise Invalid(f'"num_key_value_heads" in {self.config.where} must divide its {self.heads} heads')
        self.check_width("layers.0.self_attn.q_proj", 0, self.heads * self.head_size, self.heads_key)
        self.check_width("layers.0.self_attn.k_proj", 0, key_heads * self.head_size, "num_key_value_heads")
        rotate = self.rope.at(self.positions)  # after the checks, which bound its size
        x = self.embedded_tokens()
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

    def takes_bias(self, layer: str) -> bool:
        return layer == "score" or self.config.get("attention_bias" if ".self_attn." in layer else "mlp_bias", False)

    def query_or_key(self, x: Value, stem: str, heads: int) -> Value:
        return self.linear(x, f"{stem}_proj")

    def norm(self, x: Value, layer: str) -> Value:
        return self.rms_norm(x, layer, self.config.number("rms_norm_eps", 1e-6, above=0))

    def token_logits(self, hidden: Value) -> Value:
        return self.classifier(hidden, "score")
