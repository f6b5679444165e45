"""Keeps a reply to its plan. Free text costs nothing, and a tool's grammar binds from the end of its name."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import astuple, dataclass
from functools import reduce
from os.path import commonprefix

import numpy as np

from opserve.context import current_context

from ..grammars import Grammar, JsonConstraint, Mask, Tokens, clear, has
from .arguments import overlap
from .chat import Arguments, Call
from .reader import IN_A_CALL, Phase, Plan, ReplyReader

_BEGINNING = Phase.START, Phase.ANSWER
_GAP = "\n\n"  # the most that may stand between reasoning and an answer that is bound
_SHARED_BYTES = 8  # the triggers of all tools start with the same
_RECENT_CHARS = 256  # more than any trigger has


@dataclass(frozen=True)
class Rules:
    plan: Plan
    tokens: Tokens
    tools: Mapping[str, Grammar]
    schema: Grammar | None
    may_reason: bool
    """Whether reasoning may open before an answer that is bound."""
    budget: int | None
    """The most tokens of reasoning."""
    barred: list[str]
    """Markers that the reply must not have."""


class Guide:
    """One choice's. Its calls are on the worker's thread, for every token."""

    def __init__(self, rules: Rules, spell: Callable[[int], str]) -> None:
        """`spell` gives each token's text, just as the choice's own reader gets it."""
        self._rules, self._plan, self._tokens, self._spell = rules, rules.plan, rules.tokens, spell
        self._reader, self._context = ReplyReader(rules.plan), current_context()
        self._is_bound = rules.plan.needs_call or rules.plan.has_schema
        self._recent, self._gap, self._reasoned = "", "", 0
        self._call: tuple[str, JsonConstraint] | None = None
        self._text = rules.schema.start() if rules.schema else None
        self._text_mask: Mask | None = None
        self._has_text = False

    def allowed(self) -> Mask | None:
        reader = self._reader
        if reader.phase in IN_A_CALL[1:]:
            assert self._call and reader.arguments
            return self._call[1].allowed(reader.arguments.quote.encode())
        if reader.phase is Phase.CONTENT and self._text:
            return self._text.allowed()
        if (choices := self._choices()) is None:
            barred = [*self._overruns(), *self._tokens.end_ids * (self._is_bound and reader.phase is Phase.REASONING)]
            return self._tokens.without(barred) if barred else None
        masks = [self._tokens.only([token for texts in choices for token in self._first_tokens(texts)])]
        if reader.held.startswith(reader.lead) and (name := reader.held[len(reader.lead) :]) in self._rules.tools:
            masks.append(self._start_call(name).allowed())
        if self._rules.schema and reader.phase in _BEGINNING and (self._has_text or not reader.held):
            self._text = self._text or self._rules.schema.start(self._context)
            self._text_mask = clear(self._text.allowed().copy(), list(self._overruns()))
            masks.append(self._text_mask)
        return reduce(np.bitwise_or, masks)

    def _choices(self) -> list[list[str]] | None:
        """The texts of which one must come next, in groups that start alike. None where the model is free."""
        reader, thinking, budget = self._reader, self._plan.thinking, self._rules.budget
        if thinking and reader.phase is Phase.REASONING and budget is not None and self._reasoned >= budget:
            return [[thinking.close[overlap(self._recent, thinking.close) :]]]
        if not (reader.phase is Phase.NAME or (self._is_bound and reader.phase in _BEGINNING)):
            return None
        groups = [[reader.lead + name for name in self._rules.tools]]
        if thinking and reader.phase is Phase.START and self._rules.may_reason:
            groups.append([thinking.open])
        groups += [[self._gap[:length]] for length in range(1, len(self._gap) + 1)]
        return [[text[len(reader.held) :] for text in texts if text.startswith(reader.held)] for texts in groups]

    def _first_tokens(self, texts: list[str]) -> Iterator[int]:
        """Where there is no choice of text, the model gets the tokens that it was trained on."""
        if len(sure := self._tokens.spell(commonprefix(texts))) > 1:  # noqa: RUF071
            return iter(sure[:1])
        return (token for text in texts for token in self._tokens.starts_of(text.encode() + b" "))

    def _overruns(self) -> Iterator[int]:
        """The tokens that would write a barred marker, or one that binds and then what cannot follow it."""
        plan, phase = self._plan, self._reader.phase
        followers: dict[str, str | None] = dict.fromkeys(self._rules.barred)
        if plan.markers or phase in _BEGINNING:
            followers |= plan.triggers
        if plan.thinking and phase is Phase.REASONING and self._is_bound:
            followers[plan.thinking.close] = _GAP
        if plan.thinking and self._rules.budget == 0:
            # It may open, to be closed at once. If denied that, a model could spell the marker out and reason anyway.
            symbols = (text[0] for text in astuple(plan.thinking) if not text[0].isprintable())
            followers |= {plan.thinking.open: _GAP} if phase is Phase.START else dict.fromkeys(symbols)
        for marker, follower in followers.items():
            if len(marker) == 1 and follower is not None:  # a token, which holds nothing more
                continue
            whole, rest = marker.encode(), marker[overlap(self._recent, marker) :].encode()
            completing = [] if rest == whole else self._tokens.starting_with(rest)
            for wanted, tokens in (rest, completing), (whole, self._tokens.holding(whole[:_SHARED_BYTES])):
                for token in tokens:
                    _, found, more = self._tokens.spellings[token].partition(wanted)
                    if found and (follower is None or not follower.encode().startswith(more)):
                        yield token

    def _start_call(self, name: str) -> JsonConstraint:
        if not self._call or self._call[0] != name:
            self._end_call()
            self._call = name, self._rules.tools[name].start(self._context, "tools")
        return self._call[1]

    def _end_call(self) -> None:
        if self._call:
            self._call[1].close()
        self._call = None

    def forced(self) -> list[int]:
        phase = self._reader.phase
        if self._call and phase in IN_A_CALL[1:]:
            return self._call[1].forced()
        if self._text and phase is Phase.CONTENT:
            return self._text.forced()
        texts = [text for group in self._choices() or () for text in group]
        return [] if self._text else self._tokens.spell(commonprefix(texts))  # noqa: RUF071

    def accept(self, token: int) -> bool:
        """Whether the reply is now complete."""
        reader, text = self._reader, self._spell(token)
        before, calls = reader.phase, len(reader.calls)
        pieces = reader.read(text)
        self._recent = (self._recent + text)[-_RECENT_CHARS:]
        self._reasoned += before is Phase.REASONING
        has_closed = before is Phase.REASONING and reader.phase is Phase.ANSWER
        self._gap = _GAP if has_closed else self._gap[len(text) :] if text.isspace() else ""

        as_json = "".join(piece.text for piece in pieces if isinstance(piece, Arguments)).encode()
        if len(reader.calls) > calls:
            self._end_call()
        elif started := next((piece for piece in pieces if isinstance(piece, Call)), None):
            for each in self._tokens.spell(reader.after_name):
                self._start_call(started.name).accept(each, as_json)
                as_json = b""
        elif self._call and before in IN_A_CALL[1:]:
            self._call[1].accept(token, as_json)
        return self._follow_schema(token, before) or reader.phase is Phase.END

    def _follow_schema(self, token: int, before: Phase) -> bool:
        """A text may start as a marker does, so it is followed for as long as it can be the schema's."""
        mask, self._text_mask = self._text_mask, None
        if not self._text:
            return False
        if self._reader.phase not in IN_A_CALL and (before is Phase.CONTENT or (mask is not None and has(mask, token))):
            self._has_text = True
            return self._text.accept(token)
        if self._has_text:
            self._text.close()
            self._text, self._has_text = None, False
        return False
