"""Whisper: an encoder of log-mel spectrograms, and a decoder that attends to it."""

import math
from typing import Any, ClassVar

import numpy as np

from ..._graph import Graph, Value
from ...errors import Invalid
from ..checkpoint import Checkpoint
from ..layers import activation
from ..settings import Settings
from ..transformer import Decoder

FRAMES = 3000  # of a spectrogram of 30 seconds. The encoder has a position for every two.
_EPSILON = 1e-5


class Whisper(Decoder, model_types=["whisper"]):
    prefix = "model."
    width_key, heads_key = "d_model", "decoder_attention_heads"
    depth_key, positions_key = "decoder_layers", "max_target_positions"
    token_embeddings = "decoder.embed_tokens"
    head = "proj_out"
    tied_by_default = True
    defaults: ClassVar[dict[str, Any]] = {"num_mel_bins": 80, "max_target_positions": 448}

    def __init__(self, graph: Graph, config: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(graph, config, checkpoint)
        self.features = graph.input("input_features", "float32", ["batch", config.size("num_mel_bins"), FRAMES])
        self._activation = activation(config, "activation_function", "gelu")
        self._queries_and_keys: list[tuple[Value, Value]] = []

    @classmethod
    def read_config(cls, config: Settings) -> Settings:
        config.expect(max_source_positions=FRAMES // 2)
        # The usual names are the encoder's here.
        usual = dict.fromkeys(["num_hidden_layers", "num_attention_heads"])
        return super().read_config(Settings(config.data | usual, config.where))

    def hidden_states(self) -> Value:
        heard = self.graph.name("encoder_last_hidden_state", self._encoded())
        x = self.embedded_tokens() + self.position_embeddings("decoder.embed_positions")
        for index in range(self.depth):
            layer = f"decoder.layers.{index}"
            normed = self._norm(x, f"{layer}.self_attn_layer_norm")
            attended = self.attend(*(self.linear(normed, f"{layer}.self_attn.{part}_proj") for part in "qkv"))
            x += self.linear(attended, f"{layer}.self_attn.out_proj")
            normed = self._norm(x, f"{layer}.encoder_attn_layer_norm")
            q, k, v = self._by_head(normed, heard, f"{layer}.encoder_attn", self.heads)
            self._queries_and_keys.append((q, k))
            x += self._attend_to_all(q, k, v, f"{layer}.encoder_attn")
            x += self._feed_forward(x, layer)
        return self._norm(x, "decoder.layer_norm")

    def alignment(self, heads: list[list[int]]) -> Value:
        """[batch, heads, length, positions]: the scores of these layers' heads for what the encoder has heard."""
        if wrong := [x for x in heads if len(x) != 2 or not (0 <= x[0] < self.depth and 0 <= x[1] < self.heads)]:
            raise Invalid(f'"alignment_heads" has {wrong[0]}, which is not one of the decoder\'s layers and heads')
        g, scores = self.graph, []
        for layer, pair in enumerate(self._queries_and_keys):
            if own := [head for at, head in heads if at == layer]:
                q, k = (g.gather(x, np.array(own, np.int64), axis=2).transpose(0, 2, 1, 3) for x in pair)
                scores.append(g.matmul(q, k, transpose_b=True))
        return g.concat(scores, axis=1) / math.sqrt(self.head_size)

    def _encoded(self) -> Value:
        g, x, heads = self.graph, self.features, self.config.size("encoder_attention_heads")
        for layer, stride in ("encoder.conv1", 1), ("encoder.conv2", 2):
            x = g.gelu(g.conv(x, self.weight(f"{layer}.weight"), self.bias(layer), strides=[stride], pads=[1, 1]))
        x = x.transpose(0, 2, 1) + self.weight("encoder.embed_positions.weight")
        for index in range(self.config.size("encoder_layers")):
            layer = f"encoder.layers.{index}"
            normed = self._norm(x, f"{layer}.self_attn_layer_norm")
            q, k, v = self._by_head(normed, normed, f"{layer}.self_attn", heads)
            x += self._attend_to_all(q, k, v, f"{layer}.self_attn")
            x += self._feed_forward(x, layer)
        return self._norm(x, "encoder.layer_norm")

    def _by_head(self, asking: Value, asked: Value, layer: str, heads: int) -> list[Value]:
        size, inputs = self.config.size(self.width_key) // heads, {"q": asking, "k": asked, "v": asked}
        return [self.split_heads(self.linear(x, f"{layer}.{part}_proj"), heads, size) for part, x in inputs.items()]

    def _attend_to_all(self, q: Value, k: Value, v: Value, layer: str) -> Value:
        return self.linear(self.join_heads(self.graph.attention(q, k, v, layout="bthd")), f"{layer}.out_proj")

    def _feed_forward(self, x: Value, layer: str) -> Value:
        inner = self.linear(self._norm(x, f"{layer}.final_layer_norm"), f"{layer}.fc1")
        return self.linear(self._activation(inner), f"{layer}.fc2")

    def _norm(self, x: Value, layer: str) -> Value:
        return self.layer_norm(x, layer, _EPSILON)
