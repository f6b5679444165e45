"""A graph's `text`: the task, tokenizer and limits that make it a text model. Its tokenizer is stored as a tensor."""

from typing import Any

import numpy as np

from opserve import wire
from opserve.text import TextConfig
from opserve_engine import Schema, validate

from .model import Options

_SUMMARY = "task", "max_tokens", "hub_id", "revision"
_NO_TOKENIZER = {"ref": wire.ref_of(np.empty(0, np.uint8))}


class _Field(Schema):
    text: TextConfig


def to_stored(sent: object) -> tuple[dict[str, Any], dict[str, wire.Array]]:
    """It has a ref for its tokenizer, and no field at its default, so that a later release may add some."""
    checked = validate(_Field, {"text": sent}, "graph", fields=TextConfig.__annotations__)
    fields = checked.model_dump(exclude_defaults=True)["text"]
    array = np.frombuffer(fields["tokenizer"].encode(), np.uint8)
    ref = wire.ref_of(array)
    return fields | {"tokenizer": {"ref": ref}}, {ref: array}


def to_sent(stored: dict[str, Any], tokenizer: wire.Array) -> dict[str, Any]:
    return stored | {"tokenizer": tokenizer.tobytes().decode()}


def summary(stored: dict[str, Any]) -> dict[str, Any]:
    modalities = ["image"] if stored["tokenizer"] == _NO_TOKENIZER else ["text", "image"]
    return {key: stored.get(key) for key in _SUMMARY} | ({"modalities": modalities} if "image" in stored else {})


def with_text_defaults(options: Options, stored: dict[str, Any] | None = None) -> Options:
    """A text model is always batched, and skips its padding if its rows can differ in length."""
    if stored and (stored["tokenizer"] == _NO_TOKENIZER or stored.get("fills_up")):
        return options.model_copy(update={"batch": True})
    return options.model_copy(update={"batch": True, "padding_mask": options.padding_mask or "attention_mask"})


def config_of(stored: dict[str, Any], tokenizer: wire.Array) -> TextConfig:
    return validate(_Field, {"text": to_sent(stored, tokenizer)}, "graph").text
