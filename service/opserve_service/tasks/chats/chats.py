"""One model's chats: from a chat to its prompt, and to the plan of its reply."""

import json
import re
import secrets
from collections.abc import Iterator
from dataclasses import replace
from time import monotonic

from opserve.context import checked
from opserve.errors import Invalid, TooLarge
from opserve.text import TextConfig
from opserve.wire import Array

from ...scheduler import Steps
from ..grammars import Grammar, Grammars
from ..templates import ChatTemplate, Rendering
from .chat import MAX_TOOLS, NAME, Chat, Json
from .formats import respelled
from .guide import Rules
from .messages import RESULT, for_template
from .reader import Phase, Plan, triggers
from .style import Style, find_style

_MAX_TOOL_CHARS = 1 << 20
_MAX_TRANSLATING_SECONDS = 10
_HANGING_SECONDS = 2  # once a probe has failed so slowly, no more with tools are tried
# No string of a grammar has these, and none is a space.
_SYMBOLS = [*map(chr, range(0x03, 0x09)), *map(chr, range(0x0E, 0x1C))]


class Chats:
    def __init__(self, template: ChatTemplate, config: TextConfig) -> None:
        """It renders some probes, which takes a few milliseconds."""
        self._template, self._hangs = template, False
        controls = template.controls.ids
        self.style = find_style(self._probe, config.chat_template or "", controls, config.response_template)
        texts = repr((self.style.format, self.style.thinking))
        self._markers = [name for name in controls if name in texts and name.isprintable()][: len(_SYMBOLS)]
        self._spellings = dict(zip(self._markers, _SYMBOLS, strict=False))
        self.symbols = {controls[name]: symbol for name, symbol in self._spellings.items()}
        """By marker token, the character that stands for it in a reply, and that no text can forge."""
        self._format, self._thinking = respelled((self.style.format, self.style.thinking), self._spellings)

    def _probe(self, messages: list[Json], tools: list[Json] | None) -> str:
        start = monotonic()
        try:
            return "" if tools and self._hangs else self._template.render({"messages": messages, "tools": tools}).text
        except Invalid:
            self._hangs |= monotonic() - start > _HANGING_SECONDS
            return ""

    def prompt(self, chat: Chat, where: str, enough: int) -> Steps[tuple[Array, Phase]]:
        """Its tokens, and where its reply begins."""
        rendering, start = self._opened(chat, self._rendering(chat, where))
        return (yield from self._template.controls.encode(rendering, enough)), start

    def _rendering(self, chat: Chat, where: str) -> Rendering:
        if not chat.messages:
            raise Invalid("there is no message to answer", where)
        _check_tools(chat)
        style = self.style
        if style.format is None and (chat.tools or any(message.calls for message in chat.messages)):
            raise Invalid("the model's chat template writes tool calls in a form that opserve cannot read", "tools")
        if chat.continues and (chat.messages[-1].role != "assistant" or chat.messages[-1].calls):
            raise Invalid("only an assistant's message without calls can be continued", where)
        try:
            return self._render(chat, style, where)
        except Invalid as error:
            if not (chat.tools and style.shows_tools):
                raise
            try:  # a template may know only the simplest schemas
                return self._render(chat, replace(style, shows_tools=False), where)
            except Invalid:
                raise error from None

    def _opened(self, chat: Chat, rendering: Rendering) -> tuple[Rendering, Phase]:
        """Reasoning that the template opens although it is turned off is closed at once."""
        if chat.continues:
            return rendering, Phase.CONTENT
        if not (thinking := self.style.thinking):
            return rendering, Phase.START if chat.tools else Phase.CONTENT
        end = rendering.masked[-256:].rstrip()
        if not end.endswith(thinking.open):
            return rendering, Phase.ANSWER if end.endswith(thinking.close) else Phase.START
        if chat.reasoning_effort != "none":
            return rendering, Phase.REASONING
        line = "\n" * rendering.text.endswith("\n")
        return rendering.changed(lambda text: text + line + thinking.close + 2 * line), Phase.ANSWER

    def _render(self, chat: Chat, style: Style, where: str) -> Rendering:
        """The markers that opserve itself puts into content pass through the template under secret names."""
        secret, controls = secrets.token_hex(16), self._template.controls.ids
        own = [*self._markers, *(name for text in RESULT if (name := text.strip()) in controls)]
        disguises = {name: f"{secret}{number}_" for number, name in enumerate(own)}
        if chat.continues:
            *earlier, last = chat.messages
            chat = replace(chat, messages=[*earlier, replace(last, content=f"{last.content}{secret}_")])
        given = _switches(chat.reasoning_effort) | dict(chat.variables)
        given |= {"add_generation_prompt": False} if chat.continues else {}
        try:
            given |= for_template(chat, style, *respelled((style.format, RESULT), disguises))
        except RecursionError:
            raise Invalid("a call's arguments are nested too deeply to be written", where) from None
        rendering = self._template.render(given, where)
        if chat.continues and f"{secret}_" not in rendering.text:
            raise Invalid("the model's chat template does not show the message that is to be continued", where)

        def revealed(text: str) -> str:
            return re.sub(f"{secret}([0-9]+)_", lambda found: own[int(found[1])], text.partition(f"{secret}_")[0])

        return rendering.changed(revealed)

    def rules(self, chat: Chat, start: Phase, schema: Grammar | None, grammars: Grammars) -> Steps[Rules]:
        form, thinking = self._format, self._thinking
        several, tools = (
            not chat.tool_choice.is_once and bool(form and form.separator is not None),
            dict[str, Grammar](),
        )
        if form:
            syntax, seconds = form.syntax(several), 0.0
            for index in _callable(chat):
                tool, where = chat.tools[index], f"tools[{index}]"
                try:
                    grammar = grammars.compile(tool.schema, syntax, where)
                except Invalid as error:
                    raise Invalid(f'for the tool "{tool.name}", {error.message}', where) from None
                if (seconds := seconds + grammar.seconds) > _MAX_TRANSLATING_SECONDS:
                    limit = f"{_MAX_TRANSLATING_SECONDS} s"
                    raise Invalid(f"the tools' schemas take over {limit} to translate, which is the limit", "tools")
                tools[tool.name] = grammar
                yield
        needs_call, is_off = chat.tool_choice.mode == "required", chat.reasoning_effort == "none"
        schema = None if needs_call else schema
        if start is Phase.CONTENT and (needs_call or schema):
            start = Phase.ANSWER
        types = {name: grammar.types for name, grammar in tools.items()}
        plan = Plan(start, thinking, form, types, several, needs_call, schema is not None)
        barred = list(triggers(form, (tool.name for tool in chat.tools))) if form and chat.tools and not tools else []
        budget = 0 if is_off else chat.reasoning_budget
        return Rules(plan, grammars.tokens, tools, schema, self.style.is_reasoner and not is_off, budget, barred)

    def free_plan(self, chat: Chat, start: Phase) -> Plan | None:
        """The plan of a reply that needs no rules but for a schema's, or None."""
        is_limited = chat.reasoning_effort == "none" or chat.reasoning_budget is not None
        if chat.tools or (is_limited and start in (Phase.START, Phase.REASONING)):
            return None
        return Plan(start, self._thinking)


