"""What every family has, whatever it reads: a config, heads of attention, and perhaps labels."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

from .._graph import Graph, Value
from ..errors import Invalid
from .checkpoint import Checkpoint
from .layers import Layers
from .settings import Settings, unsupported

# Where a config has a section for each tower, these are the outer one's to say.
OF_THE_WHOLE = "model_type", "architectures", "id2label", "num_labels", "problem_type"


class Family(Layers, ABC):
    model_types: ClassVar[Sequence[str]]
    gguf: ClassVar[Sequence[str]]
    defaults: ClassVar[dict[str, Any]] = {}  # for what config.json leaves out
    causal: ClassVar[bool] = False
    replaces_own_code: ClassVar[bool] = False  # whether it computes what the code in published folders does
    # What config.json calls these, where families differ.
    width_key: ClassVar[str] = "hidden_size"
    heads_key: ClassVar[str] = "num_attention_heads"
    depth_key: ClassVar[str] = "num_hidden_layers"

    def __init_subclass__(cls, model_types: Sequence[str] = (), gguf: Sequence[str] = ()) -> None:
        """Its `model_type`s in config.json, and its architectures in GGUF files. Neither is inherited."""
        cls.model_types, cls.gguf = model_types, gguf

    def __init__(self, graph: Graph, config: Settings, checkpoint: Checkpoint, prefixes: Sequence[str]) -> None:
        super().__init__(graph, checkpoint, prefixes)
        self.config, self.heads, self.depth = config, config.size(self.heads_key), config.size(self.depth_key)

    @classmethod
    def fits(cls, config: Settings) -> bool:
        """For a subclass that declares its base's model type, and serves only some of those models."""
        return True

    @classmethod
    @abstractmethod
    def read_config(cls, config: Settings) -> Settings:
        """Its own settings, with the defaults. It runs before any weights are downloaded."""

    @classmethod
    def with_defaults(cls, config: Settings) -> Settings:
        return Settings(config.data | {key: x for key, x in cls.defaults.items() if key not in config}, config.where)

    @classmethod
    def check_config(cls, config: Settings) -> None:
        if not cls.replaces_own_code and any(name.startswith("AutoModel") for name in config.section("auto_map").data):
            raise unsupported(f'A model with code of its own ("auto_map" in {config.where})')
        if "quantization_config" in config:
            raise unsupported("A quantized checkpoint", "Use the unquantized model, with a precision.")
        config.expect(add_cross_attention=False, pruned_heads=None, per_layer_config=None, is_causal=cls.causal)
        config.expect(**{"use_bidirectional_attention" if cls.causal else "is_decoder": False})

    @cached_property
    def head_size(self) -> int:
        if (width := self.config.size(self.width_key)) % self.heads:
            raise Invalid(f'"{self.width_key}" in {self.config.where} must be a multiple of its {self.heads} heads')
        return width // self.heads

    @cached_property
    def labels(self) -> list[str]:
        names = self.config.section("id2label")
        if not names.data:
            return [f"LABEL_{index}" for index in range(self.config.size("num_labels", 2))]
        if len(names.data) > 1 and names.data.keys() != set(map(str, range(len(names.data)))):
            raise Invalid(f"{names.where} must number its labels from 0 to {len(names.data) - 1}")
        return [str(names.data.get(str(index), f"LABEL_{index}")) for index in range(len(names.data))]

    def classifier(self, x: Value, layer: str, biased: bool = True) -> Value:
        if (count := self.rows(f"{layer}.weight")) != len(self.labels):
            raise Invalid(f"the checkpoint's {layer} has {count} labels, but config.json has {len(self.labels)}")
        return self.linear(x, layer, count) if biased else self.product(x, layer, count)

    def check_width(self, layer: str, axis: int, width: int, key: str) -> None:
        if (shape := self.shape(f"{layer}.weight"))[axis : axis + 1] != (width,):
            raise Invalid(f'{layer}.weight is {list(shape)}, but "{key}" in {self.config.where} calls for {width}')

    def split_heads(self, x: Value, heads: int | None = None, size: int | None = None) -> Value:
        return self.graph.reshape(x, [0, 0, heads or self.heads, size or self.head_size])

    def join_heads(self, x: Value, heads: int | None = None, size: int | None = None) -> Value:
        return self.graph.reshape(x, [0, 0, (heads or self.heads) * (size or self.head_size)])
