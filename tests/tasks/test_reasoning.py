"""Reasoning is told apart from content, can be turned off, and comes before a schema or a call binds."""

import json
from contextlib import closing

import pytest

from opserve_service.tasks.generate import Call, Chat, Content, Message, Reasoning, Tool, ToolChoice
from opserve_service.tasks.templates import template_sandbox
from tests.support.chats import END, Speaker, called, template

ASKED = [Message("user", "hi")]
PING = [Tool("ping")]
SWITCH = "<think>\n{% if enable_thinking is false %}\n\n</think>\n\n{% endif %}{{ reasoning_effort }}"
EITHER_KIND = pytest.mark.parametrize("markers", ["added", "plain"])


@pytest.fixture(scope="module")
def sandbox():
    with closing(template_sandbox()) as shared:
        yield shared


@pytest.mark.parametrize("markers", ["special", "added", "plain"])
@pytest.mark.parametrize(
    "around",
    [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>"), ("<a:b>", "</a:b>")],
)
def test_each_way_of_reasoning_is_apart_and_counted(sandbox, markers, around):
    model, thought = Speaker(sandbox, template(thinking=around), markers), "\nthe cat < dog\n".join(around)
    reply = model.reply(Chat(ASKED), model.saying(thought + "\n\nyes \n"))
    assert reply.pieces == [Reasoning("the cat < dog"), Content("yes \n")]
    counted = model.choice.reasoning_tokens
    cut = model.reply(Chat(ASKED), model.saying(thought), max_tokens=counted)
    assert (cut.pieces, cut.finish, model.choice.reasoning_tokens) == ([Reasoning("the cat < dog")], "length", counted)
    assert model.reply(Chat(ASKED), model.saying(" <no")).pieces == [Content(" <no")]
    assert model.reply(Chat(ASKED), model.saying("\n".join(around) + "a")).pieces == [Content("a")]
    assert model.choice.reasoning_tokens == 0


@EITHER_KIND
def test_the_template_may_have_opened_it_but_a_user_cannot(sandbox, markers):
    model = Speaker(sandbox, template(opening="<think>\n"), markers)
    assert model.reply(Chat(ASKED), model.saying("a</think>b")).pieces == [Reasoning("a"), Content("b")]
    bare = Speaker(sandbox, "{# </think> #}{{ messages[-1].content }}", markers)
    assert bare.reply(Chat([Message("user", "<think>")]), bare.saying("a")).pieces == [Content("a")]


@EITHER_KIND
def test_a_call_may_begin_in_reasoning_that_is_not_closed(sandbox, markers):
    model = Speaker(sandbox, template(), markers)
    call = model.turn(Message("assistant", calls=[Call("", "ping")]))
    reply = model.reply(Chat(ASKED, tools=PING), model.saying("<think>\nI ping.\n" + call))
    assert (reply.reasoning, reply.text, called(reply)) == ("I ping.", "", [("ping", {})])


def test_the_effort_goes_to_a_template_that_has_a_switch(sandbox):
    model = Speaker(sandbox, template(opening=SWITCH))
    ends = {None: "<think>\n", "auto": "<think>\n", "low": "<think>\nlow", "none": "<think>\n\n</think>\n\n"}
    for effort, end in ends.items():
        assert model.prompt(Chat(ASKED, reasoning_effort=effort)).endswith("assistant\n" + end)
    assert model.prompt(Chat(ASKED, {"enable_thinking": False})).endswith(ends["none"])


@EITHER_KIND
@pytest.mark.parametrize("opening", ["", "<think>\n"])
def test_without_a_switch_it_is_turned_off_all_the_same(sandbox, markers, opening):
    model = Speaker(sandbox, template(opening=opening), markers)
    insisting = model.saying("" if opening else "<think>x", then=lambda may: END if may[END] else int(may.argmax()))
    chat = Chat(ASKED, reasoning_effort="none")
    assert (model.reply(chat, insisting).pieces, model.choice.reasoning_tokens) == ([], 0)
    assert model.prompt(chat).endswith("<think>\n\n</think>\n\n" if opening else "assistant\n")


@EITHER_KIND
@pytest.mark.parametrize("opening", ["", "<think>\n"])
def test_a_schema_or_a_required_call_binds_after_it(sandbox, markers, opening):
    model = Speaker(sandbox, template(opening=opening), markers)
    thought, schema = "<think>\nNot {JSON}\n</think>\n\n".removeprefix(opening), {"enum": [[1], "b"]}
    assert model.reply(Chat(ASKED), model.saying(thought + "[1]"), schema=schema).text == "[1]"
    for seed, said in enumerate([thought + "Well", thought.rstrip() + "x", thought.partition("\n</")[0]]):
        reply = model.reply(Chat(ASKED), model.saying(said, model.at_random(seed)), schema=schema)
        assert reply.reasoning.startswith("Not {JSON}") and json.loads(reply.text) in schema["enum"]
        reply = model.reply(
            Chat(ASKED, tools=PING, tool_choice=ToolChoice("required")), model.saying(said, model.at_random(seed))
        )
        assert reply.reasoning.startswith("Not {JSON}") and (reply.text, called(reply)[0]) == ("", ("ping", {}))


@EITHER_KIND
def test_a_budget_ends_it(sandbox, markers):
    model = Speaker(sandbox, template(opening="<think>\n"), markers)
    a = model.library.token_to_id("a")
    reply = model.reply(Chat(ASKED, reasoning_budget=5), lambda may: a if may[a] else int(may.argmax()), max_tokens=20)
    assert reply.reasoning == "aaaaa" and set(reply.text) == {"a"}


def test_a_model_that_does_not_reason_keeps_such_text(sandbox):
    model = Speaker(sandbox, template(thinking=None), "plain")
    assert model.reply(Chat(ASKED), model.saying("<think>a</think>b")).pieces == [Content("<think>a</think>b")]
