"""What the families of image models share. A tower is a stack of layers that norm before each block.

It reads an image's patches or, beside one that does, a text.
"""

import math
from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np

from .._graph import Graph, Value
from ..errors import Invalid
from ..text import PIXELS, TextConfig
from .checkpoint import Checkpoint
from .family import OF_THE_WHOLE, Family
from .layers import activation
from .preprocessor import Preprocessor
from .settings import Settings, unsupported
from .tokenizer import TokenizerFiles

FIRST, LAST = slice(0, 1), slice(-1, None)
_MOST_EXPONENT = 88  # in float32


class Tower(Family):
    section: ClassVar[str]  # of a config that describes two towers
    # The names of the layers, and of their parts.
    layers_name: ClassVar[str] = "encoder.layers"
    norms: ClassVar[tuple[str, str]] = "layer_norm1", "layer_norm2"
    projections: ClassVar[tuple[str, ...]] = tuple(f"self_attn.{part}_proj" for part in ("q", "k", "v", "out"))
    dense: ClassVar[tuple[str, str]] = "mlp.fc1", "mlp.fc2"

    @classmethod
    def read_config(cls, config: Settings) -> Settings:
        for key in f"{cls.section}_dict", cls.section:  # early files have both, and the first prevails
            if key in config:
                whole = Settings({name: config.data.get(name) for name in OF_THE_WHOLE}, config.where)
                return cls.with_defaults(config.section(key) | whole)
        return cls.with_defaults(config)

    @abstractmethod
    def embedding_output(self) -> Value:
        """The model's own pooled output, [batch, width]."""

    def encoded(self, x: Value, kept: slice | None = None, key_mask: Value | None = None) -> Value:
        """If only some tokens are `kept`, the last layer computes just the keys and values of the rest."""
        *inputs, output = self.projections
        for index in range(self.depth):
            layer = f"{self.layers_name}.{index}"
            asking = normed = self.norm(x, f"{layer}.{self.norms[0]}")
            if kept and index == self.depth - 1:
                x, asking = x[:, kept], normed[:, kept]
            q, k, v = map(self.linear, (asking, normed, normed), (f"{layer}.{name}" for name in inputs))
            x += self.block_output(self.attend(q, k, v, key_mask), f"{layer}.{output}")
            x += self.feed_forward(self.norm(x, f"{layer}.{self.norms[1]}"), layer)
        return x

    def attend(self, q: Value, k: Value, v: Value, key_mask: Value | None = None) -> Value:
        q, k, v = map(self.split_heads, (q, k, v))
        return self.join_heads(self.graph.attention(q, k, v, key_mask=key_mask, causal=self.causal, layout="bthd"))

    def feed_forward(self, x: Value, layer: str) -> Value:
        inner = activation(self.config, "hidden_act", "gelu")(self.linear(x, f"{layer}.{self.dense[0]}"))
        return self.block_output(inner, f"{layer}.{self.dense[1]}")

    def block_output(self, x: Value, layer: str) -> Value:
        return self.linear(x, layer)

    def norm(self, x: Value, layer: str) -> Value:
        return self.layer_norm(x, layer, self.config.number("layer_norm_eps", above=0))


class TextTower(Tower):
    section = "text_config"

    def __init__(
        self, graph: Graph, config: Settings, checkpoint: Checkpoint, files: TokenizerFiles, ids: dict[str, int]
    ) -> None:
        """`ids` are those of the tokenizer's special tokens, by names such as `eos_token`."""
        super().__init__(graph, config, checkpoint, ["text_model."])
        self.files, self._special_ids = files, ids
        self.max_tokens = self.rows("embeddings.position_embedding.weight")

    def inputs(self, length: int | str) -> tuple[Value, Value, Value]:
        """The ids, the mask, and what the first layer reads."""
        ids, mask = (self.graph.input(name, "int64", ["batch", length]) for name in ("input_ids", "attention_mask"))
        self.check_width("embeddings.token_embedding", 1, self.config.size(self.width_key), self.width_key)
        positions = self.embedding(self.graph.range(length), "embeddings.position_embedding")
        return ids, mask, self.embedding(ids, "embeddings.token_embedding") + positions

    def special_id(self, name: str) -> int:
        if not 0 <= self._special_ids.get(name, -1) < self.rows("embeddings.token_embedding.weight"):
            raise Invalid(f"the tokenizer has no {name} that the model knows")
        return self._special_ids[name]

    def logit_scale(self) -> float:
        return math.exp(self.number("logit_scale", _MOST_EXPONENT))

    @abstractmethod
    def described(self, text: TextConfig) -> TextConfig:
        """With how its texts are read, and matched with images."""


