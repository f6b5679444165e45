"""Llama: RMS norms before each block, rotary positions, grouped key heads and a gated feed-forward."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..._graph import Value
from ...errors import Invalid
from ..layers import Activation, activation
from ..rope import Rope, Rotation, read_rope
from ..transformer import Decoder

if TYPE_CHECKING:
    from ..gguf import GgufModel


class Llama(Decoder, model_types=["llama"]):
    """Most decoders differ from it in a few methods. Those that take an `index` may answer layer by layer."""

    prefix = "model."
    token_embeddings = "embed_tokens"
    final_norm = "norm"

    @cached_property
    def head_size(self) -> int:
        return self.config.size("head_dim") if "head_dim" in self.config else super().head_size

    @cached_property
    def key_heads(self) -> int:
        if self.heads % (count := self.config.size("num_key_value_heads", self.heads)):
            raise Invalid(f'"num_key_value_heads" in {self.config.where} must divide its {self.heads} heads')
        return count

    @cached_property
    def rope(self) -> Rope:
        parameters = self.config.section("rope_scaling" if self.config.data.get("rope_scaling") else "rope_parameters")
        theta = self.config.number("rope_theta", 10_000, above=1)
        return read_rope(self.config, parameters, theta, self.head_size, self.rotates_in_part)

    @cached_property
    def rotation(self) -> Rotation:
        return self.rope.at(self.positions)

    @cached_property
    def activate(self) -> Activation:
        return activation(self.config, "hidden_act", "silu")

    @property
    def max_tokens(self) -> int:
        return self.rope.max_tokens

    def hidden_states(self) -> Value:
        x = self.embedded_tokens()
        for index in range(self.depth):
            x = self.block(x, index)
        return self.norm(x, self.final_norm)

    def block(self, x: Value, index: int) -> Value:
        x += self.mixer(self.norm(x, f"layers.{index}.input_layernorm"), index)
        return x + self.feed_forward(self.norm(x, f"layers.{index}.post_attention_layernorm"), index)

    def mixer(self, x: Value, index: int) -> Value:
        """What a token takes from the other tokens."""
        q, k, v = self.projections(x, index)
        return self.linear(self.attention(q, k, v, index), f"layers.{index}.self_attn.o_proj")

    def projections(self, x: Value, index: int) -> list[Value]:
        """The queries, keys and values, each with its heads side by side."""
        q, k, v = (f"layers.{index}.self_attn.{part}_proj" for part in "qkv")
        # These bound the size of the rotation too.
        self.check_width(q, 0, self.heads * self.head_size, self.heads_key)
        self.check_width(k, 0, self.key_heads * self.head_size, "num_key_value_heads")
        return [self.linear(x, layer) for layer in (q, k, v)]

    def attention(self, q: Value, k: Value, v: Value, index: int) -> Value:
        q = self.rotated(self.query_or_key(q, f"layers.{index}.self_attn.q", self.heads), self.heads, index)
        k = self.rotated(self.query_or_key(k, f"layers.{index}.self_attn.k", self.key_heads), self.key_heads, index)
        window = self.window(index)
        return self.attend(q, k, v, key_heads=self.key_heads, reach=window and window - 1, scale=self.attention_scale)

    def query_or_key(self, x: Value, stem: str, heads: int) -> Value:
        """Between its projection and its rotation."""
        return x

    def normed_heads(self, x: Value, layer: str, heads: int) -> Value:
        return self.join_heads(self.norm(self.split_heads(x, heads), layer), heads)

    def rotated(self, x: Value, heads: int, index: int) -> Value:
        return self.rotation(x, heads)

    def window(self, layer: int) -> int | None:
        """How many tokens each one sees in this layer, itself included, unless that is all before it."""
        return None

    @property
    def attention_scale(self) -> float | None:
        """Of the scores, if that is not the usual one."""
        return None

    def feed_forward(self, x: Value, index: int) -> Value:
        return self.gated(x, *(f"layers.{index}.mlp.{part}_proj" for part in ("gate", "up", "down")))

    def gated(self, x: Value, gate: str, up: str, down: str) -> Value:
        return self.linear(self.activate(self.linear(x, gate)) * self.linear(x, up), down)

    def takes_bias(self, layer: str) -> bool:
        return layer == "score" or self.config.get("attention_bias" if ".self_attn." in layer else "mlp_bias", False)

    def norm(self, x: Value, layer: str) -> Value:
        return self.rms_norm(x, layer, self.epsilon)

    @property
    def epsilon(self) -> float:
        return self.config.number("rms_norm_eps", 1e-6, above=0)

    def token_logits(self, hidden: Value) -> Value:
        return self.classifier(hidden, "score")

    @classmethod
    def from_gguf(cls, file: "GgufModel") -> dict[str, Any]:
        config, metadata = super().from_gguf(file), file.metadata
        heads = config["num_attention_heads"]
        head_size = metadata.size("attention.key_length", config["hidden_size"] // heads)
        if cls.rotates_in_part:  # the half keeps a rounding error from costing a feature
            turned = metadata.size("rope.dimension_count", head_size) + 0.5
            config["partial_rotary_factor"] = min(1, turned / head_size)
        return config | {
            "head_dim": head_size,
            "num_key_value_heads": max(file.for_each_layer("attention.head_count_kv", int, heads)),
            "rms_norm_eps": metadata.number("attention.layer_norm_rms_epsilon", above=0),
            "rope_theta": metadata.number("rope.freq_base", 10_000, above=1),
            "rope_scaling": file.rope_scaling(),
        }
