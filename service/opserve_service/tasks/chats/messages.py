"""A chat as its model's template reads it. What the template cannot show goes into the messages' content."""

import hashlib
import json
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from operator import itemgetter

from opserve.context import checked

from .chat import NO_ARGUMENTS, Call, Chat, Json, Message, Tool
from .formats import Format
from .style import Style

_LISTING = "You have these tools, each with the JSON schema of its arguments:\n<tools>\n{}\n</tools>"
_INSTRUCTION = (
    "To use a tool, write a call in exactly this form, and its result will be sent to you:\n{}\n"
    "When you have the results that you need, or need no tool, answer in plain text."
)
# Without this, a small model that has never seen a result only repeats it.
_AFTER_RESULTS = "Using this, answer my request in a plain sentence. Call a tool again only if something is missing."
_EXAMPLE = [("a1b2c3d4e", "tool_name", {"argument_name": "value"})]
RESULT = "<tool_response>\n", "\n</tool_response>"


def for_template(chat: Chat, style: Style, form: Format | None, around_result: tuple[str, str]) -> Json:
    """Its `messages`, and any `tools`. `form` and `around_result` are how calls and results are put into content."""
    messages = list(_turns(chat.messages))
    tools = [_as_json(tool) for tool in chat.tools] if style.shows_tools or chat.tool_choice.mode != "none" else []
    notes = []
    if tools and not style.shows_tools:
        notes.append(_LISTING.format("\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)))
    if tools and form and not (style.shows_tools and style.knows_calls):
        notes.append(_INSTRUCTION.format(form.write(_EXAMPLE)))
    if notes:
        first = messages.pop(0) if messages[0].role == "system" else Message("system")
        messages.insert(0, _joined(first, Message("system", "\n\n".join(notes))))
    if not style.writes_several_calls:
        messages = list(_one_call_at_a_time(messages))
    if not style.writes_results:
        around = around_result if style.knows_calls else None
        messages = [_introduced(each, around) if each.role == "tool" else each for each in messages]
    written = [_message(message, style, form) for message in checked(_in_known_roles(messages, style))]
    shown = tools if style.shows_tools else []
    return {"messages": written} | ({"tools": shown} if shown or style.needs_list_of_tools else {})


def _as_json(tool: Tool) -> Json:
    parameters = NO_ARGUMENTS if tool.parameters is None else tool.parameters
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _introduced(result: Message, around: tuple[str, str] | None) -> Message:
    """With no tags for a model that has never seen them, as it would copy them into its answer."""
    before, after = around or (f"The tool {result.name} returned:\n" if result.name else "A tool returned:\n", "")
    return replace(result, content=before + result.content + after)


def _joined(*messages: Message, gap: str = "\n\n") -> Message:
    content = gap.join(message.content for message in messages if message.content)
    reasoning = gap.join(message.reasoning for message in messages if message.reasoning)
    calls = [call for message in messages for call in message.calls]
    return replace(messages[-1], content=content, reasoning=reasoning, calls=calls)


def _turns(messages: Sequence[Message]) -> Iterator[Message]:
    """Some clients send a turn's reasoning, text and calls apart. Most templates know a result only by its place."""
    calls: Sequence[Call] = ()
    unanswered = defaultdict[str, deque[int]](deque)  # their places by id, which a client may repeat or leave out
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        if role == "assistant" and any(message.calls or message.reasoning for message in run):
            run = [_joined(*run)]
            calls = run[0].calls
            unanswered.clear()
            for place, call in enumerate(calls):
                unanswered[call.id].append(place)
        if role == "tool":
            places = [waiting.popleft() if (waiting := unanswered[each.call_id]) else len(calls) for each in run]
            run = [
                replace(result, name=calls[place].name) if place < len(calls) else result
                for place, result in sorted(zip(places, run, strict=True), key=itemgetter(0))
            ]
        yield from run


def _one_call_at_a_time(messages: list[Message]) -> Iterator[Message]:
    """Each further call of a turn follows the result of the one before."""
    waiting = deque[Call]()
    for message in messages:
        yield replace(message, calls=message.calls[:1])
        if message.role != "tool":
            waiting = deque(message.calls[1:])
        elif waiting:
            yield Message("assistant", calls=[waiting.popleft()])


def _in_known_roles(messages: list[Message], style: Style) -> list[Message]:
    """What the template has no role for is said by the user, in one message with what the user says next to it."""
    leading = next((at for at, message in enumerate(messages) if message.role != "system"), len(messages))
    known = [_joined(*messages[:leading])] if leading and style.takes_system and not style.takes_later_system else []
    has_role = {"user": False, "system": style.takes_later_system, "tool": style.writes_results, "assistant": True}
    for is_known, group in groupby(messages[leading * len(known) :], lambda message: has_role[message.role]):
        run = list(group)
        roles = {message.role for message in run}
        if not is_known and known and known[-1].role == "tool" and not style.takes_user_after_result:
            known[-1] = replace(known[-1], content=_joined(known[-1], *run).content)
        elif is_known or roles == {"user"}:
            known += run
        elif roles == {"tool"}:
            advice = "" if style.knows_calls else _AFTER_RESULTS
            known.append(_joined(_joined(*run, gap="\n"), Message("user", advice)))
        else:
            known.append(Message("user", _joined(*run).content))
    return known


def _message(message: Message, style: Style, form: Format | None) -> Json:
    written: Json = {"role": message.role, "content": message.content}
    if message.name:
        written["name"] = message.name
    if message.role == "tool":
        written["tool_call_id"] = _shown_id(message.call_id, form)
    calls = [(_shown_id(call.id, form), call.name, _arguments(call)) for call in message.calls]
    if calls and style.writes_calls:
        written["content"] = message.content or style.no_content
        written["tool_calls"] = [_call(*call, style) for call in calls]
    elif calls and form:
        written["content"] = "\n".join(filter(None, [message.content, form.write(calls)]))
    if message.reasoning and style.wants_reasoning_as_part:
        text = [{"type": "text", "text": written["content"]}] * bool(written["content"])
        written["content"] = [{"type": "thinking", "thinking": message.reasoning}, *text]
    elif message.reasoning or (style.needs_reasoning and message.role == "assistant"):
        written |= dict.fromkeys(["reasoning_content", "reasoning", "thinking"], message.reasoning)
    return written


def _call(number: str, name: str, arguments: Json, style: Style) -> Json:
    shown = json.dumps(arguments, ensure_ascii=False) if style.wants_text_arguments else arguments
    return {"id": number, "type": "function", "function": {"name": name, "arguments": shown}}


def _shown_id(given: str, form: Format | None) -> str:
    if form and form.needs_short_ids and not re.fullmatch("[a-zA-Z0-9]{9}", given):
        return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]
    return given


def _arguments(call: Call) -> Json:
    """An agent sends back even a call that was cut, with an error for its result."""
    try:
        arguments = json.loads(call.arguments or "{}")
    except (ValueError, RecursionError):
        arguments = None
    return arguments if isinstance(arguments, dict) else {"unreadable": call.arguments}
