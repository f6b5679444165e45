"""One choice's way through a grammar. Its calls are on the worker's thread, for every token."""

from time import perf_counter
from typing import Any

import numpy as np
from llguidance import LLMatcher

from opserve.context import Context, checked, reserving
from opserve.errors import Invalid

from .repeats import Repeats
from .tokens import Mask, Tokens, clear, has
from .translation.matchers import new_matcher, reason

# llguidance adds states to its lexer as a text goes on, up to a limit that is fixed when it compiles. So a choice
# starts under a low limit, and if it gets there it reserves more memory and starts over under the next.
_STATE_LIMITS: tuple[int, ...] = (1_000, 4_000, 16_000, 64_000, 256_000)
_BYTES_A_STATE, _BYTES_A_STATE_AND_TERMINAL = 1024, 4
_COMPILED_BYTES, _COMPILED_BYTES_A_CHAR = 128 << 10, 48
_BYTES_A_TOKEN, _BYTES_A_TOKEN_AND_RULE = 512, 16
_RESERVED_TOKENS = 32
BRIEF_SECONDS = 0.02
_MAX_PROBES = 32


class Matchers:
    """A grammar at its start, compiled under each limit on its states."""

    def __init__(self, tokens: Tokens, text: str, is_intricate: bool) -> None:
        self._tokenizer, self._text = tokens.tokenizer, text
        # An intricate pattern may never stop adding states, and each is larger.
        self.limits = _STATE_LIMITS[:3] if is_intricate else _STATE_LIMITS
        self._bytes_a_state = _BYTES_A_STATE * (3 if is_intricate else 1) + _BYTES_A_STATE_AND_TERMINAL * text.count(
            "\nT"
        )
        self.bytes_a_token = _BYTES_A_TOKEN + _BYTES_A_TOKEN_AND_RULE * text.count("\n")
        self._compiled: dict[int, LLMatcher] = {}
        compiled_bytes = _COMPILED_BYTES + _COMPILED_BYTES_A_CHAR * len(text)
        with reserving(3 * compiled_bytes):
            start = perf_counter()
            self._under(self.limits[0])
            if perf_counter() - start > BRIEF_SECONDS:  # too long to be left to the worker's thread
                self.limits = self.limits[::2]
                for limit in checked(self.limits):
                    self._under(limit)
        self.nbytes = len(self.limits) * compiled_bytes

    def _under(self, limit: int) -> LLMatcher:
        if limit not in self._compiled:
            self._compiled[limit] = new_matcher(self._tokenizer, self._text, limit)
        return self._compiled[limit]

    def copy_bytes(self, limit: int) -> int:
        """Copies share the rules."""
        return 4 * len(self._text) + self._bytes_a_state * limit

    def copy(self, limit: int) -> LLMatcher:
        return self._under(limit).deep_copy()


class JsonConstraint:
    def __init__(
        self, context: Context, tokens: Tokens, grammars: list[Matchers], outlines: list[dict[str, Any]], where: str
    ) -> None:
        """Each grammar is looser than the one before, and takes over if that is too costly to follow."""
        self._tokens, self._context, self._where = tokens, context, where
        self._untried = [(grammar, limit) for grammar in grammars for limit in grammar.limits]
        self._repeats = Repeats(outlines) if outlines else None
        self._accepted: list[int] = []
        self._matcher_bytes = self._reserved = 0
        self._take_next()

    def _take_next(self) -> None:
        self._grammar, limit = self._untried.pop(0)
        more = max(self._grammar.copy_bytes(limit) - self._matcher_bytes, 0)
        self._reserve(more)
        self._matcher_bytes += more
        self._matcher = self._grammar.copy(limit)

    def _reserve(self, nbytes: int) -> None:
        self._context.check()  # the worker may be in a step of a request that has ended, and has given all back
        self._context.reserve(nbytes)
        self._reserved += nbytes

    def close(self) -> None:
        """Gives its memory back before the request ends."""
        self._reserve(-self._reserved)

    def _start_over(self) -> None:
        if "states" not in (cause := reason(self._matcher)):
            self._untried = [(grammar, limit) for grammar, limit in self._untried if grammar is not self._grammar]
        if not self._untried:
            raise Invalid(f"the schema is too complex to follow: {cause}", self._where)
        self._take_next()
        for token in self._accepted:
            self._matcher.consume_token(token)

    def allowed(self, quote: bytes = b'"') -> Mask:
        """`quote` is what would close a string here."""
        mask = self._mask()
        if self._repeats and (endings := [ending.replace(b'"', quote) for ending in self._repeats.endings()]):
            narrower = self._without(mask, endings)
            starts = (token for ending in endings for token in self._tokens.starts_of(ending) if has(narrower, token))
            probes = list(dict.fromkeys(starts))[:_MAX_PROBES]
            clear(narrower, [token for token in probes if self._traps(token, endings)])
            mask = narrower if narrower.any() else mask  # the check of the whole text then names the repeat
        if self._matcher.is_error():
            self._start_over()
            return self.allowed(quote)
        return mask

    def _mask(self) -> Mask:
        return np.frombuffer(self._matcher.compute_bitmask(), np.int32, (len(self._tokens.spellings) + 31) // 32)

    def _without(self, mask: Mask, endings: list[bytes]) -> Mask:
        return clear(mask.copy(), [token for ending in endings for token in self._tokens.starting_with(ending)])

    def _traps(self, token: int, endings: list[bytes]) -> bool:
        """Whether the grammar leaves nothing but a repeat after this token, as after a code's last letter."""
        spelling = self._tokens.spellings[token]
        rests = [ending[len(spelling) :] for ending in endings if ending.startswith(spelling)]
        self._matcher.consume_token(token)
        is_trap = self._matcher.compute_ff_bytes().startswith(tuple(rests))
        if not is_trap and min(map(len, rests)) == 1:
            is_trap = not self._without(self._mask(), rests).any()
        self._matcher.rollback(1)
        return is_trap

    def forced(self) -> list[int]:
        return self._matcher.compute_ff_tokens()  # the next mask would work them out too

    def accept(self, token: int, as_json: bytes | None = None) -> bool:
        """Whether the text is now complete. In another notation, `as_json` is what the token adds to the value."""
        if len(self._accepted) % _RESERVED_TOKENS == 0:
            self._reserve(_RESERVED_TOKENS * self._grammar.bytes_a_token)
        self._accepted.append(token)
        self._matcher.consume_token(token)
        while self._matcher.is_error():
            self._start_over()
        if self._repeats:
            self._repeats.add(self._tokens.spellings[token] if as_json is None else as_json)
        return self._matcher.is_stopped()
