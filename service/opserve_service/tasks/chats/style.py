"""What a model's template can show, and how the model writes calls and reasoning: found by rendering probes."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import TypeAlias

from ..grammars.translation.notations import Members
from .chat import Json
from .formats import FAMILIES, FORMATS, HERMES, ID, THINKINGS, XML, Format, Thinking, between

Render: TypeAlias = Callable[[list[Json], list[Json] | None], str]
"""From messages and tools to a prompt, which is empty if the template refuses them."""

_NAME, _KEY, _IDS = "probe_tool", "probe_key", ("probe0001", "probe0002")
_VALUES = "probe_first", "probe_second"
_PARAMETERS = {"type": "object", "properties": {_KEY: {"type": "string", "description": "A key."}}, "required": [_KEY]}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "probe_about", "parameters": _PARAMETERS}}]
_QUESTION = {"role": "user", "content": "probe_question"}
_ANSWER = {"role": "assistant", "content": "probe_answer"}
_SYSTEMS = [{"role": "system", "content": f"probe_system_{number}"} for number in (1, 2)]
_TAG_BEFORE_CALL = re.compile(rf'<([\w:|]{{1,32}})>[\s\[]{{0,32}}(<function=|\{{"name": ?"){_NAME}').search
_AROUND_REASONING = re.compile(r"(<[^<>\s]{1,32}>)\s*probe_reasoning\s*(</[^<>\s]{1,32}>)").search


@dataclass(frozen=True)
class Style:
    format: Format | None = None
    """None if the template writes calls in a form that is not known."""
    thinking: Thinking | None = None
    is_reasoner: bool = False
    """Whether the template knows of reasoning. A tokenizer may have the markers for its whole family's sake."""
    takes_system: bool = True
    takes_later_system: bool = True
    shows_tools: bool = False
    needs_list_of_tools: bool = False
    knows_calls: bool = False
    """Whether the model was trained on its format, as far as can be told."""
    writes_calls: bool = False
    writes_several_calls: bool = True
    writes_results: bool = False
    takes_user_after_result: bool = True
    wants_text_arguments: bool = False
    no_content: str | None = ""
    """That of a message which only calls."""
    wants_reasoning_as_part: bool = False
    needs_reasoning: bool = False
    """In each of the assistant's messages, if only an empty one."""


def find_style(render: Render, source: str, markers: Collection[str], response_template: Json | None) -> Style:
    """`markers` are the names of the tokenizer's control tokens."""
    start = next((start for start in ([_QUESTION], [_SYSTEMS[0], _QUESTION]) if render(start, None)), None)
    if start is None and render([_QUESTION], _TOOLS):  # it is only for chats with tools
        style = find_style(lambda messages, _: render(messages, _TOOLS), source, markers, response_template)
        return replace(style, needs_list_of_tools=True)
    if start is None:  # it needs something that only a caller knows of
        return Style(None, *_thinking(source, markers, {}, ""))

    def with_reasoning(messages: list[Json], tools: list[Json] | None) -> str:
        empty = {"reasoning_content": ""}
        return render([empty | each if each["role"] == "assistant" else each for each in messages], tools)

    if not render(replayed := [*start, _ANSWER, _QUESTION], None) and with_reasoning(replayed, None):
        return replace(find_style(with_reasoning, source, markers, response_template), needs_reasoning=True)
    fields = response_template.get("fields") if response_template else None
    stated = {name: each for name, each in fields.items() if isinstance(each, dict)} if isinstance(fields, dict) else {}
    style = _with_calls(render, start, source, markers, _stated_format(stated.get("tool_calls", {})))
    reasoned = render([*start, _ANSWER | {"reasoning_content": "probe_reasoning"}], None)
    thinking, is_reasoner = _thinking(source, markers, stated, reasoned)
    parts = [{"type": "thinking", "thinking": "probe_reasoning"}, {"type": "text", "text": "probe_answer"}]
    as_part = render([*start, _ANSWER | {"content": parts}, _QUESTION], None) if thinking else ""
    later = render([_SYSTEMS[0], _QUESTION, _ANSWER, _SYSTEMS[1], _QUESTION], None)
    return replace(
        style,
        thinking=thinking,
        is_reasoner=is_reasoner,
        takes_system=_SYSTEMS[0]["content"] in render([_SYSTEMS[0], _QUESTION], None),
        takes_later_system=all(system["content"] in later for system in _SYSTEMS),
        wants_reasoning_as_part=bool(thinking and f"{thinking.open}probe_reasoning" in as_part),
    )


