"""Qwen3.5: most layers are Gated DeltaNet, whose state has a fixed size. The others are attention with a gate."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ..._graph import Value
from ...errors import Invalid
from ..checkpoint import Weight
from ..transformer import FULL
from .qwen import Qwen3

if TYPE_CHECKING:
    from ..gguf import GgufModel

_LINEAR = "linear_attention"
_GGUF_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_qkv+z": "attn_qkv_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b+a": "ssm_beta_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}


class Qwen35(Qwen3, model_types=["qwen3_5_text", "qwen3_5"], gguf=["qwen35"]):
    rotates_in_part = True
    defaults: ClassVar = {
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    }

    @cached_property
    def listed_kinds(self) -> list[str]:
        return self.layer_types([_LINEAR, FULL])

    def mixer(self, x: Value, index: int) -> Value:
        is_nth = (index + 1) % self.config.size("full_attention_interval", 4) == 0
        if self.listed_kinds[index] == FULL if self.listed_kinds else is_nth:
            return self.gated_attention(x, index)
        return self.delta_net(x, f"layers.{index}.linear_attn")

    def gated_attention(self, x: Value, index: int) -> Value:
        g, layer = self.graph, f"layers.{index}.self_attn"
        self.check_width(f"{layer}.q_proj", 0, 2 * self.heads * self.head_size, self.heads_key)
        self.check_width(f"{layer}.k_proj", 0, self.key_heads * self.head_size, "num_key_value_heads")
        both, k, v = (self.linear(x, f"{layer}.{part}_proj") for part in "qkv")
        q, gate = g.split(self.split_heads(both, size=2 * self.head_size), num_outputs=2, axis=3)
        attended = self.attention(self.join_heads(q), k, v, index)
        return self.linear(attended * self.join_heads(g.sigmoid(gate)), f"{layer}.o_proj")

    def delta_net(self, x: Value, layer: str) -> Value:
        g, size = self.graph, self.config.size
        key_heads, heads = size("linear_num_key_heads"), size("linear_num_value_heads")
        depth, value_depth = size("linear_key_head_dim"), size("linear_value_head_dim")
        if heads % key_heads:
            raise Invalid(f'"linear_num_key_heads" in {self.config.where} must divide its {heads} value heads')
        widths = [key_heads * depth, key_heads * depth, heads * value_depth]
        self.check_width(f"{layer}.conv1d", 0, sum(widths), "linear_num_value_heads")
        mixed, gate = self.projected(x, layer, {"qkv": sum(widths), "z": widths[2]})
        beta, step = self.rates(x, layer, heads)

        self.config.choice("hidden_act", ["silu", "swish"], "silu")
        filters = self.weight(f"{layer}.conv1d.weight", [sum(widths), size("linear_conv_kernel_dim")])
        q, k, v = g.split(g.causal_conv(mixed, filters, mask=self.mask, activation="swish"), split=widths, axis=2)
        q, k = (self.split_heads(y, key_heads, depth) for y in (q, k))
        if self.config.get("value_heads_take_turns", False) and heads > key_heads:
            q, k = (g.concat([y] * (heads // key_heads), axis=2) for y in (q, k))
        decay = g.softplus(step + self.weight(f"{layer}.dt_bias", [heads])) * -g.exp(
            self.weight(f"{layer}.A_log", [heads])
        )
        v = self.split_heads(v, heads, value_depth)
        out = g.gated_delta_rule(q, k, v, decay, g.sigmoid(beta), mask=self.mask, normalize=True)
        normed = self.join_heads(self.rms_norm(out, f"{layer}.norm", self.epsilon), heads, value_depth)
        return self.product(normed * g.swish(gate), f"{layer}.out_proj")

    def projected(self, x: Value, layer: str, widths: dict[str, int]) -> list[Value]:
        """Some GGUF files hold two of a layer's matrices as one."""
        if self.has(f"{(both := f'{layer}.in_proj_' + '+'.join(widths))}.weight"):
            return self.split_linear(x, both, list(widths.values()))
        return [self.product(x, f"{layer}.in_proj_{part}", width) for part, width in widths.items()]

    def rates(self, x: Value, layer: str, heads: int) -> list[Value]:
        """Each head's rates of learning and of forgetting. Their matrices are too narrow to be fast by themselves."""
        names = [f"{layer}.in_proj_{part}.weight" for part in "ba"]
        if not all(self.has(name) and not self._stored(name).block_format for name in names):
            return self.projected(x, layer, {"b": heads, "a": heads})
        both = self.graph.concat([self.weight(name, [heads, -1]) for name in names], axis=0)
        return self.graph.split(self.graph.matmul(x, both, transpose_b=True), num_outputs=2, axis=2)

    def window(self, layer: int) -> None:
        return None

    def norm(self, x: Value, layer: str) -> Value:
        return self.offset_rms_norm(x, layer, self.epsilon)

    @classmethod
    def from_gguf(cls, file: "GgufModel") -> dict[str, Any]:
        config, size, tensors = super().from_gguf(file), file.metadata.size, file.tensors
        file.harmless.append("rope.dimension_sections")  # they differ only for an image's positions
        blocks = config["num_hidden_layers"]
        depth = blocks - size("nextn_predict_layers", 0, least=0)
        for index in range(max(depth, 0), blocks):  # layers that draft tokens
            tensors.pass_over(f"blk.{index}.*")
        tensors.rename({f"layers.{{}}.{own}": f"blk.{{}}.{name}" for own, name in _GGUF_NAMES.items()})
        tensors.rewrite("blk.*.ssm_a", _logarithm_of_rates)
        if (listed := "attention.recurrent_layers") in file.metadata:
            config["layer_types"] = [_LINEAR if x else FULL for x in file.for_each_layer(listed, bool, True)[:depth]]
        return config | {
            "num_hidden_layers": depth,
            "full_attention_interval": size("full_attention_interval", 4),
            "linear_num_key_heads": size("ssm.group_count"),
            "linear_num_value_heads": size("ssm.time_step_rank"),
            "linear_key_head_dim": size("ssm.state_size"),
            "linear_value_head_dim": size("ssm.inner_size") // size("ssm.time_step_rank"),
            "linear_conv_kernel_dim": size("ssm.conv_kernel"),
            # Value head h has key head h modulo their count, where a checkpoint has neighbours share one.
            "value_heads_take_turns": True,
        }


def _logarithm_of_rates(name: str, weight: Weight) -> Weight:
    if weight.block_format or not (weight.data <= 0).all():
        raise Invalid(f"the tensor {name} must hold floats that are not above zero")
    with np.errstate(divide="ignore"):
        return weight._replace(data=np.log(-weight.data.astype(np.float32)))
