"""DINOv2: a ViT that scales what each block adds, and stretches its table of positions to the image."""

from math import isqrt

from ..._graph import Value
from ...errors import Invalid
from ..towers import sizes
from .vit import Vit


class Dinov2(Vit, model_types=["dinov2"]):
    prefix, processor_class = "dinov2.", "Bit"
    defaults = sizes(768, 12, 1e-6, "gelu")
    norms, dense = ("norm1", "norm2"), ("mlp.fc1", "mlp.fc2")

    def position_embeddings(self, name: str) -> Value:
        g, shape = self.graph, self.shape(name)
        side = isqrt(shape[1] - 1) if len(shape) == 3 and shape[1] else 0
        if not side or shape != (1, 1 + side * side, self.width):
            raise Invalid(f"{name} is {list(shape)}, which is not one token and a square of patches")
        table = self.weight(name, shape)
        if self.grid == (side, side):
            return table
        square = g.reshape(table[:, 1:], [side, side, self.width])
        stretched = g.resize(square, list(self.grid), axes=[0, 1], mode="cubic")
        return g.concat([table[:, :1], g.reshape(stretched, [1, self.patch_count, self.width])], axis=1)

    def feed_forward(self, x: Value, layer: str) -> Value:
        if not self.config.get("use_swiglu_ffn", False):
            return super().feed_forward(x, layer)
        gate, up = self.split_linear(x, f"{layer}.mlp.weights_in", 2)
        return self.block_output(self.graph.swish(gate) * up, f"{layer}.mlp.weights_out")

    def block_output(self, x: Value, layer: str) -> Value:
        whole, is_attention, _ = layer.partition(".attention.")
        scale = f"{whole}.layer_scale1" if is_attention else f"{layer.partition('.mlp.')[0]}.layer_scale2"
        return self.linear(x, layer) * self.weight(f"{scale}.lambda1")

    def features(self) -> Value:
        hidden = self.hidden_states(None)
        return self.graph.concat([hidden[:, 0], hidden[:, 1:].mean(1)], axis=1)
