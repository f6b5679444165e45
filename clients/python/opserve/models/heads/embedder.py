"""A vector for each text."""

from dataclasses import replace

from ..._graph import Value
from ...text import TextConfig
from ..transformer import Transformer
from .head import Head, architecture


class Embedder(Head):
    def add(self, model: Transformer, hidden: Value, text: TextConfig) -> TextConfig:
        modules = self.modules
        modules.transformer.expect(query_expansion=None)
        default_pooling = "lasttoken" if architecture(self.config).endswith("ForCausalLM") else "mean"
        model.graph.output("embedding", modules.truncated(modules.pooled(model, hidden, default_pooling)))
        text = self.with_prompts(model, text, modules.transformer)
        return replace(text, pools_prompt=modules.pools_prompt, normalizes=modules.normalizes)
