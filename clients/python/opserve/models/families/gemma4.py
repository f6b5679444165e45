"""Gemma 4: Gemma 3 with larger heads in its global layers, and a norm on values.

The small models give each layer an embedding of its own, and their last layers read the keys of earlier ones.
Another has a mixture of experts beside each feed-forward.
"""

import math
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ..._graph import Value
from ...errors import Invalid
from ..experts import experts_from_gguf, mixture, route
from ..rope import Rope, Rotation
from ..settings import Settings
from ..transformer import FULL, SLIDING
from .gemma3 import Gemma3

if TYPE_CHECKING:
    from ..gguf import GgufModel

_GGUF_NAMES = {
    "layers.{}.layer_scalar": "blk.{}.layer_output_scale.weight",
    "layers.{}.router.scale": "blk.{}.ffn_gate_inp.scale",
    "layers.{}.router.per_expert_scale": "blk.{}.ffn_down_exps.scale",
}


class _Heads(NamedTuple):
    size: int
    of_keys: int


class Gemma4(Gemma3, model_types=["gemma4_text", "gemma4", "gemma4_unified_text", "gemma4_unified"], gguf=["gemma4"]):
    defaults: ClassVar = Gemma3.defaults | {
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
    }

    @classmethod
    def read_config(cls, config: Settings) -> Settings:
        if config.required("model_type", str).startswith("gemma4_unified"):  # which has defaults of its own
            own = {"hidden_size_per_layer_input": 0, "sliding_window": 1024, "max_position_embeddings": 262_144}
            config = Settings(own, config.where) | config
        config = super().read_config(config)
        usual = {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
        return config if "rope_parameters" in config else config | Settings({"rope_parameters": usual}, config.where)

    @classmethod
    def check_config(cls, config: Settings) -> None:
        rest = {key: value for key, value in config.data.items() if key != "per_layer_config"}
        if rest.get("use_bidirectional_attention") == "vision":  # text is still read from left to right
            del rest["use_bidirectional_attention"]
        super().check_config(Settings(rest, config.where))

    @cached_property
    def kinds(self) -> list[str]:
        return [*super().kinds[:-1], FULL]

    @cached_property
    def _heads(self) -> list[_Heads]:
        """Each layer's. The published configs say what transformers now saves as `per_layer_config`."""
        config, usual = self.config, _Heads(self.head_size, self.key_heads)
        if "per_layer_config" not in config:
            is_own = config.get("attention_k_eq_v", False)
            count = config.size("num_global_key_value_heads", usual.of_keys) if is_own else usual.of_keys
            return [_Heads(config.size("global_head_dim", 512), count) if x == FULL else usual for x in self.kinds]
        listed, heads = config.section("per_layer_config"), [usual] * self.depth
        for key in listed.data:
            if not key.isdecimal() or len(key) > 9 or int(key) >= self.depth:
                raise Invalid(f"{listed.where} has {listed.quoted(key)}, which is not the number of a layer")
            own = listed.section(key)
            own.expect(**{x: config.data.get(x) for x in own.data.keys() - {"head_dim", "num_key_value_heads"}})
            heads[int(key)] = _Heads(own.size("head_dim", usual.size), own.size("num_key_value_heads", usual.of_keys))
        return heads

    @cached_property
    def rope(self) -> Rope:
        return self.rope_of(FULL, self._heads[-1].size)

    def hidden_states(self) -> Value:
        self._rotations: dict[tuple[str, int], Rotation] = {}
        self._last_keys_and_values: dict[str, tuple[_Heads, Value, Value]] = {}  # of each kind of layer
        x = self.embedded_tokens()
        embeddings = self._layers_embeddings(x)
        for index in range(self.depth):
            layer, x = f"layers.{index}", self.block(x, index)
            if embeddings is not None:
                gated = self.activate(self.product(x, f"{layer}.per_layer_input_gate")) * embeddings[:, :, index]
                added = self.product(gated, f"{layer}.per_layer_projection")
                x += self.norm(added, f"{layer}.post_per_layer_input_norm")
            if self.has(f"{layer}.layer_scalar"):
                x *= self.weight(f"{layer}.layer_scalar", [1])
        return self.norm(x, self.final_norm)

    def _layers_embeddings(self, x: Value) -> Value | None:
        """[batch, length, layers, size]: from a table, and from the token's usual embedding `x`."""
        if not (size := self.config.size("hidden_size_per_layer_input", 0, least=0)):
            return None
        table, projection = "embed_tokens_per_layer", "per_layer_model_projection"
        self.check_width(table, 0, self.vocabulary, "vocab_size")
        self.check_width(table, 1, self.depth * size, "hidden_size_per_layer_input")
        projected = self.product(x, projection) / math.sqrt(self.config.size("hidden_size"))
        normed = self.norm(self.split_heads(projected, self.depth, size), "per_layer_projection_norm")
        looked_up = self.split_heads(self.embedding(self.ids, table), self.depth, size) * math.sqrt(size)
        return (normed + looked_up) * math.sqrt(0.5)

    def mixer(self, x: Value, index: int) -> Value:
        stem, kind, heads = f"layers.{index}.self_attn", self.kinds[index], self._heads[index]

        def projected(part: str, count: int) -> Value:
            self.check_width(f"{stem}.{part}_proj", 0, count * heads.size, "head_dim")
            return self.split_heads(self.linear(x, f"{stem}.{part}_proj"), count, heads.size)

        def rotated(by_head: Value, part: str, count: int) -> Value:
            if (kind, heads.size) not in self._rotations:
                self._rotations[kind, heads.size] = self.rope_of(kind, heads.size).at(self.positions)
            normed = self.join_heads(self.norm(by_head, f"{stem}.{part}_norm"), count, heads.size)
            return self.split_heads(self._rotations[kind, heads.size](normed, count), count, heads.size)

        q = rotated(projected("q", self.heads), "q", self.heads)
        if index < self.depth - self.config.size("num_kv_shared_layers", 0, least=0):
            k = projected("k", heads.of_keys)
            v = k if kind == FULL and self.config.get("attention_k_eq_v", False) else projected("v", heads.of_keys)
            self._last_keys_and_values[kind] = heads, rotated(k, "k", heads.of_keys), self.plain_norm(v)
        if kind not in self._last_keys_and_values or self._last_keys_and_values[kind][0] != heads:
            raise Invalid(f'"num_kv_shared_layers" in {self.config.where} leaves layer {index} no keys of its kind')
        _, k, v = self._last_keys_and_values[kind]
        window = self.window(index)
        attended = self.attend_by_head(q, k, v, reach=window and window - 1, scale=1)
        return self.linear(self.join_heads(attended, size=heads.size), f"{stem}.o_proj")

    def feed_forward(self, x: Value, index: int) -> Value:
        layer, dense = f"layers.{index}", super().feed_forward(x, index)
        if not self.config.get("enable_moe_block", False):
            return dense
        gain = self.weight(f"{layer}.router.scale") / math.sqrt(self.config.size("hidden_size"))
        routing = route(self, self.plain_norm(x) * gain, f"{layer}.router.proj", self.config.size("top_k_experts"))
        scales = self.graph.gather(self.weight(f"{layer}.router.per_expert_scale"), routing.chosen)
        mixed = mixture(
            self,
            self.norm(x, f"{layer}.pre_feedforward_layernorm_2"),
            routing._replace(shares=routing.shares * scales),
            self.activate,
            *(f"{layer}.experts.{part}_proj" for part in ("gate_up", "down")),
        )
        after = f"{layer}.post_feedforward_layernorm"
        return self.norm(dense, f"{after}_1") + self.norm(mixed, f"{after}_2")

    def norm(self, x: Value, layer: str) -> Value:
        return self.rms_norm(x, layer, self.epsilon)

    def plain_norm(self, x: Value) -> Value:
        return self.graph.rms_norm(x, epsilon=self.epsilon)

    @classmethod
    def from_gguf(cls, file: "GgufModel") -> dict[str, Any]:
        config, metadata, tensors = super().from_gguf(file), file.metadata, file.tensors
        depth, kinds = config["num_hidden_layers"], config.get("layer_types", [])
        sizes = {FULL: config["head_dim"], SLIDING: metadata.size("attention.key_length_swa")}
        key_heads = file.for_each_layer("attention.head_count_kv", int, config["num_attention_heads"])
        if not kinds:
            raise Invalid(f"{metadata.quoted('attention.sliding_window_pattern')} must be a list, for Gemma 4")
        shared = metadata.size("attention.shared_kv_layers", 0, least=0)
        for index in range(max(0, depth - shared), depth):  # early checkpoints have these, and no layer reads them
            tensors.pass_over(f"blk.{index}.attn_[kv][._]*")
        tensors.rename(_GGUF_NAMES)
        if metadata.size("expert_count", 0, least=0):
            used = experts_from_gguf(file, "layers.{}.experts")["num_experts_per_tok"]
            config |= {"enable_moe_block": True, "top_k_experts": used}
        file.implied |= dict.fromkeys(["attention.value_length_swa", "rope.dimension_count_swa"], sizes[SLIDING])
        file.implied["expert_feed_forward_length"] = 0
        return config | {
            "per_layer_config": {
                str(index): {"head_dim": sizes[kind], "num_key_value_heads": key_heads[index]}
                for index, kind in enumerate(kinds)
            },
            "rope_parameters": {},
            "num_kv_shared_layers": shared,
            "attention_k_eq_v": f"model.layers.{[*kinds[:-1], FULL].index(FULL)}.self_attn.v_proj.weight"
            not in tensors,
            "hidden_size_per_layer_input": metadata.size("embedding_length_per_layer_input", 0, least=0),
        }
