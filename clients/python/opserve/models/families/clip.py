"""CLIP: a tower for images and a causal one for text, each projected into one space."""

from dataclasses import replace

from ..._graph import Value
from ...text import TextConfig
from .. import pooling
from ..towers import FIRST, ImageTower, TextTower, sizes


class ClipText(TextTower):
    causal = True
    defaults = sizes(512, 8, 1e-5, "quick_gelu")

    def embedding_output(self) -> Value:
        ids, mask, x = self.inputs("length")
        ends = self.graph.cast(mask, "bool") & (ids == self.special_id("eos_token"))
        pooled = pooling.first(self.encoded(x, key_mask=mask), ends)
        return self.product(self.norm(pooled, "final_layer_norm"), "text_projection")

    def described(self, text: TextConfig) -> TextConfig:
        return replace(text, logit_scale=self.logit_scale())


class ClipVision(ImageTower, model_types=["clip_vision_model"]):
    processor_class = "CLIP"
    defaults = sizes(768, 12, 1e-5, "quick_gelu")

    def hidden_states(self, kept: slice | None) -> Value:
        x = self.after_token("embeddings.class_embedding") + self.positions("embeddings.position_embedding.weight", 1)
        return self.encoded(self.norm(x, "pre_layrnorm"), kept)

    def features(self) -> Value:
        return self.hidden_states(None)[:, 1:].mean(1)

    def embedding_output(self) -> Value:
        pooled = self.norm(self.hidden_states(FIRST)[:, 0], "post_layernorm")
        return self.product(pooled, "visual_projection") if self.has("visual_projection.weight") else pooled


class Clip(ClipVision, model_types=["clip"]):
    text_tower = ClipText
