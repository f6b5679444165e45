"""DeBERTa-v2 and v3: BERT whose attention also scores each query and each key against the distance between them."""

from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from ... import wire
from ..._graph import Value
from ...errors import Invalid
from ..layers import activation
from ..settings import Settings, unsupported
from .bert import Bert


class Deberta(Bert, model_types=["deberta-v2"]):
    prefix = "deberta."
    defaults: ClassVar[dict[str, Any]] = {"layer_norm_eps": 1e-7, "max_position_embeddings": 512}

    @classmethod
    def check_config(cls, config: Settings) -> None:
        super().check_config(config)
        width = config.size("hidden_size")
        config.expect(conv_kernel_size=0, embedding_size=width)
        config.expect(attention_head_size=width // config.size("num_attention_heads"))
        if not config.get("relative_attention", False) or _words(config, "pos_att_type") != {"c2p", "p2c"}:
            raise unsupported(f'A DeBERTa that lacks "relative_attention" by both c2p and p2c (in {config.where})')

    def embeddings(self) -> Value:
        if self.mask is not self.graph["attention_mask"]:  # transformers has such a token attend to all alike
            raise unsupported("A DeBERTa that expands queries with tokens that it does not attend to")
        x = self.embedded_tokens()
        if self.config.get("position_biased_input", True):
            x += self.position_embeddings()
        return x + self.token_types() if self.config.size("type_vocab_size", 0, least=0) else x

    def attention_block(self, x: Value, block: str) -> Value:
        g, scale = self.graph, (3 * self.head_size) ** -0.5
        q, k, v = (self.linear(x, f"{block}.self.{part}_proj") for part in ("query", "key", "value"))

        def table(part: str) -> Value:
            own = "" if self.config.get("share_att_key", False) else "pos_"
            by_bucket = self.linear(self._bucket_embeddings, f"{block}.self.{own}{part}_proj") * scale
            return g.transpose(g.reshape(g.gather(by_bucket, self._buckets), [0, self.heads, -1]), perm=[1, 0, 2])

        bias = g.distance_bias(self.split_heads(q), self.split_heads(k), table("key"), table("query"), layout="bthd")
        attended = self.attend(q, k, v, bias=bias, scale=scale)
        return self.norm(self.linear(attended, f"{block}.output.dense") + x, f"{block}.output.LayerNorm")

    @cached_property
    def _bucket_embeddings(self) -> Value:
        table = self.weight("encoder.rel_embeddings.weight")
        return self.norm(table, "encoder.LayerNorm") if "layer_norm" in _words(self.config, "norm_rel_ebd") else table

    @cached_property
    def _buckets(self) -> Value:
        """For a key at each distance after its query: one for each near key, then ever wider ones."""
        farthest = max(self.config.get("max_relative_positions", -1), 0) or self.max_tokens
        stated = max(self.config.get("position_buckets", -1), 0)
        side, near = stated or farthest, stated // 2
        self.check_width("encoder.rel_embeddings", 0, 2 * side, "position_buckets")
        if stated and not 1 < near < farthest - 1:
            raise Invalid(f'"position_buckets" in {self.config.where} must be from 4 to twice the farthest distance')
        reach = min(self.max_tokens - 1, 2 * farthest if stated else side)  # by which the last bucket has begun
        before = np.arange(reach, -reach - 1, -1)
        buckets = _widening(before, near, farthest) if stated else before
        return self.graph.constant("distance_buckets", (buckets + side).clip(0, 2 * side - 1))

    def sequence_logits(self, hidden: Value) -> Value:
        act = activation(self.config, "pooler_hidden_act", "gelu")
        return self.classifier(act(self.linear(hidden[:, 0], "pooler.dense")), "classifier")


def _widening(distances: wire.Array, near: int, farthest: int) -> wire.Array:
    """In float32, as in training, since rounding decides the bucket of a distance at an edge."""

    def log(x: Any) -> Any:
        return np.log(np.float32(x), dtype=np.float64).astype(np.float32)

    far = np.ceil(log(abs(distances).clip(near) / near) / log((farthest - 1) / near) * np.float32(near - 1)) + near
    return np.where(abs(distances) <= near, distances, np.sign(distances) * far.astype(np.int64))


def _words(config: Settings, key: str) -> set[str]:
    """A list, or one text with bars between its items."""
    return {word.strip() for item in config.items(key, str) for word in item.lower().split("|")}
