"""A prompt with tools, calls, results and reasoning is the one that transformers makes."""

import json
from contextlib import closing

import pytest
from transformers import PreTrainedTokenizerFast

from opserve_service.tasks.generate import Call, Chat, Message, Tool
from opserve_service.tasks.templates import template_sandbox
from tests.support.chats import CALLS, Speaker, template

pytestmark = pytest.mark.model

FUNCTION = {"name": "find", "description": "Finds <b>é</b>.", "parameters": {"type": "object"}}
ARGUMENTS = {"query": 'the "東京"', "more": [1, {"exact": True}]}
THEIR_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "find", "arguments": ARGUMENTS}}
THEIRS = [
    {"role": "user", "content": "where"},
    {"role": "assistant", "content": "", "reasoning_content": "so", "tool_calls": [THEIR_CALL]},
    {"role": "tool", "content": "here", "tool_call_id": "abcdefghi"},
]
OURS = [
    Message("user", "where"),
    Message("assistant", reasoning="so", calls=[Call("abcdefghi", "find", json.dumps(ARGUMENTS))]),
    Message("tool", "here", call_id="abcdefghi"),
]


def test_each_formats_prompt_has_the_tokens_of_transformers():
    with closing(template_sandbox()) as sandbox:
        for source in map(template, CALLS):
            model = Speaker(sandbox, source)
            reference = PreTrainedTokenizerFast(tokenizer_object=model.library, chat_template=source)
            tools = [{"type": "function", "function": FUNCTION}]
            expected = reference.apply_chat_template(THEIRS, tools, add_generation_prompt=True)["input_ids"]
            assert model.tokens(Chat(OURS, tools=[Tool(**FUNCTION)])) == expected
