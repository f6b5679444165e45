"""A prompt with tools, calls, results and reasoning is the one that transformers makes."""

import json
from contextlib import closing

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import opserve
from opserve_service.tasks.generate import Call, Chat, Message, Tool
from opserve_service.tasks.templates import template_sandbox
from tests.support.chats import CALLS, Speaker, template
from tests.support.models import CHAT_TEMPLATE, write_llama

pytestmark = pytest.mark.model

FUNCTION = {"name": "find", "description": "Finds <b>é</b>.", "parameters": {"type": "object"}}
THEIR_TOOL = {"type": "function", "function": FUNCTION}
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
            tools = [THEIR_TOOL]
            expected = reference.apply_chat_template(THEIRS, tools, add_generation_prompt=True)["input_ids"]
            assert model.tokens(Chat(OURS, tools=[Tool(**FUNCTION)])) == expected


@pytest.mark.parametrize("in_files", [True, False], ids=["files", "config"])
def test_the_template_for_tools_is_used_when_there_are_any(tmp_path, in_files):
    usual, for_tools = f"  {CHAT_TEMPLATE} \n", "\n{% for _ in tools %}tool{% endfor %}" + template() + "\n \n"
    reference = AutoTokenizer.from_pretrained(write_llama(tmp_path))
    reference.chat_template = {"default": usual, "tool_use": for_tools}
    reference.save_pretrained(tmp_path, save_jinja_files=in_files)
    text = opserve.from_pretrained(tmp_path).text
    with closing(template_sandbox()) as sandbox:
        library = Tokenizer.from_str(text.tokenizer)
        model = Speaker(sandbox, text.chat_template, library=library, special_tokens=text.special_tokens)
        # Calls are shown even when no tool is left to call.
        for turns, functions, tools in (1, [], None), (3, [], []), (3, [FUNCTION], [THEIR_TOOL]):
            expected = reference.apply_chat_template(THEIRS[:turns], tools, add_generation_prompt=True)["input_ids"]
            assert model.tokens(Chat(OURS[:turns], tools=[Tool(**each) for each in functions])) == expected
