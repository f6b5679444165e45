"""Published models behind the text routes, against sentence-transformers and transformers' pipelines."""

import numpy as np
import pytest

import opserve
from tests.support import Server

torch = pytest.importorskip("torch")

import transformers  # noqa: E402
from sentence_transformers import CrossEncoder, SentenceTransformer  # noqa: E402

from tests.support.models import write_bert  # noqa: E402

from .references import LONG_TEXT, TEXTS, assert_matches, save_random  # noqa: E402

pytestmark = pytest.mark.model

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TAGGER = "dslim/bert-base-NER"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    opserve.from_pretrained(f"hf://{EMBEDDER}")  # a download may take longer than a test's server has to start
    server = Server("--model", f"hf://{EMBEDDER}", data_dir=tmp_path_factory.mktemp("store"))
    with server, opserve.Client(server.url) as connected:
        yield connected


def test_embeddings(client):
    model, texts = SentenceTransformer(EMBEDDER, device="cpu"), [*TEXTS, LONG_TEXT * 20]
    vectors = client.embed("all-MiniLM-L6-v2", texts, truncate=True)
    assert_matches(vectors, model.encode(texts))
    np.testing.assert_array_equal(vectors, [client.embed(EMBEDDER, text, truncate=True) for text in texts])
    expected = model.encode(TEXTS[:-1], truncate_dim=64, normalize_embeddings=True)
    assert_matches(client.embed(EMBEDDER, TEXTS[:-1], dimensions=64, truncate=True), expected)
    assert_matches(client.embed(EMBEDDER, TEXTS[0], prompt_name="query"), model.encode(TEXTS[0], prompt_name="query"))
    assert client.tokenize(EMBEDDER, texts) == model.tokenizer(texts)["input_ids"]


@pytest.mark.parametrize("include_prompt", [True, False])
def test_prompts(client, tmp_path, include_prompt):
    prompts = {"query": "query: ", "document": "passage", "none": ""}
    write_bert(tmp_path, prompts=prompts, default_prompt_name="query", include_prompt=include_prompt)
    client.register("prompted", opserve.from_pretrained(tmp_path))
    model = SentenceTransformer(str(tmp_path), device="cpu")
    for name in (None, *prompts):
        vectors = client.embed("prompted", TEXTS, prompt_name=name, truncate=True)
        assert_matches(vectors, model.encode(TEXTS, prompt_name=name))


@pytest.mark.parametrize(("query", "documents"), [("Where is Paris?", TEXTS), (LONG_TEXT, ["Rain.", LONG_TEXT * 9])])
def test_reranking(client, query, documents):
    client.register("reranker", opserve.from_pretrained(f"hf://{RERANKER}"))
    expected = CrossEncoder(RERANKER, device="cpu").rank(query, documents, activation_fn=torch.nn.Identity())
    logits = {rank["corpus_id"]: rank["score"] for rank in expected}
    ranks = client.rerank(RERANKER, query, documents, raw_scores=True, truncate=True)
    assert ranks[0]["index"] == expected[0]["corpus_id"]
    assert_matches([rank["relevance_score"] for rank in ranks], [logits[rank["index"]] for rank in ranks])


def assert_same_labels(ours, theirs):
    for found, expected in zip(ours, theirs, strict=True):
        assert [x["label"] for x in found] == [x["label"] for x in expected]
        assert_matches([x["score"] for x in found], [x["score"] for x in expected])


def test_classifying(client):
    client.register("classifier", opserve.from_pretrained(f"hf://{CLASSIFIER}"))
    pipeline = transformers.pipeline("text-classification", CLASSIFIER, device="cpu")
    items = [*TEXTS, {"text": "A fine film.", "text_pair": "A dull book."}]
    assert_same_labels(client.classify(CLASSIFIER, items, truncate=True), pipeline(items, truncation=True, top_k=None))


@pytest.mark.parametrize(
    ("family", "problem"),
    [("bert", "multi_label_classification"), ("roberta", "regression"), ("llama", "single_label_classification")],
)
def test_kinds_of_score(client, tmp_path, family, problem):
    save_random(tmp_path, family, "AutoModelForSequenceClassification", num_labels=3, problem_type=problem)
    client.register("scored", opserve.from_pretrained(tmp_path))
    items = ["the cat sat", LONG_TEXT, {"text": "the dog", "text_pair": LONG_TEXT}]
    pipeline = transformers.pipeline("text-classification", str(tmp_path), device="cpu")
    assert_same_labels(client.classify("scored", items, truncate=True), pipeline(items, truncation=True, top_k=None))


def test_tagging(client):
    client.register("tagger", opserve.from_pretrained(f"hf://{TAGGER}"))
    texts = [
        "🙂 Angela Merkel met José Nuñez of the European Central Bank in São Paulo, then flew to Reykjavik.",
        "Wolfgang Amadeus Mozart and Szczepanski",
        *TEXTS[:-1],
    ]
    pipeline = transformers.pipeline("token-classification", TAGGER, aggregation_strategy="simple", device="cpu")
    found = client.classify(TAGGER, texts)
    assert found[0][0]["text"] == "Angela Merkel"
    for entities, expected in zip(found, pipeline(texts), strict=True):
        spans = [(x["entity_group"], x["start"], x["end"]) for x in expected]
        assert [(x["label"], x["start"], x["end"]) for x in entities] == spans
        assert_matches([x["score"] for x in entities], [x["score"] for x in expected])


def test_the_end_of_a_long_text_counts(client):
    filler = "The committee met again and discussed the budget. " * 100
    client.register("reranker", opserve.from_pretrained(f"hf://{RERANKER}"))
    documents = [filler, filler + "Paris is the capital of France."]
    best, worst = client.rerank(RERANKER, "What is the capital of France?", documents, raw_scores=True)
    assert best["index"] == 1 and best["relevance_score"] > worst["relevance_score"] + 3
    client.register("tagger", opserve.from_pretrained(f"hf://{TAGGER}"))
    text = (filler[:500] + "Angela Merkel agreed. ") * 12
    names = [entity for entity in client.classify(TAGGER, text) if entity["label"] == "PER"]
    # In so odd a text the model finds only a part of each name, as it does in transformers.
    assert [entity["start"] for entity in names if "Angela" in entity["text"]] == [500 + 522 * i for i in range(12)]
    assert all(entity["text"] == text[entity["start"] : entity["end"]] in "Angela Merkel" for entity in names)
