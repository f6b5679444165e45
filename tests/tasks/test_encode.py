"""Texts over a model's limit, against the same model on texts that fit it."""

import numpy as np
import pytest

import opserve
from opserve.errors import Invalid
from opserve_service.tasks import encode
from tests.support.models import InProcess, write_bert
from tests.tasks.harness import Harness
from tests.text.reference import sentences

WORDS = " ".join(sentences(30)).replace("xyzzy", "cat").split()[:300]  # each is one token


@pytest.fixture(scope="module")
def harness():
    with Harness() as running:
        yield running


@pytest.fixture(scope="module")
def embedder(harness, tmp_path_factory):
    return harness.load(write_bert(tmp_path_factory.mktemp("embed")))


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return opserve.from_pretrained(write_bert(tmp_path_factory.mktemp("rerank"), "rerank"))


def spelled(words):
    return " ".join(words)


@pytest.mark.parametrize(("normalize", "prompt_name", "room"), [(True, None, 62), (False, "query", 60)])
def test_an_embedding_is_the_weighted_mean_of_its_windows(harness, tmp_path, normalize, prompt_name, room):
    model = harness.load(write_bert(tmp_path, normalize=normalize, prompts={"query": "query: "}, include_prompt=False))
    parts = [WORDS[start : start + room] for start in range(0, 300, room)]
    alone = harness.start(encode.embed, model, list(map(spelled, parts)), prompt_name=prompt_name)
    mean = np.average(alone.result(), axis=0, weights=list(map(len, parts)))
    for kept in 32, 8:
        whole = harness.start(encode.embed, model, [spelled(WORDS)], prompt_name=prompt_name, dimensions=kept)
        expected = mean[:kept] / (np.linalg.norm(mean[:kept]) if normalize else 1)
        np.testing.assert_allclose(whole.result()[0], expected, atol=1e-6)
        assert whole.timings.input_tokens == alone.timings.input_tokens


@pytest.mark.parametrize("truncate", [None, True, False])
def test_nothing_after_a_long_run_goes_unread(harness, embedder, truncate):
    spaced, plain = harness.run(encode.embed, embedder, [f"cat{' ' * 70_000}dog dog", "cat dog dog"], truncate=truncate)
    np.testing.assert_array_equal(spaced, plain)


def test_a_text_whose_excess_follows_a_long_word_is_refused(harness, embedder):
    with pytest.raises(Invalid, match=r"input\[0\] is over"):
        harness.run(encode.embed, embedder, ["0f" * 150_000 + " word" * 1000], truncate=False)


def test_a_prompt_that_fills_the_window_is_refused(harness, tmp_path):
    model = harness.load(write_bert(tmp_path, prompts={"query": "cat " * 62}))
    with pytest.raises(Invalid, match="no room"):
        harness.run(encode.embed, model, ["dog"], prompt_name="query")


def test_a_document_scores_as_its_best_window(harness, reranker):
    model, starts = harness.load(reranker), [0, 45, 90, 135, 180, 225, 241]
    windows = [("the cat", spelled(WORDS[start : start + 59])) for start in starts]
    ranked = harness.start(encode.rerank, model, "the cat", [spelled(WORDS)])
    logits = InProcess(reranker)(windows)
    assert ranked.result() == logits.max() != logits[0]
    assert ranked.timings.input_tokens == 7 * 64
    assert harness.run(encode.rerank, model, "the cat", [spelled(WORDS)], max_tokens_per_doc=104) == logits[:2].max()


def test_a_rerankers_template_writes_each_window(harness, reranker):
    source = "[CLS] query {{ messages[0].content }} passage {{ messages[1].content }} yes [SEP]"
    model, plain = harness.load(reranker, chat_template=source), InProcess(reranker)

    def logit(words):
        return plain([f"query the cat passage {spelled(words)} yes"])[0, 0]

    def ranked(words, **options):
        return harness.run(encode.rerank, model, "the cat", [spelled(words)], **options)[0]

    assert ranked(WORDS[:9]) == ranked(WORDS, max_tokens_per_doc=9) == logit(WORDS[:9])
    assert ranked(WORDS, truncate=True) == logit(WORDS[:57])
    assert ranked(WORDS[:100]) == max(logit(WORDS[:57]), logit(WORDS[43:100]))


def test_a_query_that_follows_the_document_is_in_each_window(harness, reranker):
    model = harness.load(reranker, chat_template="[CLS] {{ messages[1].content }} for {{ messages[0].content }} [SEP]")
    logits = InProcess(reranker)([f"{spelled(words)} for the cat" for words in (WORDS[:59], WORDS[41:100])])
    assert harness.run(encode.rerank, model, "the cat", [spelled(WORDS[:100])]) == logits.max()


def test_only_a_rerankers_template_writes_control_tokens(harness, reranker):
    source = "[CLS] {{ given_instruction }} [SEP] {{ messages[0].content }} [SEP] {{ messages[1].content }} [SEP]"
    model = harness.load(reranker, chat_template=source)
    named, spelt = (
        harness.run(encode.rerank, model, f"a {name}", [f"{name} yes"], instruction=name)
        for name in ("[SEP]", "[ sep ]")
    )
    assert named == spelt


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "takes no instruction"),
        ("{{ messages[0].content }} {{ messages[1].content }}", "takes no instruction"),
        ("{{ messages[0].content }}", 'the role "document"'),
    ],
)
def test_no_text_given_to_a_reranker_goes_unread(harness, reranker, source, cause):
    with pytest.raises(Invalid, match=cause):
        harness.run(encode.rerank, harness.load(reranker, chat_template=source), "cat", ["dog"], instruction="why")


def test_each_entity_of_a_long_text_is_found_once(harness, tmp_path):
    """The graph's label for a token depends on that token alone."""
    config = opserve.from_pretrained(write_bert(tmp_path, "tag")).text
    tokenizer = InProcess(opserve.from_pretrained(tmp_path)).tokenizer
    table = np.zeros((tokenizer.get_vocab_size(), 5), np.float32)
    table[:, 0], table[tokenizer.token_to_id("cat"), 1], table[tokenizer.token_to_id("dog"), 2] = 1, 50, 50
    g = opserve.Graph()
    ids, _ = (g.input(key, "int64", ["batch", "length"]) for key in ("input_ids", "attention_mask"))
    g.output("logits", g.gather(table, ids))
    g.text = config
    text, expected = "", []
    for index in range(700):
        name = "Cat" + " dog" * (index % 4 + 90 * (index == 99))
        expected.append((len(text), len(text) + len(name), name))
        text += name + " 東京 the" * (index % 3) + "  "
    [entities] = harness.run(encode.tag, harness.load(g), [text])
    assert [(entity["start"], entity["end"], entity["text"]) for entity in entities] == expected


def test_a_million_bytes_are_tokenized_within_a_small_budget(tmp_path):
    with Harness(memory_budget_bytes=64 << 20) as harness:
        [ids] = harness.run(encode.tokenize, harness.load(write_bert(tmp_path)), ["東京" * 170_000])
        assert len(ids) == 340_002


def test_a_graph_that_would_read_its_padding_is_given_none(harness, embedder):
    g = opserve.Graph()
    ids, _ = (g.input(key, "int64", ["batch", "length"]) for key in ("input_ids", "attention_mask"))
    g.output("embedding", g.reduce_mean(g.cast(ids, "float32"), axes=[1], keepdims=True))
    g.text = embedder.text
    model, texts = harness.load(g), ["cat", "the cat sat", "dog"]
    assert harness.run(encode.embed, model, texts) == [harness.run(encode.embed, model, [text])[0] for text in texts]
