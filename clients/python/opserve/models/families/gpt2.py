"""GPT-2: learned positions, and a layer norm before each block."""

from typing import TYPE_CHECKING, Any

from ..._graph import Value
from ..layers import activation
from ..transformer import Decoder

if TYPE_CHECKING:
    from ..gguf import GgufModel


class Gpt2(Decoder, model_types=["gpt2"], gguf=["gpt2"]):
    prefix = "transformer."
    width_key, heads_key, depth_key, positions_key = "n_embd", "n_head", "n_layer", "n_positions"
    token_embeddings = "wte"
    tied_by_default = True

    def hidden_states(self) -> Value:
        act = activation(self.config, "activation_function", "gelu_new")
        scale = self.head_size**-0.5 if self.config.get("scale_attn_weights", True) else 1.0
        fades = self.config.get("scale_attn_by_inverse_layer_idx", False)
        x = self.embedded_tokens() + self.position_embeddings("wpe")
        for index in range(self.depth):
            layer = f"h.{index}"
            projected = self.inputs_first_linear(self.norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn")
            q, k, v = self.graph.split(projected, axis=-1, num_outputs=3)
            attended = self.attend(q, k, v, scale=scale / (index + 1) if fades else scale)
            x += self.inputs_first_linear(attended, f"{layer}.attn.c_proj")
            inner = act(self.inputs_first_linear(self.norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc"))
            x += self.inputs_first_linear(inner, f"{layer}.mlp.c_proj")
        return self.norm(x, "ln_f")

    def norm(self, x: Value, layer: str) -> Value:
        return self.layer_norm(x, layer, self.config.number("layer_norm_epsilon", 1e-5, above=0))

    @classmethod
    def from_gguf(cls, file: "GgufModel") -> dict[str, Any]:
        epsilon = file.metadata.number("attention.layer_norm_epsilon", above=0)
        return super().from_gguf(file) | {"layer_norm_epsilon": epsilon}
