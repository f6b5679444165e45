"""From a reply's text, as it comes, to its reasoning, its content and its calls."""

import re
import secrets
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property

from .arguments import ArgumentsReader, overlap
from .chat import NAME, Arguments, Call, Content, Piece, Reasoning
from .formats import Format, Thinking

_NAME_SO_FAR = re.compile(f"({NAME})?").fullmatch
_MOST_SPACES_BETWEEN_CALLS = 8


class Phase(Enum):
    START = auto()
    REASONING = auto()
    ANSWER = auto()
    """Content or a call is about to begin."""
    CONTENT = auto()
    NAME = auto()
    MIDDLE = auto()
    ARGUMENTS = auto()
    TAIL = auto()
    BETWEEN = auto()
    """Anything but another call ends the reply, as a model would only make up the results."""
    END = auto()


IN_A_CALL = Phase.NAME, Phase.MIDDLE, Phase.ARGUMENTS, Phase.TAIL


@dataclass(frozen=True)
class Plan:
    """What a reply may hold. Marker tokens are spelled as symbols."""

    start: Phase = Phase.CONTENT
    thinking: Thinking | None = None
    format: Format | None = None
    tools: Mapping[str, Mapping[str, Sequence[str]]] = field(default_factory=dict)
    """Those that may be called, with the types that their grammars give."""
    several: bool = True
    needs_call: bool = False
    has_schema: bool = False

    @cached_property
    def triggers(self) -> dict[str, str]:
        return triggers(self.format, self.tools) if self.format and self.tools else {}

    @cached_property
    def markers(self) -> list[str]:
        """The triggers that count in the middle of a text too."""
        return list(self.triggers) if self.format and self.format.marker else []


def triggers(form: Format, names: Iterable[str]) -> dict[str, str]:
    """The texts that begin a call, each with what must follow it."""
    if form.marker:
        return {form.marker: form.lead.removeprefix(form.marker)}
    return {head + name + form.middle[0]: form.middle[1:] for name in names for head in (form.head, form.other_head)}


