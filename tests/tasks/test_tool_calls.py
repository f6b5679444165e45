"""In every format, what a template writes is read back, and whatever a model does, its calls fit their schemas."""

import json
from contextlib import closing
from functools import cache

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opserve.errors import Invalid, TooLarge
from opserve_service.tasks.chats import Phase, Plan, ReplyReader
from opserve_service.tasks.chats.formats import FORMATS, THINKINGS
from opserve_service.tasks.generate import (
    MAX_TOOLS,
    Arguments,
    Call,
    Chat,
    Content,
    Message,
    Reasoning,
    Tool,
    ToolChoice,
    joined,
)
from opserve_service.tasks.templates import template_sandbox
from tests.support.chats import CALLS, MARKERS, Speaker, called, template

ASKED = [Message("user", "hi")]
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def having(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


FIND = having(
    ["query"],
    limit={"type": "integer", "minimum": 1, "maximum": 500},
    query=STRING,
    exact={"type": "boolean"},
    note={"type": ["string", "null"]},
    either={"anyOf": [{"type": "string", "minLength": 1}, {"type": "integer", "minimum": 10}]},
    where=having(["x"], x={"type": "number"}, tags={"type": "array", "items": STRING}),
    more={"type": "object"},
)
STRICT = having(
    ["code", "kinds", "names"],
    code={"type": "string", "pattern": "^[A-C'\"\n]{2}-[0-9]$"},
    kinds={"type": "array", "items": {"enum": ["a'b", 2, None]}, "uniqueItems": True, "minItems": 2},
    names={"type": "array", "items": {"type": "string", "pattern": "^[a-f]$"}, "uniqueItems": True, "maxItems": 3},
    day={"type": "string", "format": "date"},
    mixed={"enum": ["1", "true", "[", 2, False, {"k": ["v"]}]},
    never=False,
    anything={},
    **{"odd: (key)=>": {"const": "é"}, "two words": {"type": "string", "maxLength": 2}},
)
EITHER = {"anyOf": [having(["v"], v=INTEGER), having(["v", "w"], v={"type": "string", "maxLength": 3}, w=INTEGER)]}
TOOLS = [
    Tool("find", "Finds.", FIND),
    Tool("find.all"),
    Tool("strict", parameters=STRICT),
    Tool("either", parameters=EITHER),
    Tool("free", parameters={"type": "object", "additionalProperties": {"type": ["integer", "string"]}}),
]
AUTO, REQUIRED = Chat(ASKED, tools=TOOLS), Chat(ASKED, tools=TOOLS, tool_choice=ToolChoice("required"))
FOUND = {
    "query": ' it\'s "5" \\n\n\n<東京> ',
    "limit": 20,
    "exact": True,
    "note": None,
    "either": "007",
    "where": {"tags": ["a,b]", ""], "x": -1.5},
    "more": {"k": [{}, [], False]},
}
EVERY_WAY = pytest.mark.parametrize(
    ("calls", "markers"), [(calls, markers) for calls in CALLS for markers in ("special", "plain")]
)


@pytest.fixture(scope="module")
def speaker():
    with closing(template_sandbox()) as sandbox:
        yield cache(lambda calls="Hermes", markers="special": Speaker(sandbox, template(calls), markers))


def turn(speaker, *calls, **fields):
    made = [Call(f"abcdefgh{at}", name, json.dumps(arguments)) for at, (name, arguments) in enumerate(calls)]
    return speaker.turn(Message("assistant", calls=made, **fields))


@EVERY_WAY
def test_what_the_template_writes_is_read_back(speaker, calls, markers):
    model = speaker(calls, markers)
    assert model.chats.style.writes_calls
    wanted = [("find", FOUND), ("find.all", {}), ("find", {"either": 12, "query": "12"})]
    wanted, content = (wanted[:1], "") if calls == "bare JSON" else (wanted, "Let me <look>.")
    reply = model.reply(AUTO, model.saying(turn(model, *wanted, content=content, reasoning="So.\n\nHm")))
    assert (reply.reasoning, reply.text, called(reply), reply.finish) == ("So.\n\nHm", content, wanted, "tool_calls")
    assert len({call.id for call in reply.calls}) == len(wanted)
    assert all(len(call.id) == 9 for call in reply.calls) == calls.startswith("Mistral")


@EVERY_WAY
def test_a_model_that_babbles_still_makes_valid_calls(speaker, calls, markers):
    model, schemas, whole = speaker(calls, markers), {tool.name: tool.parameters or having() for tool in TOOLS}, set()
    for seed, tool in enumerate([*schemas, *schemas, None]):
        chat = Chat(ASKED, tools=TOOLS, tool_choice=ToolChoice("required", tool and [tool]), reasoning_effort="none")
        reply = model.reply(chat, model.at_random(seed))
        assert not reply.text and reply.finish != "stop"
        for call in model.choice.calls:
            assert tool in (None, call.name)
            jsonschema.validate(arguments := json.loads(call.arguments), schemas[call.name])
            assert arguments.keys() <= schemas[call.name].get("properties", arguments).keys()
            whole.add(call.name)
    assert len(whole) >= 4


@EVERY_WAY
def test_under_auto_the_grammar_binds_from_the_marker(speaker, calls, markers):
    model, chat = speaker(calls, markers), Chat(ASKED, tools=TOOLS[3:4], tool_choice=ToolChoice(is_once=True))
    form = model.chats.style.format
    wrong = form.marker + "x" if form.marker else turn(model, ("either", {"wrong": 1}))
    [(name, arguments)] = called(model.reply(chat, model.saying(wrong, then=model.at_random(0)), max_tokens=None))
    assert name == "either" and jsonschema.validate(arguments, EITHER) is None


@pytest.mark.parametrize("calls", CALLS)
def test_a_call_that_is_cut_is_never_whole(speaker, calls):
    model = speaker(calls, "added")
    text = turn(model, ("either", {"v": 1}))
    whole = model.reply(REQUIRED, model.saying(text))
    for limit in range(1, model.choice.tokens - 1):
        reply = model.reply(REQUIRED, model.saying(text), max_tokens=limit)
        assert (reply.finish, reply.text) == ("length", "")
        assert all(whole.calls[0].arguments[:-1].startswith(call.arguments) for call in reply.calls)


@pytest.mark.parametrize("calls", ["Hermes", "Python"])
def test_without_parallel_calls_the_first_is_the_last(speaker, calls):
    model = speaker(calls)
    twice = model.saying(turn(model, *[("find.all", {})] * 2), then=model.at_random(0))
    assert called(model.reply(Chat(ASKED, tools=TOOLS, tool_choice=ToolChoice(is_once=True)), twice)) == [
        ("find.all", {})
    ]


def test_text_after_a_call_ends_the_reply(speaker):
    model = speaker()
    reply = model.reply(AUTO, model.saying(turn(model, ("find.all", {})) + "\nThe result is 5."))
    assert (reply.text, called(reply), reply.finish) == ("", [("find.all", {})], "tool_calls")


@pytest.mark.parametrize(
    ("calls", "text"),
    [("bare JSON", ' {"name": "Ada", "age": 5} '), ("bare JSON", 'So {"name": "find"}'), ("Hermes", "a <tool_c\n")],
)
def test_text_that_only_starts_like_a_call_is_content(speaker, calls, text):
    model = speaker(calls, "plain")
    reply = model.reply(AUTO, model.saying(text))
    assert (reply.pieces, reply.finish) == ([Content(text)], "stop")


def test_a_bare_call_may_state_its_type(speaker):
    model = speaker("bare JSON", "plain")
    text = '{"type": "function", "name": "either", "parameters": {"v": 1}}'
    assert called(model.reply(AUTO, model.saying(text))) == [("either", {"v": 1})]


def test_a_marker_that_is_a_token_cannot_be_spelled_or_forged(speaker):
    model = speaker("Hermes", "added")
    text = "<tool_call>\n" + "".join(model.chats.symbols.values())
    letters = iter([*(model.library.encode(letter).ids[0] for letter in text), 3])
    assert model.reply(AUTO, lambda _: next(letters)).pieces == [Content(text)]


@pytest.mark.parametrize("markers", ["special", "plain"])
def test_with_the_choice_none_no_call_can_begin(speaker, markers):
    model = speaker("Hermes", markers)
    choose = model.saying("a" + turn(model, ("find.all", {})), then=lambda _: 3)
    reply = model.reply(Chat(ASKED, tools=TOOLS, tool_choice=ToolChoice("none")), choose)
    assert reply.text.startswith("a") and not reply.calls and reply.finish == "stop"
    assert markers == "special" or reply.text == "a<tool_call"


@pytest.mark.parametrize("calls", ["Hermes", "bare JSON", "Mistral, as a list"])
@pytest.mark.parametrize("markers", ["special", "plain"])
def test_with_a_schema_too_a_reply_is_calls_or_that_text(speaker, calls, markers):
    model, schema = speaker(calls, markers), {"anyOf": [having(["name"], name=STRING), {"type": "array"}]}
    for text in '{"name": "fin <tool_call>"}', "[1]":
        assert model.reply(AUTO, model.saying(text), schema=schema).pieces == [Content(text)]
    reply = model.reply(AUTO, model.saying(turn(model, ("find.all", {}), reasoning="Hm")), schema=schema)
    assert (called(reply), reply.finish) == ([("find.all", {})], "tool_calls")
    for seed in range(8):
        model.reply(AUTO, model.at_random(seed), schema=schema, max_tokens=60)


def test_stop_strings_end_only_content(speaker):
    model = speaker()
    text = turn(model, ("find", {"query": "a cat"}), reasoning="cat", content="a ca")
    reply = model.reply(AUTO, model.saying(text), stop=["cat"])
    assert (reply.reasoning, reply.text, called(reply)) == ("cat", "a ca", [("find", {"query": "a cat"})])
    reply = model.reply(AUTO, model.saying(text), stop=["dog", " c"])
    assert (reply.text, reply.calls, reply.finish, reply.stop) == ("a", [], "stop", " c")


def test_what_no_grammar_can_enforce_is_refused_at_the_end(speaker):
    model, tool = speaker(), Tool("echo", parameters=having(text={"type": "string", "pattern": r"^(.)\1$"}))
    with pytest.raises(Invalid, match='call of "echo" is not valid'):
        model.reply(Chat(ASKED, tools=[tool]), model.saying(turn(model, ("echo", {"text": "ab"}))))


@pytest.mark.parametrize(
    ("fields", "error", "cause"),
    [
        ({"tools": [Tool("a b")]}, Invalid, "a tool's name"),
        ({"tools": [Tool("a"), Tool("a")]}, Invalid, 'two tools are named "a"'),
        ({"tools": [Tool(f"t{n}") for n in range(MAX_TOOLS + 1)]}, TooLarge, "limit is 512"),
        ({"tools": [Tool(f"t{n}", "x" * 9999) for n in range(128)]}, TooLarge, "1,048,576 characters"),
        ({"tools": [Tool("a", parameters={"enum": [0] * 5000})]}, Invalid, "4,096 values"),
        ({"tools": [Tool("a", parameters={"type": "nope"})]}, Invalid, 'tool "a", the schema cannot be used'),
        ({"tools": [Tool("a", parameters=STRING)]}, Invalid, "no arguments are valid"),
        ({"tools": [Tool("a", parameters=having("xy", x=STRING, y=False))]}, Invalid, "no arguments are valid"),
        ({"tools": TOOLS, "tool_choice": ToolChoice.named("other")}, Invalid, "none of the tools"),
        ({"tool_choice": ToolChoice("required")}, Invalid, "no tool to call"),
    ],
)
def test_bad_tools_are_refused_with_the_cause(speaker, fields, error, cause):
    with pytest.raises(error, match=cause):
        speaker().reply(Chat(ASKED, **fields), None)


def test_a_later_turn_translates_only_the_tools_that_are_new(speaker, monkeypatch):
    from opserve_service.tasks.grammars import grammar

    model, asked, ask = speaker(), [], grammar._SANDBOX.ask
    model.reply(AUTO, model.saying(""))
    monkeypatch.setattr(grammar._SANDBOX, "ask", lambda *question: asked.append(question[0]) or ask(*question))
    model.reply(Chat(ASKED, tools=[Tool("new", parameters=having(new=STRING)), *TOOLS[::-1]]), model.saying(""))
    assert list(map(json.loads, asked)) == [having(new=STRING)]


# No string in Gemma's format holds its own quote.
TEXTS = st.text(st.sampled_from("ab \n\t\"'\\<>/[]{},:=|é🙂1"), max_size=8).filter(lambda text: '<|"|>' not in text)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=6,
)
TYPES = {str: "string", dict: "object", list: "array", bool: "boolean", int: "integer", float: "number"}


