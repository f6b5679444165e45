"""JSON schemas, which llguidance turns into a mask of the tokens that may come next."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from opserve import wire
from opserve.context import current_context
from opserve.errors import Invalid

_WHERE = "response_format"
# Nothing can stop llguidance while it compiles. At these limits, that takes about a second at most.
_MAX_VALUES, _MAX_BYTES = 4096, 256 << 10
_MEMORY_A_BYTE = 512
# It recurses along a chain of $ref with up to 11 KB for each value, and an overflow would end the process.
_STACK_BYTES = _MAX_VALUES * (32 << 10)
_SETTING_STACK = threading.Lock()
# Left free to write white space, a small model may write nothing else.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LIMITS = LLParserLimits(verbose_errors=False)


class JsonConstraint:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._check()

    def allowed(self) -> NDArray[np.int32]:
        mask = self._matcher.compute_bitmask()
        self._check()
        return np.frombuffer(mask, np.int32)

    def accept(self, token: int) -> bool:
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().removesuffix("<non-verbose/>").strip()
            raise Invalid(f"the schema cannot be enforced: {reason[:500]}", _WHERE)


class Grammar:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        JsonConstraint(matcher)

    def start(self) -> JsonConstraint:
        return JsonConstraint(self._matcher.deep_copy())

    def check(self, text: str) -> None:
        """Raises unless a finished text is valid against the whole schema."""


class Grammars:
    """One model's."""

    def __init__(self, tokenizer_json: str, logits: int, end_ids: list[int]) -> None:
        try:
            self._tokenizer = LLTokenizer(tokenizer_json, logits, end_ids or None)
        except ValueError as error:
            raise Invalid(f"no schema can be enforced with this tokenizer: {str(error)[:200]}", _WHERE) from None

    def compile(self, schema: dict[str, Any]) -> Grammar:
        _check_values(schema)
        text = b"".join(wire.encode(schema, wire.JSON))
        if len(text) > _MAX_BYTES:
            raise Invalid(f"the schema has {len(text):,} bytes, but the limit is {_MAX_BYTES:,}", _WHERE)
        current_context().reserve(_MEMORY_A_BYTE * len(text))
        try:
            grammar = LLMatcher.grammar_from_json_schema(text.decode(), overrides=_LAYOUT)
        except ValueError as error:
            raise Invalid(f"the schema cannot be read: {str(error)[:500]}", _WHERE) from None
        with ThreadPoolExecutor(1, "opserve-schema") as thread:
            with _SETTING_STACK:
                usual = threading.stack_size(_STACK_BYTES)
                try:
                    matcher = thread.submit(LLMatcher, self._tokenizer, grammar, log_level=0, limits=_LIMITS)
                finally:
                    threading.stack_size(usual)
            return Grammar(matcher.result())


def _check_values(schema: dict[str, Any]) -> None:
    values: list[Any] = [schema]
    for value in values:  # which grows meanwhile
        if isinstance(value, dict | list) and len(values) + len(value) <= _MAX_VALUES:
            values += value.values() if isinstance(value, dict) else value
        elif not isinstance(value, str | int | float | None):
            raise Invalid(f"the schema must be JSON within the limit of {_MAX_VALUES:,} values", _WHERE)