class ReplyReader:
    """Its pieces add up to the same however the text is split. Each step reads a little, and says whether it could."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self.phase = plan, plan.start
        self.held = ""
        """The text that is not read yet. Until a call's name ends, that is all of the call."""
        self.lead = plan.format.lead if plan.format else ""
        """What comes before the next name."""
        self.after_name = ""
        """What had come after the last name by the time that it was known."""
        self.calls: list[Call] = []
        """The whole ones."""
        self.has_reasoned = False
        self._space = ""  # which belongs to the text only if more of that follows
        self._drops_space = plan.start in (Phase.REASONING, Phase.ANSWER)
        self._pieces: list[Piece] = []
        self._call, self._json = Call("", ""), list[str]()
        self.arguments: ArgumentsReader | None = None

    def read(self, text: str) -> list[Piece]:
        """Takes one token's text."""
        if self.phase is Phase.BETWEEN and not text:
            self.phase = Phase.END
        self.held += text
        while _STEPS[self.phase](self):
            pass
        pieces, self._pieces = self._pieces, []
        return pieces

    def end(self) -> list[Piece]:
        """What is left once no token follows."""
        if self.phase is Phase.REASONING:
            self._write(Reasoning, len(self.held))
        elif self.phase in (Phase.START, Phase.ANSWER, Phase.CONTENT) and not self._plan.needs_call:
            self._write(Content, len(self.held), keeps_space=True)
        return self._pieces

    def _go(self, phase: Phase, skipped: str = "") -> bool:
        self.phase, self.held = phase, self.held[len(skipped) :]
        if skipped:
            self._space, self._drops_space = "", True
        return True

    def _skip_space(self) -> None:
        text = self.held.lstrip()
        self._space += "" if self._drops_space else self.held[: len(self.held) - len(text)]
        self.held = text

    def _write(self, kind: type[Content | Reasoning], length: int, keeps_space: bool = False) -> None:
        text, self.held = self.held[:length], self.held[length:]
        text = text.lstrip() if self._drops_space else text
        words = text if keeps_space else text.rstrip()
        if words or (keeps_space and self._space):
            self._pieces.append(kind(self._space + words))
            self._space, self._drops_space = "", False
            self.has_reasoned |= kind is Reasoning
        self._space += text[len(words) :]

    def _write_until(self, kind: type[Content | Reasoning], markers: list[str]) -> str | None:
        """The marker that it has met, if any."""
        if found := [(at, marker) for marker in markers if (at := self.held.find(marker)) >= 0]:
            self._write(kind, min(found)[0])
            return min(found)[1]
        undecided = max((overlap(self.held, marker) for marker in markers), default=0)
        self._write(kind, len(self.held) - undecided, keeps_space=not markers)
        return None

    def _start(self) -> bool:
        self._skip_space()
        if thinking := self._plan.thinking:
            if self.held.startswith(thinking.open):
                return self._go(Phase.REASONING, thinking.open)
            if thinking.open.startswith(self.held):
                return False
        return self._go(Phase.ANSWER)

    def _reasoning(self) -> bool:
        assert self._plan.thinking
        close = self._plan.thinking.close
        if (marker := self._write_until(Reasoning, [close, *self._plan.markers])) is None:
            return False
        return self._go(Phase.ANSWER, close) if marker == close else self._go(Phase.NAME)

    def _answer(self) -> bool:
        self._skip_space()
        if self.held.startswith(tuple(self._plan.triggers)):
            self.lead = self.lead if self._format.marker or self.held.startswith(self.lead) else self._format.other_head
            return self._go(Phase.NAME)
        is_open = not self.held or any(trigger.startswith(self.held) for trigger in self._plan.triggers)
        return not is_open and self._go(Phase.CONTENT)

    def _content(self) -> bool:
        markers = [] if self._plan.has_schema else self._plan.markers
        return self._write_until(Content, markers) is not None and self._go(Phase.NAME)

    @property
    def _format(self) -> Format:
        assert self._plan.format
        return self._plan.format

    def _name(self) -> bool:
        if not self.held.startswith(self.lead):
            return not self.lead.startswith(self.held) and self._go(Phase.END)
        if _NAME_SO_FAR(rest := self.held[len(self.lead) :]):
            return False
        if not (found := re.match(NAME, rest)) or (name := found[0]) not in self._plan.tools:
            return self._go(Phase.END)
        self._call, self._json = Call(_new_id(self._format), name), []
        self._pieces.append(self._call)
        self.arguments = ArgumentsReader(self._format.notation, self._plan.tools[name])
        self.after_name = rest[len(name) :]
        return self._go(Phase.MIDDLE, self.lead + name)

    def _middle(self) -> bool:
        before, middle, _ = self.held.partition(self._format.middle) if self._format.middle else ("", "", "")
        return middle == self._format.middle and self._go(Phase.ARGUMENTS, before + middle)

    def _arguments(self) -> bool:
        assert self.arguments
        self._add_json(self.arguments.read(self.held))
        if self.arguments.is_malformed:
            return self._go(Phase.END)
        self.held = self.arguments.rest if self.arguments.is_done else ""
        return self.arguments.is_done and self._go(Phase.TAIL)

    def _add_json(self, text: str) -> None:
        if text:
            self._json.append(text)
            self._pieces.append(Arguments(text))

    def _tail(self) -> bool:
        form = self._format
        last, other = form.endings(self._plan.several)
        found = [(at, ending) for ending in (last, other) if ending is not None and (at := self.held.find(ending)) >= 0]
        if not found:
            return False
        at, ending = min(found)
        self._add_json("}")
        self.calls.append(replace(self._call, arguments="".join(self._json)))
        self._go(Phase.END, self.held[:at] + ending)
        self._space, self._drops_space = "", False
        if ending == other:
            self.lead = (form.tail + (form.separator or "") + form.head).removeprefix(ending)
            self.phase = Phase.NAME
        elif self._plan.several and form.marker and not form.closing:
            self.phase = Phase.BETWEEN
        return True

    def _between(self) -> bool:
        self._skip_space()
        marker = self._format.marker
        if len(self._space) > _MOST_SPACES_BETWEEN_CALLS or not marker.startswith(self.held[: len(marker)]):
            return self._go(Phase.END)
        return self.held.startswith(marker) and self._go(Phase.NAME)


_STEPS: dict[Phase, Callable[[ReplyReader], bool]] = {
    Phase.START: ReplyReader._start,
    Phase.REASONING: ReplyReader._reasoning,
    Phase.ANSWER: ReplyReader._answer,
    Phase.CONTENT: ReplyReader._content,
    Phase.NAME: ReplyReader._name,
    Phase.MIDDLE: ReplyReader._middle,
    Phase.ARGUMENTS: ReplyReader._arguments,
    Phase.TAIL: ReplyReader._tail,
    Phase.BETWEEN: ReplyReader._between,
    Phase.END: lambda _: False,
}


def _new_id(form: Format) -> str:
    if form.needs_short_ids:
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return f"call_{secrets.token_hex(12)}"
