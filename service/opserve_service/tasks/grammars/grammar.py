"""A schema is enforced twice: as far as can be by a grammar, which masks tokens, and wholly by a validator."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from opserve.context import Context, checked, current_context, reserving
from opserve.errors import Invalid
from opserve_engine import Cache

from ..sandbox import Refused, Sandbox
from .constraint import BRIEF_SECONDS, JsonConstraint, Matchers
from .tokens import Tokens
from .translation.notations import Notation

WHERE = "response_format"
_MAX_VALUES, _MAX_BYTES = 4096, 256 << 10
_TRANSLATING_BYTES = 512  # for each character of a schema
_CACHE_BYTES = 64 << 20
_SANDBOX = Sandbox(Path(__file__).with_name("program.py"), seconds=2, max_bytes=768 << 20)


class CallSyntax(NamedTuple):
    """What makes a tool's schema the grammar of a call, from after the tool's name."""

    notation: Notation
    around: tuple[str, str]
    """The terminals before the arguments and after them, or nothing."""


class Grammar:
    """Few of an agent's tools are ever called, so a call's grammar is compiled only then, if that is quick."""

    def __init__(self, grammars: "Grammars", schema: str, call: CallSyntax | None) -> None:
        self._tokens, self._compiled, self._schema = grammars.tokens, grammars.compiled, schema
        with reserving(_TRANSLATING_BYTES * len(schema)):
            translation = _SANDBOX.ask(schema, None, call and {"notation": asdict(call[0]), "around": call.around})
        self._texts, self._outlines = translation["grammars"], translation["outlines"]
        self.types: dict[str, list[str]] = translation["types"]
        """Those of each parameter, where the notation does not tell a string from a number."""
        self.seconds: float = translation["seconds"]
        """Of CPU time, to translate it."""
        self._key = object()
        self._matchers = [] if call and translation["compile_seconds"] < BRIEF_SECONDS / 2 else self._compile()
        self.nbytes = 4 * (len(schema) + len(repr(translation))) + sum(each.nbytes for each in self._matchers)

    def _compile(self) -> list[Matchers]:
        return [Matchers(self._tokens, **grammar) for grammar in checked(self._texts)]

    def start(self, context: Context | None = None, where: str = WHERE) -> JsonConstraint:
        if not (matchers := self._matchers or self._compiled.get(self._key)):
            matchers = self._compile()
            self._compiled.put(self._key, matchers, sum(each.nbytes for each in matchers))
        return JsonConstraint(context or current_context(), self._tokens, matchers, self._outlines, where)

    def check(self, text: str, what: str = "the model's text", where: str = WHERE) -> None:
        """Raises unless a finished text is valid against the whole schema."""
        try:
            fault = _SANDBOX.ask(self._schema, text)
        except Refused as error:
            raise Invalid(f"{what} cannot be checked against the schema: {error}", where) from None
        if fault:
            raise Invalid(f"{what} is not valid against the schema: {fault}", where)


class Grammars:
    """One model's."""

    def __init__(
        self, tokenizer_json: str, logits: int, end_ids: list[int], symbols: Mapping[int, str] | None = None
    ) -> None:
        """`symbols` has a control character for each marker token."""
        self.tokens = Tokens(tokenizer_json, logits, end_ids, symbols or {})
        self.compiled = Cache[list[Matchers]](_CACHE_BYTES // 2)
        self._cache = Cache[Grammar](_CACHE_BYTES)

    def compile(self, text: str, call: CallSyntax | None = None, where: str = WHERE) -> Grammar:
        """Takes what `schema_text` gives."""
        if (grammar := self._cache.get((text, call))) is None:
            try:
                grammar = Grammar(self, text, call)
            except Refused as error:
                raise Invalid(f"the schema cannot be used: {error}", where) from None
            self._cache.put((text, call), grammar, grammar.nbytes)
        return grammar


def schema_text(schema: dict[str, Any], where: str = WHERE) -> str:
    values: list[Any] = [schema]
    for value in values:  # which grows meanwhile
        if isinstance(value, dict | list) and len(values) + len(value) <= _MAX_VALUES:
            values += value.values() if isinstance(value, dict) else value
        elif not isinstance(value, str | int | float | None):
            raise Invalid(f"the schema must be JSON within the limit of {_MAX_VALUES:,} values", where)
    names = (name for value in values if isinstance(value, dict) for name in value)
    size = sum(len(text) for text in (*names, *values) if isinstance(text, str))
    try:
        if size <= _MAX_BYTES:  # so no more than that is ever copied
            text = json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
            size = len(text.encode())
    except (ValueError, TypeError, RecursionError) as error:
        raise Invalid(f"the schema is not JSON: {error}", where) from None
    if size > _MAX_BYTES:
        raise Invalid(f"the schema has over {_MAX_BYTES:,} bytes, which is the limit", where)
    return text
