"""GTE, from v1.5 on: BERT with rotary positions and a gated feed-forward."""

from functools import cached_property
from typing import Any, ClassVar

from ..._graph import Value
from ..layers import activation
from ..rope import Rope, read_rope
from ..settings import Settings
from .bert import Bert


class Gte(Bert, model_types=["gte", "new"]):
    """transformers reads its layers under the names that its authors gave them, and under its own."""

    prefix, other_prefixes = "gte.", ("new.",)
    replaces_own_code = True
    defaults: ClassVar[dict[str, Any]] = {"hidden_act": "gelu", "type_vocab_size": 1}
    authors_names: ClassVar[dict[str, str]] = {
        "layers.": "encoder.layer.",
        "self_attn": "attention",
        "q_k_v": "qkv",
        "post_attention_layernorm": "attn_ln",
        "post_mlp_layernorm": "mlp_ln",
    }

    @classmethod
    def read_config(cls, config: Settings) -> Settings:
        theta = 10_000 if config.get("model_type", "") == "new" else 160_000
        return super().read_config(Settings({"rope_theta": theta}, config.where) | config)

    @classmethod
    def check_config(cls, config: Settings) -> None:
        super().check_config(config)
        config.expect(position_embedding_type="rope", layer_norm_type="layer_norm", logn_attention_scale=False)

    @cached_property
    def rope(self) -> Rope:
        theta = self.config.number("rope_theta", above=1)
        parameters = self.config.section("rope_scaling" if self.config.data.get("rope_scaling") else "rope_parameters")
        if parameters.get("type", "") == "ntk":  # a larger base, and then all frequencies a little slower
            parameters.expect(mixed_b=None)
            factor = parameters.number("factor", least=1)
            linear = {"type": "linear", "factor": factor ** (2 / self.head_size)}
            theta, parameters = theta * factor, Settings(linear, parameters.where)
        return read_rope(self.config, parameters, theta, self.head_size)

    def hidden_states(self) -> Value:
        act, x = activation(self.config, "hidden_act", "gelu"), self.embedded_tokens()
        if types := self.config.size("type_vocab_size", least=0):
            x += self.token_types() if types > 1 else self.first_token_type()
        x, rotate = self.norm(x, self.named("embeddings.LayerNorm")), self.rope.at(self.positions[None])
        for index in range(self.depth):
            layer = f"layers.{index}"
            q, k, v = self.parts(x, f"{layer}.self_attn", "q", "k", "v")
            attended = self.attend(rotate(q, self.heads), rotate(k, self.heads), v)
            x += self.linear(attended, self.named(f"{layer}.self_attn.o_proj"))
            x = self.norm(x, self.named(f"{layer}.post_attention_layernorm"))
            up, gate = self.parts(x, f"{layer}.mlp", "up", "gate")
            x += self.linear(act(gate) * up, self.named(f"{layer}.mlp.down_proj"))
            x = self.norm(x, self.named(f"{layer}.post_mlp_layernorm"))
        return x

    def parts(self, x: Value, block: str, *names: str) -> list[Value]:
        """Projections of one input, which the authors may store as one."""
        joined = self.named(f"{block}.{'_'.join(names)}_proj")
        apart = [f"{block}.{name}_proj" for name in names]
        if self.has(f"{joined}.weight"):
            return self.split_linear(x, joined, len(names), apart)
        return [self.linear(x, self.named(layer)) for layer in apart]

    def named(self, layer: str) -> str:
        """As this checkpoint has it, or as an adapter does that was trained under transformers' names."""
        theirs = layer
        for ours, own in self.authors_names.items():
            theirs = theirs.replace(ours, own)
        if self.has(f"{layer}.weight.lora_A"):
            for part in "weight", "bias":
                self.tie(f"{layer}.{part}", f"{theirs}.{part}")
            return layer
        return theirs if self.has(f"{theirs}.weight") else layer
