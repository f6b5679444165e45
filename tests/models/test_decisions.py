"""SmolLM2 through /v1/decisions, against transformers."""

import numpy as np
import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import opserve
from tests.support import Server
from tests.support.decisions import QUESTIONS, expected_probabilities, probabilities_of

pytestmark = pytest.mark.model

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "It poured all week in New York City, and our holiday was ruined."


@torch.no_grad()
def test_the_probabilities_are_those_of_transformers(tmp_path):
    with Server(data_dir=tmp_path) as server, opserve.Client(server.url) as client:
        client.register("chat", opserve.from_pretrained(f"hf://{NAME}"), precision="float32")
        create = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").decisions.create
        answers = create(model=NAME, input=TEXT, questions=[each for each, *_ in QUESTIONS]).answers
    tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")

    def tokens_of(asked, answer):
        messages = [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
        return tokenizer.apply_chat_template(messages, continue_final_message=True)["input_ids"]

    expected = expected_probabilities(TEXT, tokens_of, lambda ids: model(torch.tensor([ids])).logits[0, -1])
    for answer, probabilities in zip(answers, expected, strict=True):
        np.testing.assert_allclose(probabilities_of(answer), probabilities, rtol=1e-3, atol=1e-6)
    assert answers[1].choice.startswith("New York")
