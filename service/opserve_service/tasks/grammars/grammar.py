"""A schema is enforced twice: as far as can be by a grammar, which masks tokens, and wholly by a validator."""

import json
from pathlib import Path
from typing import Any

from opserve.context import checked, reserving
from opserve.errors import Invalid
from opserve_engine import Cache

from ..sandbox import Refused, Sandbox
from .constraint import WHERE, JsonConstraint, Matchers
from .tokens import Tokens

_MAX_VALUES, _MAX_BYTES = 4096, 256 << 10
_TRANSLATING_BYTES = 512  # for each character of a schema
_CACHE_BYTES = 64 << 20
_SANDBOX = Sandbox(Path(__file__).with_name("program.py"), seconds=2, max_bytes=768 << 20)


class Grammar:
    def __init__(self, tokens: Tokens, schema: str) -> None:
        self._tokens, self._schema = tokens, schema
        try:
            with reserving(_TRANSLATING_BYTES * len(schema)):
                translation = _SANDBOX.ask(schema)
        except Refused as error:
            raise Invalid(f"the schema cannot be used: {error}", WHERE) from None
        self._outlines = translation["outlines"]
        self._matchers = [Matchers(tokens, **grammar) for grammar in checked(translation["grammars"])]
        self.nbytes = 4 * len(schema) + sum(matchers.nbytes for matchers in self._matchers)

    def start(self) -> JsonConstraint:
        return JsonConstraint(self._tokens, self._matchers, self._outlines)

    def check(self, text: str) -> None:
        """Raises unless a finished text is valid against the whole schema."""
        try:
            fault = _SANDBOX.ask(self._schema, text)
        except Refused as error:
            raise Invalid(f"the model's text cannot be checked against the schema: {error}", WHERE) from None
        if fault:
            raise Invalid(f"the model's text is not valid against the schema: {fault}", WHERE)


class Grammars:
    """One model's."""

    def __init__(self, tokenizer_json: str, logits: int, end_ids: list[int]) -> None:
        self._tokens = Tokens(tokenizer_json, logits, end_ids)
        self._cache = Cache[Grammar](_CACHE_BYTES)

    def compile(self, schema: dict[str, Any]) -> Grammar:
        text = _as_text(schema)
        if (grammar := self._cache.get(text)) is None:
            grammar = Grammar(self._tokens, text)
            self._cache.put(text, grammar, grammar.nbytes)
        return grammar


def _as_text(schema: dict[str, Any]) -> str:
    values: list[Any] = [schema]
    for value in values:  # which grows meanwhile
        if isinstance(value, dict | list) and len(values) + len(value) <= _MAX_VALUES:
            values += value.values() if isinstance(value, dict) else value
        elif not isinstance(value, str | int | float | None):
            raise Invalid(f"the schema must be JSON within the limit of {_MAX_VALUES:,} values", WHERE)
    names = (name for value in values if isinstance(value, dict) for name in value)
    size = sum(len(text) for text in (*names, *values) if isinstance(text, str))
    try:
        if size <= _MAX_BYTES:  # so no more than that is ever copied
            text = json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
            size = len(text.encode())
    except (ValueError, TypeError, RecursionError) as error:
        raise Invalid(f"the schema is not JSON: {error}", WHERE) from None
    if size > _MAX_BYTES:
        raise Invalid(f"the schema has over {_MAX_BYTES:,} bytes, which is the limit", WHERE)
    return text