class ImageTower(Tower):
    section = "vision_config"
    prefix: ClassVar[str] = "vision_model."
    processor_class: ClassVar[str]  # if its file names none
    text_tower: ClassVar[type[TextTower] | None] = None
    patch_layer: ClassVar[str] = "embeddings.patch_embedding"

    def __init__(self, graph: Graph, config: Settings, checkpoint: Checkpoint, processor: Preprocessor) -> None:
        super().__init__(graph, config, checkpoint, [self.prefix])
        self._processor = processor
        match self.shape(f"{self.patch_layer}.weight"):
            case (self.width, 3, high, wide) if 0 < high <= processor.height and 0 < wide <= processor.width:
                self._patch, self.grid = (high, wide), (processor.height // high, processor.width // wide)
            case shape:
                raise Invalid(f"{self.patch_layer}.weight is {list(shape)}, which does not fit the model's configs")

    @classmethod
    def check_config(cls, config: Settings) -> None:
        super().check_config(config)
        config.expect(num_channels=3)
        if config.size("head_dim", usual := config.size(cls.width_key) // config.size(cls.heads_key)) != usual:
            raise unsupported(f"{config.shown('head_dim')} in {config.where}")

    @property
    def width(self) -> int:
        return self.config.size(self.width_key)

    @property
    def patch_count(self) -> int:
        return self.grid[0] * self.grid[1]

    @abstractmethod
    def features(self) -> Value:
        """What a classifier reads, [batch, any]."""

    def patches(self) -> Value:
        """[batch, patches, width]. They do not overlap, so their convolution is one product."""
        g, processor, (rows, columns), (high, wide) = self.graph, self._processor, self.grid, self._patch
        pixels = g.input(PIXELS, "uint8", ["batch", processor.height, processor.width, 3])
        x = g.reshape(pixels[:, : rows * high, : columns * wide], [0, rows, high, columns, wide, 3])
        x = g.reshape(x.transpose(0, 1, 3, 5, 2, 4), [0, self.patch_count, 3 * high * wide])
        scale, offset = (np.repeat(each, high * wide) for each in (processor.scale, processor.offset))
        x = g.cast(x, "float32") * g.constant("pixel_scale", scale) + g.constant("pixel_offset", offset)
        filters = self.weight(f"{self.patch_layer}.weight", [self.width, 3, -1, -1])
        filters = g.reshape(filters, [self.width, -1])
        # With its weights on the left, no integer precision rounds it. A patch's detail is faint beside its colour, so
        # in int8 this one product would lose thirty times as much as all the others together.
        return self.biased(g.matmul(filters, x, transpose_b=True).transpose(0, 2, 1), self.patch_layer)

    def for_each_image(self, name: str) -> Value:
        """A learned token, as [batch, 1, width]."""
        return self.graph.expand(self.weight(name, [1, 1, self.width]), ["batch", 1, self.width])

    def after_token(self, name: str) -> Value:
        patches = self.patches()
        return self.graph.concat([self.for_each_image(name), patches], axis=1)

    def positions(self, name: str, extra: int) -> Value:
        """A table that has a row for each patch, after `extra` others."""
        if (shape := self.shape(name))[-2:] != (extra + self.patch_count, self.width):
            size = f"{self._processor.height} by {self._processor.width} pixels"
            raise Invalid(f"{name} is {list(shape)}, but the image processor's {size} are {self.patch_count} patches")
        return self.weight(name, shape[-2:])


def sizes(width: int, heads: int, epsilon: float, act: str) -> dict[str, Any]:
    """A family's `defaults`."""
    usual = {"hidden_size": width, "num_attention_heads": heads, "num_hidden_layers": 12}
    return usual | {"layer_norm_eps": epsilon, "hidden_act": act}
