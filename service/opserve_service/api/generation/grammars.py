"""JSON schemas, which llguidance turns into a mask of the tokens that may come next."""

from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from opserve import wire
from opserve.errors import Invalid

_WHERE = "response_format"
_MAX_SCHEMA_BYTES = 256 << 10
# Left free to write white space, a small model may write nothing else.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LIMITS = LLParserLimits(verbose_errors=False)


class JsonConstraint:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._check()

    @classmethod
    def of(cls, schema: dict[str, Any], tokenizer: LLTokenizer) -> "JsonConstraint":
        text = b"".join(wire.encode(schema, wire.JSON))
        if len(text) > _MAX_SCHEMA_BYTES:
            raise Invalid(f"the schema has {len(text):,} bytes, but the limit is {_MAX_SCHEMA_BYTES:,}", _WHERE)
        try:
            grammar = LLMatcher.grammar_from_json_schema(text.decode(), overrides=_LAYOUT)
        except ValueError as error:
            raise Invalid(f"the schema cannot be read: {str(error)[:500]}", _WHERE) from None
        return cls(LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS))

    def copy(self) -> "JsonConstraint":
        return JsonConstraint(self._matcher.deep_copy())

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
            raise Invalid(f"the schema cannot be enforced: {self._matcher.get_error()[:500]}", _WHERE)
