"""MPNet: RoBERTa with no token types, whose attention adds a learned bias for the distance between two tokens."""

from functools import cached_property

import numpy as np

from ... import wire
from ..._graph import Value
from .roberta import Roberta

# transformers uses these whatever the config says.
_BUCKETS, _FARTHEST = 32, 128


class MpNet(Roberta, model_types=["mpnet"]):
    prefix = "mpnet."
    pad_id = 1

    def embeddings(self) -> Value:
        return self.embedded_tokens() + self.position_embeddings()

    def attention_block(self, x: Value, block: str) -> Value:
        attended = self.attend(*(self.linear(x, f"{block}.attn.{part}") for part in "qkv"), bias=self._distance_bias)
        return self.norm(self.linear(attended, f"{block}.attn.o") + x, f"{block}.LayerNorm")

    @cached_property
    def _distance_bias(self) -> Value:
        """[heads, length, length], for every row and layer."""
        g = self.graph
        self.config.size("relative_attention_num_buckets", _BUCKETS, least=_BUCKETS)
        by_distance = g.gather(self.weight("encoder.relative_attention_bias.weight", [-1, self.heads]), _buckets()).T
        places = g.range("length")
        return g.gather(by_distance, g.clip(places - places[:, None], -_FARTHEST, _FARTHEST) + _FARTHEST, axis=1)


def _buckets() -> wire.Array:
    """For a key at each distance after its query. Each side has half: one for each near key, then ever wider ones."""
    after = np.arange(-_FARTHEST, _FARTHEST + 1)
    distance, side, near = abs(after), _BUCKETS // 2, _BUCKETS // 4
    far = near + np.log2(distance.clip(near) / near) / np.log2(_FARTHEST / near) * (side - near)
    buckets = np.where(distance < near, distance, far.astype(np.int64).clip(max=side - 1))
    return np.where(after > 0, buckets + side, buckets)
