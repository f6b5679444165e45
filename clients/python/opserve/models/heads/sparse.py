"""A vector for each text that is mostly zeros: SPLADE's weights of words, or the latents of a sparse autoencoder."""

import json
from dataclasses import replace
from typing import Any

from tokenizers import Tokenizer

from ..._graph import Value
from ...text import TextConfig
from .. import pooling
from ..modules import Module
from ..settings import Settings, unsupported
from ..tokenizer import TokenizerFiles
from ..transformer import Transformer
from .head import Head
from .masked_words import word_logits

_EPSILON = 1e-5  # the autoencoder's, which it adds to the standard deviation


class SparseEmbedder(Head):
    def add(self, model: Transformer, hidden: Value, text: TextConfig) -> TextConfig:
        modules = self.modules
        modules.transformer.expect(query_expansion=None)
        text = self.with_prompts(model, text, modules.transformer)
        most = modules.config.size("max_active_dims") if "max_active_dims" in modules.config else None
        if autoencoder := modules.last("SparseAutoEncoder"):
            most = most or autoencoder.config.size("k", 8)
            vectors = self._latents(modules.pooled(model, hidden, "mean"), autoencoder, most)
            text = replace(text, pools_prompt=modules.pools_prompt)
        else:
            module = modules.last("SpladePooling")
            config = module.config if module else Settings({}, "SpladePooling")
            is_summed = config.choice("pooling_strategy", ["max", "sum"], "max") == "sum"
            vectors, text = (
                _splade(model, hidden, config, is_summed),
                replace(text, joins="sum" if is_summed else "max"),
            )
        model.graph.output("embedding", vectors)
        if table := modules.query_table:
            text = self._with_query_table(model, table, text)
        return replace(text, max_values=most)

    def _latents(self, x: Value, module: Module, count: int) -> Value:
        g, layers = x.graph, module.layers(x.graph)
        if module.config.get("normalize", False):
            x -= g.reduce_mean(x, [1])
            x /= g.sqrt(g.reduce_sum_square(x, [1]) / (layers.rows("pre_bias") - 1)) + _EPSILON
        encoder = "encoder" if layers.has("encoder.weight") else "decoder.linear"  # the two are tied
        latents = layers.product(x - layers.weight("pre_bias"), encoder) + layers.weight("latent_bias")
        largest, _ = g.top_k(latents, k=min(count, layers.rows("latent_bias")))
        return g.where(latents < largest[:, -1:], 0.0, g.relu(latents))

    def _with_query_table(self, model: Transformer, table: Module, text: TextConfig) -> TextConfig:
        """A query does not pass through the model: each of its tokens has a fixed weight."""
        table.config.expect(path=None)
        files = TokenizerFiles(self.folder, table.directory, self.config)
        if _spelling(files.read(lower_case=False)[0]) != _spelling(self.tokenizer):
            raise unsupported(f"A tokenizer for queries (in {table.directory}) that differs from that for documents")
        model.graph.output("query_weights", model.graph.gather(table.layers(model.graph).weight("weight"), model.ids))
        return replace(text, max_query_tokens=min(files.max_tokens(model.max_tokens), model.max_tokens))


def _splade(model: Transformer, hidden: Value, config: Settings, is_summed: bool) -> Value:
    g, real = model.graph, model.graph.cast(model.mask, "bool")
    is_damped_twice = config.choice("activation_function", ["relu", "log1p_relu"], "relu") == "log1p_relu"

    def damped(logits: Value) -> Value:
        weights = g.log(g.relu(logits) + 1)
        return g.log(weights + 1) if is_damped_twice else weights

    parts = word_logits(model, hidden)
    if is_summed:
        return g.concat([pooling.total(damped(part), real) for part in parts], axis=1)
    # Damping keeps the order of the logits, so only the largest need it.
    return damped(g.concat([pooling.maximum(part, real) for part in parts], axis=1))


def _spelling(tokenizer: Tokenizer) -> list[Any]:
    form = json.loads(tokenizer.to_str())
    return [form[part] for part in ("normalizer", "pre_tokenizer", "model")]
