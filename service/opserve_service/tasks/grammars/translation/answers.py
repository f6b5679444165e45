"""What the server asks of the sandbox."""

from dataclasses import asdict
from functools import lru_cache
from time import process_time
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from .calls import CallTranslator
from .matchers import limits, new_matcher, reason
from .notations import Notation
from .translator import Patterns, Translator
from .validation import Document

# The server compiles what has passed its trial here, and cannot be stopped meanwhile.
_MAX_GRAMMAR_BYTES = 2 << 20
_TRIAL_STATES = 16_000
_BYTES = LLTokenizer("byte")

_document = lru_cache(16)(Document)


def answer(schema: str, text: str | None, call: dict[str, Any] | None = None) -> Any:
    """The rule that a text breaks, if any. Without a text, the translation of the schema, or of a `call` with it."""
    start, document = process_time(), _document(schema)
    if text is not None:
        return document.fault(text)
    # The strictest grammar is first. Each other one has fewer patterns, for a text that proves too costly to follow.
    grammars, follows, compiling = [], Patterns.INTRICATE, 0.0
    while True:
        translator = Translator(document, _is_usable, follows)
        if call:
            notation = Notation.from_json(call["notation"])
            translator = CallTranslator(document, _is_usable, follows, notation, call["around"])
        if (grammar := translator.grammar()) is None:
            raise ValueError(f"no {'arguments are' if call else 'JSON value is'} valid against it")
        tried = process_time()
        if not (fault := _trial(grammar)):
            grammars.append({"text": grammar, "is_intricate": translator.followed == Patterns.INTRICATE})
        compiling += process_time() - tried
        if translator.followed == Patterns.NONE:
            break
        follows = Patterns(translator.followed - 1)
    if not grammars:
        raise ValueError(f"it is too complex: {fault}")
    has_sets = any(outline.is_set for outline in translator.outlines)
    return {
        "grammars": grammars,
        "outlines": list(map(asdict, translator.outlines)) if has_sets else [],
        "types": translator.types if isinstance(translator, CallTranslator) else {},
        "seconds": process_time() - start,
        "compile_seconds": compiling,
    }


def _trial(grammar: str) -> str:
    if len(grammar) > _MAX_GRAMMAR_BYTES:
        return f"its grammar has {len(grammar):,} bytes, but the limit is {_MAX_GRAMMAR_BYTES:,}"
    matcher = new_matcher(_BYTES, grammar, _TRIAL_STATES)
    matcher.compute_bitmask()
    return reason(matcher)


@lru_cache(256)
def _is_usable(terminal: str) -> bool | None:
    grammar = f'%llguidance {{"no_forcing": true}}\nstart: T\nT: "<" ({terminal}) ">"'
    matcher = LLMatcher(_BYTES, grammar, log_level=0, limits=limits(_TRIAL_STATES))
    matcher.compute_bitmask()
    return not matcher.is_error() or (False if matcher.get_error().startswith("NoExtension") else None)
