"""Gemma 3: a norm after each block too, and layers that mostly see a window, with a RoPE base of their own."""

import math
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from ..._graph import Value
from ..layers import Activation, activation
from ..rope import Rope, Rotation, read_rope
from ..transformer import FULL, SLIDING
from .llama import Llama

if TYPE_CHECKING:
    from ..gguf import GgufModel

_THETAS = {FULL: ("rope_theta", 1e6), SLIDING: ("rope_local_base_freq", 1e4)}
_LAYERS_OF_27B = 62


class Gemma3(Llama, model_types=["gemma3_text", "gemma3"], gguf=["gemma3"]):
    tied_by_default = True
    defaults: ClassVar = {  # which the configs of published models lean on
        "hidden_size": 2304,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
    }

    @cached_property
    def kinds(self) -> list[str]:
        """Of each layer's attention."""
        self.shape(f"layers.{self.depth - 1}.input_layernorm.weight")  # which bounds the list
        period = self.config.size("sliding_window_pattern", 6)
        return self.layer_types() or [SLIDING if (index + 1) % period else FULL for index in range(self.depth)]

    @cached_property
    def rope(self) -> Rope:
        return self.rope_of(FULL, self.head_size)

    def rope_of(self, kind: str, head_size: int) -> Rope:
        parameters = self.config.section("rope_parameters").section(kind)
        if kind == FULL:
            parameters |= self.config.section("rope_scaling")
        return read_rope(self.config, parameters, self.config.number(*_THETAS[kind], above=1), head_size)

    @cached_property
    def sliding_rotation(self) -> Rotation:
        return self.rope_of(SLIDING, self.head_size).at(self.positions)

    @cached_property
    def activate(self) -> Activation:
        return activation(self.config, "hidden_activation", "gelu_pytorch_tanh")

    def embedded_tokens(self) -> Value:
        return super().embedded_tokens() * math.sqrt(self.config.size("hidden_size"))

    def block(self, x: Value, index: int) -> Value:
        layer = f"layers.{index}"
        x += self.norm(self.mixer(self.norm(x, f"{layer}.input_layernorm"), index), f"{layer}.post_attention_layernorm")
        return x + self.norm(self.feed_forward(x, index), f"{layer}.post_feedforward_layernorm")

    def query_or_key(self, x: Value, stem: str, heads: int) -> Value:
        return self.normed_heads(x, f"{stem}_norm", heads)

    def rotated(self, x: Value, heads: int, index: int) -> Value:
        return (self.rotation if self.kinds[index] == FULL else self.sliding_rotation)(x, heads)

    def window(self, layer: int) -> int | None:
        return None if self.kinds[layer] == FULL else self.config.size("sliding_window")

    @property
    def attention_scale(self) -> float:
        self.config.expect(attn_logit_softcapping=None)
        return 1 / math.sqrt(self.config.number("query_pre_attn_scalar", 256, above=0))

    def feed_forward(self, x: Value, index: int) -> Value:
        return super().feed_forward(self.norm(x, f"layers.{index}.pre_feedforward_layernorm"), index)

    def takes_bias(self, layer: str) -> bool:
        return ".self_attn." in layer and super().takes_bias(layer)

    def norm(self, x: Value, layer: str) -> Value:
        return self.offset_rms_norm(x, layer, self.epsilon)

    def adjusted(self, logits: Value) -> Value:
        if "final_logit_softcapping" not in self.config:
            return logits
        cap = self.config.number("final_logit_softcapping", above=0)
        return self.graph.tanh(logits / cap) * cap

    @classmethod
    def from_gguf(cls, file: "GgufModel") -> dict[str, Any]:
        config, metadata = super().from_gguf(file), file.metadata
        window = metadata.size("attention.sliding_window", 0, least=0)
        if isinstance(metadata.data.get(pattern := "attention.sliding_window_pattern"), list):
            config["layer_types"] = [SLIDING if x else FULL for x in file.for_each_layer(pattern, bool, True)]
        else:
            config["sliding_window_pattern"] = metadata.size(pattern, 6) if window else 1
        # A file does not say how scores are scaled, and one published model differs from the rest.
        is_27b = config["num_hidden_layers"] == _LAYERS_OF_27B
        scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
        return config | {
            "sliding_window": window,
            "rope_local_base_freq": metadata.number("rope.freq_base_swa", 10_000, above=1),
            "query_pre_attn_scalar": scalar,
            "final_logit_softcapping": metadata.number("final_logit_softcapping", 0, least=0) or None,
        }