def _with_calls(
    render: Render, start: list[Json], source: str, markers: Collection[str], stated: Format | None
) -> Style:
    asking = render(start, _TOOLS)
    style, is_unreadable = Style(shows_tools=_NAME in asking), False
    for is_text, no_content, has_results in product((False, True), ("", None), (True, False)):
        trial = replace(style, wants_text_arguments=is_text, no_content=no_content)
        if _VALUES[0] not in (written := render(start + _turn(trial, 1, has_results), _TOOLS)):
            continue
        tags = _TAG_BEFORE_CALL(written.rpartition(_QUESTION["content"])[2])
        forms = [*FORMATS, *(between(f"<{tags[1]}>", f"</{tags[1]}>") if tags else ())]
        forms = [stated, *(form for form in forms if form.marker == stated.marker)] if stated else forms
        if form := next(filter(None, (_fitted(form, written, asking) for form in forms)), None):
            several = _VALUES[1] in render(start + _turn(trial, 2, has_results), _TOOLS)
            trial = replace(trial, format=form, knows_calls=True, writes_calls=True, writes_several_calls=several)
            goes_on = bool(render([*start, *_turn(trial, 1, has_results), _QUESTION], _TOOLS))
            return replace(trial, writes_results="probe_result" in written, takes_user_after_result=goes_on)
        is_unreadable = True
    if is_unreadable and not stated:
        return style
    known = [form for sign, form in FAMILIES.items() if sign in source]
    known += [form for sign, form in FAMILIES.items() if sign in markers]
    _, result = _turn(style, 1, True)
    answered = render([*start, _ANSWER, result], _TOOLS)
    # A template that merely prints any role is of a model that has never seen this one.
    writes_results = "probe_result" in answered and (style.shows_tools or bool(re.search("[\"']tool[\"']", source)))
    form = stated or next(iter(known), None)
    return replace(style, format=form or HERMES, knows_calls=bool(form), writes_results=writes_results)


def _turn(style: Style, count: int, has_results: bool) -> list[Json]:
    calls, results = [], []
    for number, value in zip(_IDS[:count], _VALUES, strict=False):
        arguments = json.dumps({_KEY: value}) if style.wants_text_arguments else {_KEY: value}
        calls.append({"id": number, "type": "function", "function": {"name": _NAME, "arguments": arguments}})
        results.append({"role": "tool", "content": "probe_result", "tool_call_id": number, "name": _NAME})
    return [{"role": "assistant", "content": style.no_content, "tool_calls": calls}, *results * has_results]


def _fitted(form: Format, written: str, asking: str) -> Format | None:
    """The format with the template's own spaces and line breaks, if it writes the probe's call so."""
    notation, outer = form.notation, form.notation.outer
    quote = "|".join(re.escape(quotes.open) for quotes in notation.quotes)
    key = _KEY if outer.has_bare_names else f'"{_KEY}"'
    value = _VALUES[0] if outer.after else f"(?:{quote}){_VALUES[0]}(?:{quote})"

    def own(whole: Format | Members, *names: str) -> str:
        return "".join(f"(?P<{name}>{_loosely(getattr(whole, name))})" for name in names)

    early, late = (_loosely(text.replace(ID, _IDS[0])) for text in (form.early_id, form.late_id))
    pattern = (
        f"{own(form, 'opening', 'head')}{_NAME}{early}{own(form, 'middle')}{own(outer, 'open', 'before')}{key}"
        f"{own(outer, 'colon')}{value}{own(outer, 'after', 'close')}{late}{own(form, 'tail', 'closing')}"
    )
    if not (found := re.search(pattern, written)):
        return None
    before = written[: found.start()].rpartition(_QUESTION["content"])[2].replace("<|python_tag|>", "").split()
    if not form.marker and before and before[-1] not in asking and before[-1] != THINKINGS[0].close:
        return None  # the template has a marker of its own
    if outer.after:
        outer = replace(outer, before=found["before"], colon=found["colon"], after=found["after"], close=found["close"])
    frame: Json = {name: found[name] for name in ("opening", "head", "middle", "tail", "closing")}
    return replace(form, notation=replace(notation, outer=outer), **frame)


def _loosely(text: str) -> str:
    """A pattern for the text with other spaces between its tags and its punctuation."""
    parts = re.findall(r"<[^<>]*>|\[[A-Z_]+\]|<?[\w\"]+[=:]?(?<!\":)|\S", text)
    gap = r"\s{0,16}"
    return gap * text[:1].isspace() + gap.join(map(re.escape, parts)) + gap * text[-1:].isspace()


def _stated_format(field: Json) -> Format | None:
    """From a `response_template`. Its patterns are somebody else's programs, so they are read and never run."""
    opening, closing = _texts(field, "open"), _texts(field, "close")
    if field.get("content") == "xml-inline":
        return XML if XML.marker in opening and "<function=" in opening else None
    if known := next((form for form in FORMATS if form.marker and form.marker in opening), None):
        return known
    if field.get("content") == "json" and all(re.fullmatch(r"<[!-;=?-~]{1,32}>", text) for text in (opening, closing)):
        return between(opening, closing)[0]
    return None


def _texts(field: Json, side: str) -> str:
    given = field.get(side) or re.sub(r"\\s[*+]|\\", "", str(field.get(f"{side}_pattern", "")))
    return str(given[0] if isinstance(given, list) else given).strip()


def _thinking(source: str, markers: Collection[str], stated: Json, written: str) -> tuple[Thinking | None, bool]:
    def candidates() -> Iterator[Thinking]:
        for field in filter(None, map(stated.get, ("reasoning_content", "reasoning", "thinking"))):
            texts = _texts(field, "open"), _texts(field, "close")
            if all(re.fullmatch(r"[<\[][^\x00-\x20(*?]{1,64}", text) for text in texts):
                yield Thinking(*texts)
        yield from (each for each in THINKINGS if each.open in source or each.close in source)
        if found := _AROUND_REASONING(written):
            yield Thinking(found[1], found[2])

    if thinking := next(candidates(), None):
        return thinking, True
    return next((each for each in THINKINGS if each.close in markers), None), False