def _switches(effort: str | None) -> Json:
    """Under the names that templates know."""
    switches: Json = {} if effort is None else dict.fromkeys(["enable_thinking", "thinking"], effort != "none")
    return switches | ({} if effort in (None, "none", "auto") else {"reasoning_effort": effort})


def _callable(chat: Chat) -> Iterator[int]:
    choice = chat.tool_choice
    allowed = {tool.name for tool in chat.tools} if choice.allowed is None else set(choice.allowed)
    return (index for index, tool in enumerate(chat.tools) if tool.name in allowed and choice.mode != "none")


def _check_tools(chat: Chat) -> None:
    if len(chat.tools) > MAX_TOOLS:
        raise TooLarge(f"there are {len(chat.tools):,} tools, but the limit is {MAX_TOOLS}", "tools")
    names, chars = set(), 0
    for index, tool in enumerate(checked(chat.tools)):
        where = f"tools[{index}]"
        if not re.fullmatch(NAME, tool.name):
            rule = "a tool's name has 1 to 128 of a-z, A-Z, 0-9, _, -, ., : and /"
            raise Invalid(f"{rule}, but one is {json.dumps(tool.name[:140])}", where)
        if tool.name in names:
            raise Invalid(f'two tools are named "{tool.name}"', where)
        names.add(tool.name)
        try:
            chars += len(tool.description) + len(tool.schema)
        except Invalid as error:
            raise Invalid(f'for the tool "{tool.name}", {error.message}', where) from None
        if chars > _MAX_TOOL_CHARS:
            message = f"the tools' descriptions and schemas have over {_MAX_TOOL_CHARS:,} characters, the limit"
            raise TooLarge(message, "tools")
    for name in chat.tool_choice.allowed or ():
        if name not in names:
            raise Invalid(f"tool_choice names {json.dumps(name[:140])}, which is none of the tools", "tool_choice")
    if chat.tool_choice.mode == "required" and next(_callable(chat), None) is None:
        raise Invalid("tool_choice requires a call, but there is no tool to call", "tool_choice")
