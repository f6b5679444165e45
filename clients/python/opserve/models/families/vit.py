"""ViT: a learned token before the patches, whose last state stands for the image."""

from ..._graph import Value
from ..layers import activation
from ..towers import FIRST, ImageTower, sizes


class Vit(ImageTower, model_types=["vit"]):
    prefix, processor_class = "vit.", "ViT"
    defaults = sizes(768, 12, 1e-12, "gelu")
    patch_layer, layers_name = "embeddings.patch_embeddings.projection", "encoder.layer"
    norms, dense = ("layernorm_before", "layernorm_after"), ("intermediate.dense", "output.dense")
    projections = (*(f"attention.attention.{part}" for part in ("query", "key", "value")), "attention.output.dense")

    def hidden_states(self, kept: slice | None) -> Value:
        x = self.after_token("embeddings.cls_token") + self.position_embeddings("embeddings.position_embeddings")
        return self.norm(self.encoded(x, kept), "layernorm")

    def position_embeddings(self, name: str) -> Value:
        return self.positions(name, extra=1)

    def takes_bias(self, layer: str) -> bool:
        return ".attention.attention." not in layer or self.config.get("qkv_bias", True)

    def features(self) -> Value:
        return self.hidden_states(FIRST)[:, 0]

    def embedding_output(self) -> Value:
        """A classifier's checkpoint has no pooler."""
        first = self.hidden_states(FIRST)[:, 0]
        if not self.has("pooler.dense.weight"):
            return first
        return activation(self.config, "pooler_act", "tanh")(self.linear(first, "pooler.dense"))
