"""A version of a registered graph, compiled, and the options that it was registered with."""

from collections.abc import Callable
from dataclasses import dataclass

from pydantic import ConfigDict, StrictBool, StrictStr

from opserve.text import TextConfig
from opserve_engine import CompiledGraph
from opserve_engine.core.validation import Schema


class Options(Schema):
    model_config = ConfigDict(use_attribute_docstrings=True)

    batch: StrictBool = False
    """Axis 0 of every input and output holds independent rows, so calls may be batched, and large ones sliced."""
    precision: StrictStr | None = None
    """What matrix products may compute in: "float32", "bfloat16", "int16" or "int8"."""
    padding_mask: StrictStr | None = None
    """An input of 0 and 1. Positions where it is 0 may be skipped, and are zero in per-position outputs."""


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    version: int
    compiled: dict[str, CompiledGraph]
    """By device, one for each worker."""
    options: Options

    @property
    def signature(self) -> CompiledGraph:
        """For its inputs and outputs, which are the same on every device."""
        return next(iter(self.compiled.values()))


LoadText = Callable[[Model, TextConfig, str], Model]
"""Gives a compiled version what it needs to serve text, from its config and its tokenizer's ref."""
