"""How models write their tool calls and their reasoning, as data. Parsers, grammars and probes are derived from it."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, TypeVar

from ..grammars import CallSyntax
from ..grammars.translation.notations import DOUBLE, JSON, SINGLE, Members, Notation, Quotes

T = TypeVar("T")

ID = "{id}"
"""Stands for the nine letters and digits of a call's id."""


@dataclass(frozen=True)
class Format:
    """A call is its head, name, middle, arguments and tail. Calls stand between the opening and the closing."""

    marker: str
    """What begins the calls. Without one, a reply is a call if it begins as one does."""
    head: str
    middle: str
    tail: str
    separator: str | None
    """None if there can be only one."""
    opening: str = ""
    closing: str = ""
    notation: Notation = JSON
    early_id: str = ""
    late_id: str = ""
    """Before the middle and before the tail. A model may leave them out."""
    other_head: str = ""
    """One that models write too, where there is no marker to hold them to the template's."""
    needs_short_ids: bool = False
    """Whether its templates refuse a call's id unless that is nine letters and digits."""

    @property
    def lead(self) -> str:
        """All that comes before the first name."""
        return self.opening + self.head

    def endings(self, several: bool) -> tuple[str, str | None]:
        """What ends the last call, and in a list of `several`, any other. A space goes with the token after it."""
        goes_on = several and self.closing and self.separator
        return self.tail + self.closing, self.tail + goes_on.rstrip() if goes_on else None

    def syntax(self, several: bool) -> CallSyntax:
        def terminal(optional: str, texts: Iterable[str | None]) -> str:
            choice = " | ".join(json.dumps(text) for text in texts if text)
            numbered = " /[a-zA-Z0-9]{9}/ ".join(map(json.dumps, optional.split(ID)))
            return choice and (f"({numbered})? " if optional else "") + f"({choice})"

        # One token may end a call and its line.
        line = self.tail + self.separator if self.separator and not self.closing else None
        after = terminal(self.late_id, [*self.endings(several), line])
        return CallSyntax(self.notation, (terminal(self.early_id, [self.middle]), after))

    def write(self, calls: Iterable[tuple[str, str, dict[str, Any]]]) -> str:
        """Each is an id, a name and arguments."""
        written = (
            f"{self.head}{name}{self.early_id.replace(ID, number)}{self.middle}"
            f"{self.notation.write(arguments, self.notation.outer)}{self.late_id.replace(ID, number)}{self.tail}"
            for number, name, arguments in calls
        )
        return self.opening + ("\n" if self.separator is None else self.separator).join(written) + self.closing


_NAMED, _WITH_ARGUMENTS, _LATE_ID = '{"name": "', '", "arguments": ', f', "id": "{ID}"'
_WORDS = "true", "false", "null"
_PYTHONS_WORDS = "True", "False", "None"
_TAGS = Members("", "\n<parameter=", ">\n", "\n</parameter>", "", "\n</function>", has_bare_names=True)
_KEYWORDS = Members("(", colon="=", close=")", has_bare_names=True)
_TIGHT = Members(colon=":", comma=",", has_bare_names=True)

HERMES = Format("<tool_call>", "<tool_call>\n" + _NAMED, _WITH_ARGUMENTS, "}\n</tool_call>", "\n")
XML = Format("<tool_call>", "<tool_call>\n<function=", ">", "\n</tool_call>", "\n", notation=Notation(outer=_TAGS))
GEMMA = Format(
    "<|tool_call>",
    "<|tool_call>call:",
    "",
    "<tool_call|>",
    "",
    notation=Notation((Quotes('<|"|>', '<|"|>', "raw"),), (*_WORDS, "None"), _TIGHT, _TIGHT),
)
BARE_JSON = Format("", _NAMED, '", "parameters": ', "}", None, other_head='{"type": "function", "name": "')
MISTRAL = Format("[TOOL_CALLS]", "[TOOL_CALLS]", "[ARGS]", "", "", needs_short_ids=True)
MISTRAL_LIST = Format("[TOOL_CALLS]", _NAMED, _WITH_ARGUMENTS, "}", ", ", "[TOOL_CALLS][", "]", needs_short_ids=True)
GRANITE_3 = replace(MISTRAL_LIST, marker="<|tool_call|>", opening="<|tool_call|>[", needs_short_ids=False)
PYTHON = Format(
    "<|tool_call_start|>",
    "",
    "",
    "",
    ", ",
    "<|tool_call_start|>[",
    "]<|tool_call_end|>",
    Notation((DOUBLE, SINGLE), _PYTHONS_WORDS + _WORDS, outer=_KEYWORDS),
)
FORMATS = (
    HERMES,
    XML,
    GEMMA,
    MISTRAL,
    replace(MISTRAL, early_id=f"[CALL_ID]{ID}"),
    MISTRAL_LIST,
    replace(MISTRAL_LIST, late_id=_LATE_ID),
    PYTHON,
    BARE_JSON,
)
FAMILIES = {
    PYTHON.marker: PYTHON,
    GEMMA.marker: GEMMA,
    "<|tool_call|>": GRANITE_3,
    MISTRAL.middle: MISTRAL,
    MISTRAL.marker: MISTRAL_LIST,
    "<function=": XML,
    HERMES.marker: HERMES,
    "<|python_tag|>": BARE_JSON,
}
"""By the first of these that its template or its tokenizer has, the format of a model whose template writes none."""


def between(opening: str, closing: str) -> tuple[Format, ...]:
    """The formats that some models write between tags of their own. The first is Hermes'."""
    tags = {HERMES.marker: opening, "</tool_call>": closing}
    listed = replace(MISTRAL_LIST, marker=opening, opening=f"{opening}[", closing=f"]{closing}")
    return respelled(HERMES, tags), respelled(XML, tags), listed, replace(listed, late_id=_LATE_ID)


@dataclass(frozen=True)
class Thinking:
    open: str
    close: str


THINKINGS = (
    Thinking("<think>", "</think>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|channel>thought", "<channel|>"),
)


def respelled(value: T, spellings: dict[str, str]) -> T:
    """A format or a way of thinking, with other text for its markers."""
    names = re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")
    changed: T = _mapped(value, lambda text: names.sub(lambda name: spellings[name[0]], text))
    return changed


def _mapped(value: Any, change: Callable[[str], str]) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{field.name: _mapped(getattr(value, field.name), change) for field in fields(value)})
    if isinstance(value, tuple):
        return tuple(_mapped(item, change) for item in value)
    return change(value) if isinstance(value, str) else value
