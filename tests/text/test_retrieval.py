"""Sparse vectors and vectors for each token: long texts, the forms of a reply, and stock clients."""

import asyncio

import msgpack
import numpy as np
import openai
import pytest

import opserve
from opserve.errors import Invalid
from tests.support.models import InProcess, write_bert, write_files
from tests.support.retrievers import VOCABULARY, write_colbert, write_splade

from .reference import sentences

WORDS = " ".join(sentences(30)).replace("xyzzy", "cat").split()[:150]  # each is one token
TEXTS = ["The cat sat.", "", "Where is the river, and why?"]


@pytest.fixture(scope="module", autouse=True)
def _models(client, tmp_path_factory):
    for name, write in {"splade": write_splade, "colbert": write_colbert}.items():
        client.register(name, opserve.from_pretrained(write(tmp_path_factory.mktemp(name))))
    yield
    for name in "splade", "colbert":
        client.graph(name).delete()


def in_windows(room):
    return [" ".join(WORDS[start : start + room]) for start in range(0, len(WORDS), room)]


def dense(vector):
    found = np.zeros(VOCABULARY, np.float32)
    found[vector["indices"]] = vector["values"]
    return found


@pytest.mark.parametrize("strategy", ["max", "sum"])
def test_a_long_texts_sparse_vector_pools_its_windows_as_the_model_pools_tokens(client, name, tmp_path, strategy):
    client.register(name, opserve.from_pretrained(write_splade(tmp_path, strategy)))
    expected = getattr(np, strategy)(list(map(dense, client.embed(name, in_windows(62)))), axis=0)
    assert 5 < np.count_nonzero(expected) < VOCABULARY
    np.testing.assert_allclose(dense(client.embed(name, " ".join(WORDS))), expected, rtol=1e-6)
    largest = client.embed(name, " ".join(WORDS), dimensions=5)
    assert largest["indices"].tolist() == sorted(np.argsort(-expected)[:5])


@pytest.mark.parametrize(("prompt_name", "room", "rows"), [(None, 50, 3 * 53), ("query", 10, 15 * 13)])
def test_a_long_text_has_the_vectors_of_all_its_windows(client, prompt_name, room, rows):
    whole = client.embed("colbert", " ".join(WORDS), prompt_name=prompt_name)
    parts = client.embed("colbert", in_windows(room), prompt_name=prompt_name)
    assert whole.shape == (rows, 8)
    np.testing.assert_array_equal(whole, np.concatenate(parts))
    np.testing.assert_array_equal(
        client.embed("colbert", " ".join(WORDS), prompt_name=prompt_name, truncate=True), parts[0]
    )


def test_queries_are_filled_up_and_documents_lose_their_punctuation(server):
    for prompt_name, vectors, tokens in ("query", 13, 13), ("document", 6, 7):
        body = {"model": "colbert", "input": TEXTS[0], "prompt_name": prompt_name}
        reply = server.http.post("/v1/embeddings", json=body).json()
        assert (len(reply["data"][0]["embedding"]), reply["usage"]["total_tokens"]) == (vectors, tokens)


@pytest.mark.parametrize("query", ["the cat", " ".join(WORDS[:70])], ids=len)
def test_a_rank_is_the_max_sim_of_the_embeddings(client, query):
    documents = [*TEXTS, " ".join(WORDS * 8)]
    asked = client.embed("colbert", query, prompt_name="query")
    expected = [(asked @ vectors.T).max(1).sum() for vectors in client.embed("colbert", documents)]
    ranks = client.rerank("colbert", query, documents)
    assert [rank["index"] for rank in ranks] == np.argsort(expected)[::-1].tolist()
    np.testing.assert_allclose([rank["relevance_score"] for rank in ranks], sorted(expected)[::-1], rtol=1e-5)
    cut = client.rerank("colbert", query, documents[-1:], max_tokens_per_doc=60)
    assert cut == client.rerank("colbert", query, [" ".join(WORDS[:60])])


def test_refusals_name_their_cause(client):
    long = " ".join(WORDS)
    with pytest.raises(Invalid, match="query is over the model's limit of 13"):
        client.rerank("colbert", long, ["a"], truncate=False)
    with pytest.raises(Invalid, match=r"documents\[1\] is over the model's limit of 53"):
        client.rerank("colbert", "a", ["a", long], truncate=False)
    with pytest.raises(Invalid, match="takes no instruction"):
        client.rerank("colbert", "a", ["a"], instruction="why")
    with pytest.raises(Invalid, match="use /v1/embeddings"):
        client.rerank("splade", "a", ["a"])
    with pytest.raises(Invalid, match="at most the model's 8"):
        client.embed("colbert", "a", dimensions=9)


@pytest.mark.parametrize(
    ("kinds", "cause"),
    [
        (["MLMTransformer", "Pooling"], "fill-mask"),
        (["Transformer", "SpladePooling"], "feature-extraction"),
        (["Transformer", "Normalize"], "A Normalize after the Transformer of a SentenceTransformer"),
        (["MLMTransformer", "SpladePooling", "Normalize"], "sequence of modules"),
        (["Transformer", "MultiVectorMask", "HierarchicalTokenPooling"], "sequence of modules"),
    ],
    ids=str,
)
def test_modules_that_would_be_misread_are_refused(tmp_path, kinds, cause):
    listed = [{"path": "1_Pooling" * (kind == "Pooling"), "type": f"sentence_transformers.{kind}"} for kind in kinds]
    with pytest.raises(Invalid, match=cause):
        opserve.from_pretrained(write_files(write_bert(tmp_path), {"modules.json": listed}))


def test_splade_never_holds_the_logits_of_the_whole_vocabulary(tmp_path):
    words = {"bert.embeddings.word_embeddings.weight": (0, 30_000, 32), "cls.predictions.bias": (0, 30_000)}
    model = InProcess(opserve.from_pretrained(write_splade(tmp_path, **words)))
    inputs = model.tokens([" ".join(WORDS)] * 8)
    assert model.bind(inputs).peak_bytes < inputs["input_ids"].size * 30_000 * 4 / 6


def as_lists(embedding):
    """In float32, which JSON gives in its shortest form."""
    if isinstance(embedding, dict):
        return {key: as_lists(part) for key, part in embedding.items()}
    return np.asarray(embedding, np.float32).tolist()


@pytest.mark.filterwarnings("ignore:Pydantic serializer")
@pytest.mark.parametrize("model", ["splade", "colbert"])
def test_every_client_gets_the_same_numbers(server, client, model):
    expected = list(map(as_lists, client.embed(model, TEXTS)))
    assert [as_lists(client.embed(model, text)) for text in TEXTS] == expected
    body = {"model": model, "input": TEXTS}
    packed = server.http.post("/v1/embeddings", json=body, headers={"accept": "application/msgpack"})
    for reply in server.http.post("/v1/embeddings", json=body).json(), msgpack.unpackb(packed.content):
        assert [as_lists(entry["embedding"]) for entry in reply["data"]] == expected
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.api_key) as stock:
        assert [as_lists(entry.embedding) for entry in stock.embeddings.create(**body).data] == expected

    async def embedded():
        async with opserve.AsyncClient(server.url, api_key=server.api_key) as awaited:
            return await asyncio.gather(*(awaited.embed(model, text) for text in TEXTS))

    assert list(map(as_lists, asyncio.run(embedded()))) == expected
