"""A graph's `text`: the task, tokenizer and limits that make it a text model. Its tokenizer is stored as a tensor."""

from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from tokenizers import Tokenizer

from opserve import wire
from opserve.errors import Invalid
from opserve.text import TextConfig
from opserve_engine import CompiledGraph, validate
from opserve_engine.core.validation import Schema

from .model import Model, Options, TextModel

_NEEDED_INPUTS = {"input_ids", "attention_mask"}
_KNOWN_INPUTS = {*_NEEDED_INPUTS, "token_type_ids"}
_SUMMARY = "task", "max_tokens", "hub_id", "revision"
# By ref. The versions of a model share their tokenizer, which can take hundreds of megabytes.
_LOADED = WeakValueDictionary[str, Tokenizer]()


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
    return {key: stored.get(key) for key in _SUMMARY}


def with_text_defaults(options: Options) -> Options:
    """A text model is always batched, and skips its padding."""
    return options.model_copy(update={"batch": True, "padding_mask": options.padding_mask or "attention_mask"})


def as_text_model(model: Model, stored: dict[str, Any], source: wire.Array) -> TextModel:
    config, ref = validate(_Field, {"text": to_sent(stored, source)}, "graph").text, stored["tokenizer"]["ref"]
    tokenizer = _LOADED[ref] = _LOADED.get(ref) or _read_tokenizer(config.tokenizer)
    _check_config(config, tokenizer)
    _check_signature(config, model.signature)
    return TextModel(**vars(model), text=config, tokenizer=tokenizer)


def _read_tokenizer(source: str) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_str(source)
    except Exception as error:  # the library raises nothing narrower
        raise Invalid(f"the tokenizer cannot be read: {error}", "graph.text.tokenizer") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _check_config(config: TextConfig, tokenizer: Tokenizer) -> None:
    if config.max_tokens <= (special := tokenizer.num_special_tokens_to_add(is_pair=True)):
        message = f"max_tokens must be over the {special} special tokens of a pair, but is {config.max_tokens}"
        raise Invalid(message, "graph.text.max_tokens")
    if config.default_prompt_name not in (None, *config.prompts):
        message = f"the default prompt {config.default_prompt_name!r} is not one of the prompts"
        raise Invalid(message, "graph.text.default_prompt_name")


def _check_signature(config: TextConfig, graph: CompiledGraph) -> None:
    if not _NEEDED_INPUTS <= graph.inputs.keys() <= _KNOWN_INPUTS:
        rule = "a text model takes input_ids, attention_mask and perhaps token_type_ids"
        raise Invalid(f"{rule}, but this one takes {', '.join(graph.inputs)}", "graph.inputs")
    name = "embedding" if config.task == "embed" else "logits"
    if name not in graph.outputs:
        raise Invalid(f'a model for the task {config.task} needs the output "{name}"', "graph.outputs")
    shape, rank = graph.outputs[name]["shape"], 3 if config.task in ("tag", "generate") else 2
    if shape is None or len(shape) != rank:
        raise Invalid(f'for the task {config.task}, "{name}" must have {rank} axes, but is {shape}', "graph.outputs")
    wanted = {"rerank": 1, "classify": len(config.labels), "tag": len(config.labels)}.get(config.task)
    if wanted not in (None, shape[-1]):
        raise Invalid(f"the model has {wanted} labels, but gives {shape[-1]} logits", "graph.text.labels")
