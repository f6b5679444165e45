"""What the families of text models share: their inputs, attention, and the heads that read their hidden states."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from .._graph import Graph, Value
from ..errors import Invalid
from . import pooling
from .checkpoint import Checkpoint
from .family import OF_THE_WHOLE, Family
from .settings import Settings, unsupported

if TYPE_CHECKING:
    from .gguf import GgufModel  # slow to import

FULL, SLIDING = LAYER_TYPES = "full_attention", "sliding_attention"
_OF_THE_WHOLE = *OF_THE_WHOLE, "tie_word_embeddings", "eos_token_id", "pad_token_id"


class Transformer(Family):
    prefix: ClassVar[str]  # before the body's weights, in a checkpoint that has a head
    other_prefixes: ClassVar[Sequence[str]] = ()
    rotates_in_part: ClassVar[bool] = False  # whether `partial_rotary_factor` applies
    positions_key: ClassVar[str] = "max_position_embeddings"
    token_embeddings: str = "embeddings.word_embeddings"

    def __init__(self, graph: Graph, config: Settings, checkpoint: Checkpoint) -> None:
        beside_a_tower = f"{self.prefix}language_model.", f"language_model.{self.prefix}", "language_model."
        config |= self._under_own_names(config)
        super().__init__(graph, config, checkpoint, [self.prefix, *self.other_prefixes, *beside_a_tower])
        self.ids, self.mask = self.input("input_ids"), self.input("attention_mask")

    @classmethod
    def read_config(cls, config: Settings) -> Settings:
        """The text model's settings."""
        whole = {key: config.data[key] for key in _OF_THE_WHOLE if key in config}
        stated = config.data | config.section("text_config").data | whole
        return cls.with_defaults(Settings(stated, config.where))

    @classmethod
    def from_gguf(cls, file: "GgufModel") -> dict[str, Any]:
        """The config.json that the file was made from. It also sets right what the converter did to the tensors."""
        return {"model_type": cls.model_types[0], **file.sizes()}

    @property
    def vocabulary(self) -> int:
        return self.rows(f"{self.token_embeddings}.weight")

    @property
    def max_tokens(self) -> int:
        return self.config.size(self.positions_key)

    @abstractmethod
    def hidden_states(self) -> Value:
        """The last layer's, [batch, length, width]."""

    @abstractmethod
    def sequence_logits(self, hidden: Value) -> Value:
        """[batch, labels]."""

    def token_logits(self, hidden: Value) -> Value:
        """[batch, length, labels]."""
        return self.classifier(hidden, "classifier")

    def next_token_logits(self, hidden: Value, tokens: Sequence[int] | None = None) -> Value:
        """[..., vocabulary], or only those of `tokens`."""
        raise unsupported(f"Generating text with an encoder ({self.config.required('model_type', str)})")

    def input(self, name: str) -> Value:
        return self.graph.input(name, "int64", ["batch", "length"])

    @cached_property
    def positions(self) -> Value:
        return self.graph.range("length")

    def embedded_tokens(self) -> Value:
        self.check_width(self.token_embeddings, 1, self.config.size(self.width_key), self.width_key)
        return self.embedding(self.ids, self.token_embeddings)

    def position_embeddings(self, layer: str = "embeddings.position_embeddings") -> Value:
        if (rows := self.rows(f"{layer}.weight")) < (stated := self.config.size(self.positions_key)):
            raise Invalid(f'{layer}.weight has {rows} rows, but "{self.positions_key}" in config.json is {stated}')
        return self.embedding(self.positions, layer)

    def attend(
        self,
        q: Value,
        k: Value,
        v: Value,
        *,
        key_heads: int | None = None,
        reach: int | None = None,
        bias: Value | None = None,
        scale: float | None = None,
    ) -> Value:
        """Self-attention on [batch, length, features], in which a token sees those up to `reach` positions away."""
        q, k, v = self.split_heads(q), self.split_heads(k, key_heads), self.split_heads(v, key_heads)
        return self.join_heads(self.attend_by_head(q, k, v, reach=reach, bias=bias, scale=scale))

    def attend_by_head(
        self, q: Value, k: Value, v: Value, *, reach: int | None, bias: Value | None = None, scale: float | None
    ) -> Value:
        """The same on [batch, length, heads, features]."""
        window = (-1, -1) if reach is None else (reach, -1 if self.causal else reach)
        return self.graph.attention(
            q, k, v, key_mask=self.mask, bias=bias, scale=scale, causal=self.causal, window=window, layout="bthd"
        )

    def layer_types(self, known: Collection[str] = LAYER_TYPES) -> list[str]:
        """Those that config.json lists, as it has since transformers 4.53."""
        listed = [self.config.one_of("layer_types", x, known) for x in self.config.items("layer_types", str)]
        if listed and len(listed) != self.depth:
            raise Invalid(f'config.json has {self.depth} layers, but {len(listed)} "layer_types"')
        return listed

    def _under_own_names(self, config: Settings) -> Settings:
        """transformers also takes the usual names in a family that has its own, and prefers them."""
        keys = "width_key", "heads_key", "depth_key", "positions_key"
        return Settings({getattr(self, key): config.data.get(getattr(Transformer, key)) for key in keys}, config.where)


class Decoder(Transformer):
    """The engine derives its decode step from the values `position_ids` and `last_hidden_state`."""

    causal = True
    head: ClassVar[str] = "lm_head"
    tied_by_default: ClassVar[bool] = False

    def __init__(self, graph: Graph, config: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(graph, config, checkpoint)
        if config.get("tie_word_embeddings", self.tied_by_default):
            self.tie(f"{self.head}.weight", f"{self.token_embeddings}.weight")

    @cached_property
    def positions(self) -> Value:
        """They count real tokens, so a row may be padded on either side."""
        real = self.graph.cast(self.graph.cast(self.mask, "bool"), "int64")
        return self.graph.name("position_ids", self.graph.cum_sum(real, 1, exclusive=True))

    def next_token_logits(self, hidden: Value, tokens: Sequence[int] | None = None) -> Value:
        self.check_width(self.head, 0, self.vocabulary, "vocab_size")
        if tokens is None:
            return self.adjusted(self.product(hidden, self.head))
        rows = self.embedding(np.array(tokens, np.int64), self.head)
        return self.adjusted(self.graph.matmul(hidden, rows, transpose_b=True))

    def adjusted(self, logits: Value) -> Value:
        """Some families scale or cap them."""
        return logits

    def sequence_logits(self, hidden: Value) -> Value:
        counted = self.graph.cast(self.mask, "bool")
        if "pad_token_id" in self.config:  # transformers passes over that token, even where it is part of a text
            counted &= self.ids != self.config.required("pad_token_id", int)
        return self.classifier(pooling.last(hidden, counted), "score", biased=False)
