"""SmolLM2 through the chat route, against transformers."""

import json

import jsonschema
import numpy as np
import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import opserve
from tests.generation.helpers import PAGE_TOKENS
from tests.support import Server

pytestmark = pytest.mark.model

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France? Add its flag as an emoji: 🇫🇷"}]


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    with Server(data_dir=tmp_path_factory.mktemp("store")) as server, opserve.Client(server.url) as client:
        client.register("chat", opserve.from_pretrained(f"hf://{NAME}"), precision="float32")
        create = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").chat.completions.create
        yield lambda messages, **options: create(model=NAME, messages=messages, temperature=0, **options)


@pytest.fixture(scope="module")
def reference():
    """Gives a greedy answer's text and log-probabilities, and the length of its prompt."""
    tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")

    def answer(messages):
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        made = model.generate(
            **prompt, max_new_tokens=24, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        length = prompt["input_ids"].shape[1]
        text = tokenizer.decode(made.sequences[0, length:], skip_special_tokens=True)
        return text, torch.cat(made.logits).log_softmax(-1).amax(-1), length

    return answer


def test_a_greedy_chat_is_that_of_transformers(chat, reference):
    text, expected, length = reference(QUESTION)
    reply = chat(QUESTION, max_tokens=24, logprobs=True)
    [choice] = reply.choices
    assert (choice.message.content, reply.usage.prompt_tokens) == (text, length)
    np.testing.assert_allclose([entry.logprob for entry in choice.logprobs.content], expected, atol=1e-3)
    chunks = [chunk.choices[0] for chunk in chat(QUESTION, max_tokens=24, logprobs=True, stream=True)]
    assert "".join(chunk.delta.content for chunk in chunks) == text
    assert [entry for chunk in chunks for entry in chunk.logprobs.content] == choice.logprobs.content


def test_a_second_turn_reuses_the_first(chat, reference):
    first = chat(QUESTION, max_tokens=24)
    turns = [*QUESTION, first.choices[0].message.model_dump(), {"role": "user", "content": "And of Germany?"}]
    second = chat(turns, max_tokens=24)
    computed = first.usage.total_tokens - 1  # the last token was only sampled
    assert second.usage.prompt_tokens_details.cached_tokens == computed // PAGE_TOKENS * PAGE_TOKENS > 0
    assert second.choices[0].message.content == reference(turns)[0]


def test_an_answer_follows_a_schema(chat):
    properties = {"capital": {"type": "string", "maxLength": 20}, "is_large": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    reply = chat(QUESTION, response_format={"type": "json_schema", "json_schema": {"name": "city", "schema": schema}})
    answer = json.loads(reply.choices[0].message.content)
    jsonschema.validate(answer, schema)
    assert answer["capital"] == "Paris"
