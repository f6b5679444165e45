"""OpenAI's, Cohere's and LangChain's own clients, with a key that has only the role infer."""

import cohere
import numpy as np
import openai
import pytest
from langchain_openai import OpenAIEmbeddings
from tokenizers import Tokenizer

from tests.text.reference import ODD_TEXTS, sentences


def test_openai(client, server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.infer_key) as stock:
        for form in (openai.omit, "float"):
            reply = stock.embeddings.create(model="embed", input=ODD_TEXTS, encoding_format=form, user="someone")
            assert [entry.index for entry in reply.data] == list(range(len(ODD_TEXTS)))
            vectors = np.float32([entry.embedding for entry in reply.data])
            np.testing.assert_array_equal(vectors, client.embed("embed", ODD_TEXTS))
        assert {model.id: model.task for model in stock.models.list()} == {
            x: x for x in ("embed", "rerank", "classify", "tag")
        }
        assert stock.models.retrieve("embed:1").max_tokens == 64
        with pytest.raises(openai.NotFoundError) as raised:
            stock.embeddings.create(model="other", input="a")
        assert (raised.value.code, raised.value.param) == ("not_found", "model")
        with pytest.raises(openai.AuthenticationError):
            stock.with_options(api_key="wrong").models.list()


@pytest.mark.parametrize("kind", [cohere.Client, cohere.ClientV2])
def test_cohere(client, server, kind):
    documents = sentences(5)
    stock = kind(api_key=server.infer_key, base_url=server.url)
    results = stock.rerank(model="rerank", query="the cat", documents=documents, top_n=3).results
    ranks = [{"index": result.index, "relevance_score": result.relevance_score} for result in results]
    assert ranks == client.rerank("rerank", "the cat", documents, top_n=3)


def test_langchain(client, server, folders, monkeypatch):
    options = {"model": "embed", "base_url": f"{server.url}/v1", "api_key": server.infer_key}
    stock, texts = OpenAIEmbeddings(**options, check_embedding_ctx_length=False), sentences(1100, most_words=8)
    np.testing.assert_array_equal(np.float32(stock.embed_documents(texts)), client.embed("embed", texts))
    np.testing.assert_array_equal(np.float32(stock.embed_query(texts[0])), client.embed("embed", texts[0]))

    class Encoding:  # tiktoken would download its own
        def encode_ordinary(self, text):
            return Tokenizer.from_file(str(folders["embed"] / "tokenizer.json")).encode(text).ids

    monkeypatch.setattr("tiktoken.encoding_for_model", lambda _: Encoding())
    with pytest.raises(openai.UnprocessableEntityError, match="check_embedding_ctx_length=False"):
        OpenAIEmbeddings(**options).embed_documents(["a"])
