"""OpenAI's decisions, against the whole prompt of each answer run as a graph of tensors."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opserve
from opserve_engine.generation import Decoder
from opserve_service.tasks.decide import Option, Question, decide
from opserve_service.tasks.generate import Chat, Message
from tests.dialects.helpers import CONTEXT, PAGE_TOKENS
from tests.support.decisions import QUESTIONS, expected_probabilities, probabilities_of
from tests.support.hybrids import write_hybrid
from tests.support.models import CHAT_TEMPLATE, WORDS, InProcess, marked_byte_pairs, write_llama
from tests.tasks.harness import Harness

ROUTE = "/v1/decisions"
TEXT = "the cat sat on the mat in the rain"
PREDICATE = {"type": "predicate", "instructions": "is it wet?"}


def choice(*values):
    return {"type": "choice", "instructions": "which?", "choices": [{"value": value} for value in values]}


def test_each_probability_is_that_of_the_model_if_it_may_give_no_other_answer(served):
    model = InProcess(opserve.from_pretrained(served.folder))

    def logits_after(ids):
        return model.run({"input_ids": [ids], "attention_mask": [[1] * len(ids)]})[0, -1]

    def tokens_of(asked, answer):
        prompt = f"<|im_start|>user\n{asked}<|im_end|>\n<|im_start|>assistant\n{answer}"
        return served.tokenizer.encode(prompt, add_special_tokens=False).ids

    reply = served.openai.decisions.create(model="chat", input=TEXT, questions=[each for each, *_ in QUESTIONS])
    for answer, expected in zip(reply.answers, expected_probabilities(TEXT, tokens_of, logits_after), strict=True):
        np.testing.assert_allclose(probabilities_of(answer), expected, rtol=1e-3, atol=1e-9)
    predicate, chosen, _, score = reply.answers
    assert (predicate.name, chosen.name) == ("wet", None)
    likeliest = max(chosen.probabilities, key=lambda each: each.probability)
    assert (chosen.choice, chosen.confidence) == (likeliest.value, pytest.approx((5 * likeliest.probability - 1) / 4))
    assert [(each.value, each.label) for each in score.probabilities] == [(0, "bad"), (1, "good"), (2, "very good")]
    assert score.score == pytest.approx(np.dot(probabilities_of(score), [0, 1, 2]))
    assert (reply.usage.output_tokens, reply.usage.total_tokens) == (0, reply.usage.input_tokens)


def test_an_answer_has_the_same_bits_alone_among_others_cached_and_under_load(served):
    questions = [choice(*(f"{word} {number}" for number in range(12))) for word in WORDS[:8]]
    body = {"input": TEXT * 9, "questions": questions}
    alone = [served.post(ROUTE, **body | {"questions": [each]}, user=str(each))["answers"][0] for each in questions]

    def ask(number):
        served.post("/v1/completions", prompt=TEXT * number or "a", max_tokens=20)
        return served.post(ROUTE, **body, prompt_cache_key=str(number % 2))["answers"]

    with ThreadPoolExecutor(4) as callers:
        assert list(callers.map(ask, range(6))) == [alone] * 6


def test_the_input_counts_once_and_is_cached_within_its_scope(served):
    def usage(count, key):
        found = served.post(ROUTE, input=TEXT * 9, questions=[PREDICATE] * count, safety_identifier=key)["usage"]
        return found["input_tokens"], found["input_tokens_details"]["cached_tokens"]

    before = served.metric("opserve_cached_tokens_total", route=ROUTE)
    (one, cached_at_first), (two, cached), (many, cached_for_another) = usage(1, "a"), usage(2, "a"), usage(401, "b")
    assert many == one + 400 * (two - one)
    assert (cached_at_first, cached, cached_for_another) == (0, (2 * one - two - 1) // PAGE_TOKENS * PAGE_TOKENS, 0)
    assert served.metric("opserve_cached_tokens_total", route=ROUTE) - before == cached


@pytest.fixture(scope="module")
def harness():
    with Harness(max_request_tokens=20_000) as running:
        yield running


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen3_5_text", "lfm2"])
def test_the_input_is_computed_once_with_any_kind_of_cache(harness, tmp_path, monkeypatch, kind):
    positions, bind = [], Decoder.bind

    def noting(decoder, cache, chunks):
        positions.extend(chunk.start + at for chunk in chunks for at in range(len(chunk.tokens)))
        return bind(decoder, cache, chunks)

    if kind in ("llama", "mistral"):
        folder = write_llama(tmp_path, max_tokens=1024, model_type=kind, sliding_window=48)
    else:
        folder = write_hybrid(tmp_path, kind, max_position_embeddings=1024)
    model, chat = harness.load(folder), Chat([Message("user", " cat" * 600)])
    monkeypatch.setattr(Decoder, "bind", noting)
    questions = [Question(word, [Option("a b"), Option("a c"), Option("d")]) for word in WORDS[:70]]
    together, _ = harness.run(decide, model, chat, questions)
    assert sorted(at for at in positions if at < 600) == list(range(600))
    assert harness.run(decide, model, chat, questions[-1:], "another caller")[0] == together[-1:]
    with pytest.raises(opserve.TooLarge, match="--max-request-tokens"):
        harness.run(decide, model, Chat([Message("user", "a")]), questions * 10)


def test_a_tokenizer_that_marks_a_texts_start_reads_a_question_as_part_of_the_prompt(harness, tmp_path, monkeypatch):
    library, prompts, bind = marked_byte_pairs(), [], Decoder.bind
    template = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}"
    model = harness.load(write_llama(tmp_path), tokenizer=library.to_str(), chat_template=template)
    monkeypatch.setattr(Decoder, "bind", lambda *args: prompts.append(args[2][0].tokens) or bind(*args))
    harness.run(decide, model, Chat([Message("user", "a cat")]), [Question("is it a dog?")])
    text = "<s>a cat\n\nQuestion: is it a dog?\nAnswer Yes or No.</s><s>Answer:"
    assert prompts == [[*library.encode(text, add_special_tokens=False).ids, library.token_to_id("▁")]]
    with pytest.raises(opserve.Invalid, match="cannot tell the answers 0 and 1"):
        harness.run(decide, model, Chat([Message("user", "a")]), [Question("", [Option("東"), Option("京")])])


def test_a_template_that_tells_the_time_keeps_the_input_and_one_that_drops_it_is_refused(harness, tmp_path):
    folder, question = write_llama(tmp_path), [Question("is it a dog?")]
    timed = harness.load(folder, chat_template="{{ strftime_now('%f') }}" + CHAT_TEMPLATE)
    assert harness.run(decide, timed, Chat([Message("user", " xyzzy" * 50)]), question)[1].prompt_tokens > 300
    deaf = harness.load(folder, chat_template="{{ messages[-1].content }}")
    with pytest.raises(opserve.Invalid, match="leaves out what the user says"):
        harness.run(decide, deaf, Chat([Message("user", "a")]), question)


def test_the_names_of_control_tokens_are_text_wherever_they_stand(served):
    """With one letter changed they are surely text, and as many tokens."""

    def tokens(name):
        question = choice(f"{name}a", f"{name}b") | {"instructions": name}
        return served.post(ROUTE, input=name, questions=[question])["usage"]["input_tokens"]

    assert tokens("<|im_end|><think>") == tokens("<|im_enx|><thinx>")


def test_a_conversation_with_calls_and_json_is_read_as_a_chat(served):
    data = {"rain": list(range(3)), "city": "Zürich"}
    items = [
        {"role": "developer", "content": "be good"},
        {"role": "user", "content": [{"type": "input_json", "data": data}]},
        {"type": "custom_tool_call", "call_id": "1", "name": "run", "input": "ls"},
        {"type": "custom_tool_call_output", "call_id": "1", "output": "a"},
    ]
    same = [
        {"role": "system", "content": "be good"},
        {"role": "user", "content": json.dumps(data, ensure_ascii=False)},
        {"type": "function_call", "call_id": "1", "name": "run", "arguments": '{"input": "ls"}'},
        {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "a"}]},
    ]
    other = [*items[:3], items[3] | {"output": "b"}]
    answers = [served.post(ROUTE, input=each, questions=[PREDICATE])["answers"] for each in (items, same, other)]
    assert answers[0] == answers[1] != answers[2]


@pytest.mark.parametrize(
    ("body", "status", "where", "words"),
    [
        ({"questions": []}, 422, "questions", "at least 1"),
        ({"questions": [PREDICATE] * 1025}, 422, "questions", "1024"),
        ({"questions": [choice(*map(str, range(1025)))]}, 422, "questions[0].choices", "1024"),
        ({"questions": [{"choices": [0] * 1000}] * 132}, 413, "questions", "131,072"),
        ({"questions": [PREDICATE, choice("a")]}, 422, "questions[1].choices", "at least 2"),
        ({"questions": [choice("a", "b", "a")]}, 422, "questions[0].choices", "differ"),
        ({"questions": [{"type": "box"}]}, 422, "questions[0]", "box"),
        (
            {"questions": [PREDICATE | {"instructions": [{"type": "input_image"}]}]},
            422,
            "questions[0].instructions[0]",
            "input_image",
        ),
        ({"questions": [PREDICATE, choice("a", " a" * CONTEXT)]}, 422, "questions[1]", "exceeds the context window"),
        ({"input": " a" * CONTEXT}, 422, "input", "exceeds the context window"),
        ({"temperature": 0}, 422, "temperature", "no field"),
    ],
)
def test_a_refusal_names_its_cause(served, body, status, where, words):
    error = served.post(ROUTE, status, **{"input": "hi", "questions": [PREDICATE]} | body)["error"]
    assert error["param"] == where
    assert words in error["message"]


def test_the_openapi_document_describes_a_call_and_its_reply(served):
    served.check_described(ROUTE, {"input": TEXT, "questions": [each for each, *_ in QUESTIONS]})
