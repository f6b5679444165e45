"""A version of a registered graph, compiled, and the options that it was registered with."""

from dataclasses import dataclass
from typing import Protocol

from pydantic import ConfigDict, StrictBool, StrictStr

from opserve.text import TextConfig
from opserve.wire import Array
from opserve_engine import CompiledGraph, Schema


class Options(Schema):
    model_config = ConfigDict(use_attribute_docstrings=True)

    batch: StrictBool = False
    """Axis 0 of every input and output holds independent rows, so calls may be batched, and large ones sliced."""
    precision: StrictStr | None = None
    """What matrix products may compute in: "float32", "bfloat16", "int16", "int8" or, for a text model, "int4"."""
    padding_mask: StrictStr | None = None
    """An input of 0 and 1. Positions where it is 0 may be skipped, and are zero in per-position outputs."""


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    version: int
    compiled: dict[str, CompiledGraph]
    """By device, one for each worker."""
    options: Options
    draft: "Model | None"
    """A smaller generator with the same tokenizer, which guesses this one's tokens. Only for the CPU."""

    @property
    def signature(self) -> CompiledGraph:
        """For its inputs and outputs, which are the same on every device."""
        return next(iter(self.compiled.values()))


class TextLoader(Protocol):
    """Knows text, as the store does not. It is given a version's config, and the ref of its tokenizer."""

    def sample(self, config: TextConfig, tokenizer_ref: str) -> list[dict[str, Array]]:
        """Typical calls, with every input that a text model may take."""

    def check_draft(self, config: TextConfig, tokenizer_ref: str, draft: TextConfig) -> None:
        """Refuses a draft whose tokens are not the model's."""

    def load(self, model: Model, config: TextConfig, tokenizer_ref: str, draft: TextConfig | None) -> Model:
        """The compiled version, with what it and its draft need to serve text."""