def read(plan, text, cuts=()):
    reader, edges = ReplyReader(plan), sorted({0, len(text), *(cut % (len(text) + 1) for cut in cuts)})
    pieces = [piece for start, end in zip(edges, edges[1:], strict=False) for piece in reader.read(text[start:end])]  # noqa: RUF007
    pieces += reader.end()
    assert all(isinstance(piece, Call) or piece.text for piece in pieces)
    assert not any(isinstance(piece, Arguments) for piece in joined(pieces))
    return [(piece.name, piece.arguments) if isinstance(piece, Call) else piece for piece in joined(pieces)]


@settings(max_examples=120, deadline=None)
@given(st.dictionaries(TEXTS, VALUES, max_size=3), st.sampled_from(THINKINGS), st.lists(st.integers(0, 999)))
def test_any_split_into_tokens_reads_the_same(arguments, thinking, cuts):
    types = {json.dumps(key, ensure_ascii=False): [TYPES.get(type(value), "null")] for key, value in arguments.items()}
    for form in FORMATS:
        count = 1 if form.separator is None else 2
        text = f"{thinking.open}\n a < b \n{thinking.close}\n\n" + form.write([("abcdefghi", "f", arguments)] * count)
        plan = Plan(Phase.START, thinking, form, {"f": types, "ff": {}})
        wanted = [Reasoning("a < b"), *[("f", json.dumps(arguments, ensure_ascii=False))] * count]
        assert read(plan, text) == read(plan, text, cuts) == read(plan, text, range(len(text))) == wanted


@settings(max_examples=200, deadline=None)
@given(st.data(), st.sampled_from(FORMATS), st.lists(st.integers(0, 999)))
def test_any_text_is_read_without_fault_and_the_same_however_it_is_split(data, form, cuts):
    text = form.write([("abcdefghi", "f", {"a": "x", "b": [1, {"c": None}], "d": 5})] * 2)
    junk = st.sampled_from([*MARKERS, form.lead, "\n</parameter>", "[" * 2000]) | TEXTS
    for at, length, inserted in data.draw(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 3), junk))):
        text = text[: at % (len(text) + 1)] + inserted + text[at % (len(text) + 1) + length :]
    plan = Plan(Phase.START, THINKINGS[0], form, {"f": {"": ["array", "integer", "null", "string"]}})
    assert read(plan, text) == read(plan, text, cuts) == read(plan, text, range(min(len(text), 400)))
