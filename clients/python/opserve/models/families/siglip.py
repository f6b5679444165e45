"""SigLIP: like CLIP, but it pools an image by attention, fills every text to one length, and scores each pair alone."""

from dataclasses import replace

from ..._graph import Value
from ...text import TextConfig
from ..towers import LAST, ImageTower, TextTower, sizes

_DEFAULTS = sizes(768, 12, 1e-6, "gelu_pytorch_tanh")


class SiglipText(TextTower):
    defaults = _DEFAULTS

    def embedding_output(self) -> Value:
        _, mask, x = self.inputs(self.max_tokens)
        last = self.encoded(x, LAST, None if self._attends_filler else mask == 1)[:, 0]
        return self.linear(self.norm(last, "final_layer_norm"), "head")

    def described(self, text: TextConfig) -> TextConfig:
        self.files.config.expect(padding_side="right")
        filled = replace(
            text, fills_up=True, filler_id=self.special_id("pad_token"), attends_filler=self._attends_filler
        )
        return replace(filled, scores="sigmoid", logit_scale=self.logit_scale(), logit_bias=self.number("logit_bias"))

    @property
    def _attends_filler(self) -> bool:
        """The published models were trained so, and their tokenizers give no mask."""
        return "attention_mask" not in (self.files.config.items("model_input_names", str) or ["attention_mask"])


class SiglipVision(ImageTower, model_types=["siglip_vision_model"]):
    processor_class = "Siglip"
    defaults = _DEFAULTS

    def hidden_states(self) -> Value:
        x = self.patches() + self.positions("embeddings.position_embedding.weight", extra=0)
        return self.norm(self.encoded(x), "post_layernorm")

    def features(self) -> Value:
        return self.hidden_states().mean(1)

    def embedding_output(self) -> Value:
        self.config.expect(vision_use_head=True)
        g, hidden = self.graph, self.hidden_states()
        weights, biases = (
            g.split(self.weight(f"head.attention.in_proj_{x}"), num_outputs=3) for x in ("weight", "bias")
        )
        q, k, v = (
            g.matmul(x, weight, transpose_b=True) + bias
            for x, weight, bias in zip(
                (self.for_each_image("head.probe"), hidden, hidden), weights, biases, strict=True
            )
        )
        pooled = self.linear(self.attend(q, k, v), "head.attention.out_proj")[:, 0]
        return pooled + self.feed_forward(self.norm(pooled, "head.layernorm"), "head")


class Siglip(SiglipVision, model_types=["siglip"]):
    text_tower = SiglipText
