"""Starts llguidance on a grammar, under the same limits in a sandbox's trial as in the server."""

import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# It recurses along a chain of rules, and an overflow would end the process.
_STACK_BYTES = 128 << 20
_SETTING_STACK = threading.Lock()


def limits(max_states: int) -> LLParserLimits:
    """A row has two items for each optional property. At worst, a mask takes time for each item of each row."""
    return LLParserLimits(
        max_items_in_row=4500,
        step_max_items=30_000,
        step_lexer_fuel=1_000_000,
        max_lexer_states=max_states,
        precompute_large_lexemes=False,
        verbose_errors=False,
    )


def new_matcher(tokenizer: LLTokenizer, grammar: str, max_states: int) -> LLMatcher:
    with ThreadPoolExecutor(1, "opserve-schema") as thread, _SETTING_STACK:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            matcher = thread.submit(LLMatcher, tokenizer, grammar, log_level=0, limits=limits(max_states))
        finally:
            threading.stack_size(usual)
    return matcher.result()


def reason(matcher: LLMatcher) -> str:
    return matcher.get_error().partition("\n")[0][:200]
