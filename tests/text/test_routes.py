"""The text routes, on tiny models. tests/models compares real ones with sentence-transformers and transformers."""

import asyncio
import json
import os
import time
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from tokenizers import Tokenizer

import opserve
from tests.support import wait_until
from tests.support.models import write_llama
from tests.text.reference import ODD_TEXTS, encoded, run, sentences


def test_embeddings_are_the_graphs_in_the_inputs_order(client, folders):
    texts = ODD_TEXTS + sentences(20)
    vectors = client.embed("embed", texts, truncate=True)
    assert vectors.dtype == np.float32 and vectors.flags.writeable
    np.testing.assert_array_equal(vectors, [run(client, "embed", encoded(folders["embed"], text)) for text in texts])
    np.testing.assert_array_equal(client.embed("embed", texts[2]), vectors[2])
    assert len(client.embed("embed", [])) == 0


def test_dimensions_cut_and_normalise(client):
    whole = client.embed("embed", "the cat")
    cut = client.embed("embed", "the cat", dimensions=8)
    np.testing.assert_allclose(cut, whole[:8] / np.linalg.norm(whole[:8]), rtol=1e-6)


def test_a_prompt_is_read_but_not_pooled(client, folders):
    encoding = encoded(folders["embed"], "query: the cat")
    expected = run(client, "embed", encoding, mask=[2, 2, 2, 1, 1, 1])
    np.testing.assert_array_equal(client.embed("embed", "the cat", prompt_name="query"), expected)
    plain = client.embed("embed", "the cat")
    np.testing.assert_array_equal(client.embed("embed", "the cat", prompt_name="document"), plain)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_long_text_is_cut_as_if_it_had_been_read_whole(client, folders, name, side):
    graph = opserve.from_pretrained(folders["embed"])
    graph.text = replace(graph.text, truncation_side=side)
    client.register(name, graph)
    words = " ".join(sentences(100))
    # The first and last characters give few tokens, so that reading a fixed number of them would not do.
    texts = [words, f"the{' ' * 20_000}{words}{' ' * 20_000}cat", f"{'x' * 101} " * 200 + words + f" {'y' * 101}" * 200]
    expected = [run(client, name, encoded(folders["embed"], text, side=side)) for text in texts]
    np.testing.assert_array_equal(client.embed(name, texts, truncate=True), expected)


@pytest.mark.parametrize("query_words", [0, 3, 30, 31, 45, 100, 400])
def test_pairs_are_cut_longest_first(client, folders, query_words):
    query, documents = "cat " * query_words, ["dog " * count for count in (0, 3, 30, 31, 45, 61, 100, 300, 400, 500)]
    ranks = client.rerank("rerank", query, documents, raw_scores=True, truncate=True)
    logits = [run(client, "rerank", encoded(folders["rerank"], query, document))[0] for document in documents]
    assert [(rank["index"], rank["relevance_score"]) for rank in ranks] == sorted(
        enumerate(logits), key=lambda x: -x[1]
    )


def test_the_longer_of_two_long_texts_keeps_the_odd_token(client, folders):
    pairs = [("cat " * 400, "dog " * 300), ("cat   " * 300, "dog " * 400), ("cat   " * 400, "dog " * 300)]
    for labels, pair in zip(client.classify("classify", pairs, truncate=True), pairs, strict=True):
        logits = run(client, "classify", encoded(folders["classify"], *pair)).astype(float)
        assert labels[0]["score"] == pytest.approx(np.exp(logits.max()) / np.exp(logits).sum(), rel=1e-9)


def test_rerank_options(client, server):
    documents = sentences(6)
    raw = client.rerank("rerank", "the cat", documents, raw_scores=True)
    body = {"query": "the cat", "documents": [{"text": x} for x in documents], "top_n": 2, "return_documents": True}
    results = server.http.post("/v1/rerank", json=body).json()["results"]
    for result, rank in zip(results, raw[:2], strict=True):
        assert result["document"] == {"text": documents[rank["index"]]}
        assert result["relevance_score"] == pytest.approx(1 / (1 + np.exp(-rank["relevance_score"])))
    cut = client.rerank("rerank", "the cat", ["one two three " * 99], max_tokens_per_doc=2, truncate=False)
    assert cut == client.rerank("rerank", "the cat", ["one two"])
    assert client.rerank("rerank", "the cat", []) == []


def test_labels_come_best_first(client, folders):
    items = ["a good film", ("a good film", "a bad book"), ""]
    for item, labels in zip(items, client.classify("classify", items), strict=True):
        logits = run(client, "classify", encoded(folders["classify"], *([item] if isinstance(item, str) else item)))
        expected = dict(zip(["negative", "neutral", "positive"], np.exp(logits) / np.exp(logits).sum(), strict=True))
        assert [label["label"] for label in labels] == sorted(expected, key=expected.get, reverse=True)
        assert {label["label"]: label["score"] for label in labels} == pytest.approx(expected, rel=1e-5)
    assert client.classify("classify", "a good film", top_k=1) == client.classify("classify", items)[0][:1]


def test_entities_are_grouped_and_placed_by_character(client, folders, name):
    """The graph's label for a token depends on that token alone."""
    text_config = opserve.from_pretrained(folders["tag"]).text
    tokenizer = Tokenizer.from_str(text_config.tokenizer)
    table = np.zeros((tokenizer.get_vocab_size(), 5), np.float32)
    table[:, 0] = 1
    for token, label in {"cat": 1, "dog": 2, "paris": 3, "東": 3, "京": 4, "[CLS]": 1}.items():
        table[tokenizer.token_to_id(token), label] = 50
    g = opserve.Graph()
    ids, _ = (g.input(key, "int64", ["batch", "length"]) for key in ("input_ids", "attention_mask"))
    g.output("logits", g.gather(table, ids))
    for side, text in [("right", "\U0001f600 Cat dog cat paris dog in 東京"), ("left", "a " * 9000 + "cat dog")]:
        g.text = replace(text_config, truncation_side=side)
        client.register(name, g)
        entities = client.classify(name, text, truncate=True)
        expected = [("PER", "Cat dog"), ("PER", "cat"), ("LOC", "paris"), ("PER", "dog"), ("LOC", "東京")]
        assert [(x["label"], x["text"]) for x in entities] == (expected if side == "right" else [("PER", "cat dog")])
        assert all(text[x["start"] : x["end"]] == x["text"] and x["score"] > 0.99 for x in entities)
    assert client.classify(name, ["", "the"]) == [[], []]


def test_tokenize_gives_every_token(client, folders, name, tmp_path):
    tokenizer = Tokenizer.from_file(str(folders["embed"] / "tokenizer.json"))
    assert client.tokenize("embed", ODD_TEXTS) == [tokenizer.encode(text).ids for text in ODD_TEXTS]
    client.register(name, opserve.from_pretrained(write_llama(tmp_path)))
    assert client.tokenize(name, "") == [0]
    assert client.tokenize(name, "", add_special_tokens=False) == []


def test_a_text_with_no_tokens_spoils_no_other(client, name, tmp_path):
    graph = opserve.from_pretrained(write_llama(tmp_path), task="embed")
    graph.text = replace(graph.text, tokenizer=json.dumps(json.loads(graph.text.tokenizer) | {"post_processor": None}))
    client.register(name, graph)
    vectors = client.embed(name, ["", "the cat", ""])
    np.testing.assert_array_equal(vectors, [client.embed(name, text) for text in ("", "the cat", "")])
    assert np.isfinite(vectors).all()


def test_the_sdk_reads_half_a_surrogate_pair_as_the_server_does(client):
    assert client.embed("embed", ["a \ud83d b"]).tolist() == client.embed("embed", ["a \ufffd b"]).tolist()


def test_a_wrong_method_is_refused_in_openais_form(server):
    assert server.http.get("/v1/embeddings").json()["error"]["code"] == "method_not_allowed"


def test_the_async_client(client, server):
    async def calls():
        async with opserve.AsyncClient(server.url, api_key=server.infer_key) as awaiting:
            vector = await awaiting.embed("embed", "cat")
            others = awaiting.rerank("rerank", "a", ["b"]), awaiting.classify("tag", "a"), awaiting.tokenize("tag", "a")
            return vector.tolist(), *await asyncio.gather(*others)

    expected = client.rerank("rerank", "a", ["b"]), client.classify("tag", "a"), client.tokenize("tag", "a")
    assert asyncio.run(calls()) == (client.embed("embed", "cat").tolist(), *expected)


def test_a_model_is_found_by_name_version_or_hub_id(client, server, folders, name):
    def ask(model):
        reply = server.http.post("/v1/embeddings", json={"input": "a", "model": model}).json()
        return reply["error"]["message"] if "error" in reply else (reply["model"], reply["version"])

    assert ask(None) == ("embed", 1)
    graph = opserve.from_pretrained(folders["embed"])
    graph.text = replace(graph.text, hub_id="gpt2")
    first = client.register(name, graph).version
    assert ask("gpt2") == (name, first)
    graph.text = replace(graph.text, hub_id="Org/Name")
    client.register(name, graph)
    assert [ask(model) for model in (name, "Org/Name", "hf://org/name")] == [(name, first + 1)] * 3
    assert ask(f"{name}:{first}") == ask(f"Org/Name:{first}") == (name, first)
    assert server.http.get("/v1/models/Org/Name").json()["id"] == name
    assert "must name one: embed, extra" in ask(None)
    assert "has no version 999" in ask(f"{name}:999")
    assert "embed, extra" in ask("text-embedding-3-small")
    g = opserve.Graph()
    g.output("y", g.input("x", "float32", [1]) + 1)
    client.register(name, g, force=True)
    assert "has no tokenizer" in ask(name)
    assert name not in [model["id"] for model in server.http.get("/v1/models").json()["data"]]


@pytest.mark.parametrize(
    ("route", "body", "status", "param", "words"),
    [
        ("embeddings", {}, 422, "input", "missing"),
        ("embeddings", {"input": [1, 2]}, 422, "input", "check_embedding_ctx_length=False"),
        ("embeddings", {"input": [[1, 2]]}, 422, "input", "check_embedding_ctx_length=False"),
        ("embeddings", {"input": [[12345] * 500] * 500}, 422, "input", "check_embedding_ctx_length=False"),
        ("embeddings", {"input": ["a", None]}, 422, "input[1]", "must be a string"),
        ("embeddings", {"input": {"text": "a"}}, 422, "input", "a list of texts"),
        ("embeddings", {"input": ["a", "a " * 63], "truncate": False}, 422, "input[1]", "limit of 64 tokens"),
        ("embeddings", {"input": "a", "dimensions": 33}, 422, "dimensions", "at most the model's 32"),
        ("embeddings", {"input": "a", "dimension": 3}, 422, "dimension", '"dimensions"'),
        ("embeddings", {"input": "a", "prompt_name": "doc"}, 422, "prompt_name", "query"),
        ("embeddings", {"input": "a", "model": "rerank"}, 422, "model", "/v1/rerank"),
        ("embeddings", {"input": "a", "model": "../x\n"}, 404, "model", "embed"),
        ("embeddings", {"input": "a", "timeout_ms": 0.001}, 504, None, "did not finish"),
        ("embeddings", {"input": [""] * 3001}, 413, "input", "--max-texts"),
        ("embeddings", {"input": ["a " * 62] * 2500}, 413, "input", "--max-request-tokens"),
        ("rerank", {"query": "a", "documents": [7]}, 422, "documents[0]", "must be a string"),
        ("rerank", {"query": "a", "documents": [{"title": "b"}]}, 422, "documents[0].text", "missing"),
        ("rerank", {"query": "a", "documents": ["b"], "rank_fields": ["title"]}, 422, "rank_fields", "not supported"),
        ("rerank", {"query": "a " * 40, "documents": ["b " * 40], "truncate": False}, 422, "documents[0]", "64"),
        ("rerank", {"query": "a " * 33, "documents": ["b " * 40]}, 422, "query", "over half"),
        ("classify", {"input": ["a", "a " * 63], "model": "classify"}, 422, "input[1]", "`truncate`"),
        ("embeddings", {"input": "a " * 150_000}, 413, "input", "--max-request-tokens"),
        ("classify", {"input": "a"}, 422, "model", "classify, tag"),
        ("classify", {"input": [{"text": "a", "pair": "b"}], "model": "classify"}, 422, "input[0]", "text_pair"),
        ("classify", {"input": [{"text": "a", "text_pair": "b"}], "model": "tag"}, 422, "input", "text_pair"),
        ("tokenize", {"input": "a" * 5_000_000, "model": "tag"}, 413, "input[0]", "4,194,304"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors_take_openais_form(server, route, body, status, param, words):
    reply = server.http.post(f"/v1/{route}", json=body)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (status, param)
    assert error.keys() == {"message", "type", "param", "code"} and words in error["message"]


def test_bodies_as_clients_write_them(server):
    def vectors(content):
        reply = server.http.post("/v1/embeddings", content=content).raise_for_status()
        return [entry["embedding"] for entry in reply.json()["data"]]

    texts = ["the \ufffd cat", "\\ud83d", "\U0001f600"]
    clean = vectors(json.dumps({"input": texts}))
    idle = {"user": "u", "store": False, "metadata": {}, "model": None, "dimensions": None, "anything": None}
    assert vectors(json.dumps({"input": texts, **idle})) == clean
    assert vectors(json.dumps({"input": texts}, ensure_ascii=False).encode("utf-8-sig")) == clean
    half_an_emoji = ["the \ud83d cat", *texts[1:]]
    assert vectors(json.dumps({"input": half_an_emoji})) == clean
    assert vectors(json.dumps({"input": [*half_an_emoji, "a " * 200_000], "truncate": True}))[:3] == clean


def test_a_long_text_is_read_whole_unless_the_server_is_told_to_cut(client, server, folders, start_server):
    text = "cat " * 62 + "dog " * 31
    reply = server.http.post("/v1/embeddings", json={"input": text}).json()
    mean = np.average(client.embed("embed", ["cat " * 62, "dog " * 31]), axis=0, weights=[2, 1])
    np.testing.assert_allclose(reply["data"][0]["embedding"], mean / np.linalg.norm(mean), atol=1e-6)
    assert reply["usage"]["prompt_tokens"] == 93 + 2 * 2
    with opserve.Client(start_server("--model", folders["embed"], "--truncate").url) as cutting:
        np.testing.assert_array_equal(cutting.embed("embed", text), client.embed("embed", "cat " * 62))
        with pytest.raises(opserve.Invalid, match="limit of 64"):
            cutting.embed("embed", text, truncate=False)


def test_a_huge_text_is_cut_and_more_is_refused(client):
    cut = client.embed("embed", ["a", "cat " * 12_500_000], truncate=True)
    np.testing.assert_array_equal(cut[1], client.embed("embed", "cat " * 62))
    with pytest.raises(opserve.TooLarge, match="--max-text-chars"):
        client.embed("embed", ["a" * (1 << 25)] * 2 + ["a"])


def test_tokens_are_counted_and_no_text_is_logged(server):
    labels = {"graph": "embed", "route": "/v1/embeddings"}
    before = server.metric("opserve_input_tokens_total", **labels)
    reply = server.http.post("/v1/embeddings", json={"input": ["the cat", "a"]})
    assert reply.json()["usage"] == {"prompt_tokens": 7, "total_tokens": 7}
    assert server.metric("opserve_input_tokens_total", **labels) == before + 7
    server.http.post("/v1/embeddings", json={"input": "secret"})
    server.http.post("/v1/embeddings", json={"input": "a", "model": "secret", "prompt_name": "secret"})
    last = server.http.post("/v1/embeddings", json={"input": "secret " * 99, "truncate": False})
    wait_until(lambda: last.headers["x-request-id"] in server.output())
    assert "secret" not in server.output() + server.http.get("/metrics").text


def test_replies_match_the_openapi_document(server):
    document = server.http.get("/openapi.json").json()
    bodies = {
        "/v1/embeddings": {"input": ["a"]},
        "/v2/rerank": {"query": "a", "documents": [{"text": "b"}], "return_documents": True},
        "/v1/classify": {"input": sentences(3), "model": "tag"},
        "/v1/tokenize": {"input": "a", "model": "tag"},
        "/v1/models": None,
    }

    def check(value, described):
        jsonschema.validate(value, described["content"]["application/json"]["schema"] | document)

    for route, body in bodies.items():
        method = "post" if body else "get"
        operation = document["paths"][route][method]
        if body:
            check(body, operation["requestBody"])
        check(server.http.request(method, route, json=body).json(), operation["responses"]["200"])
        check(
            server.http.request(method, route, headers={"authorization": ""}).json(), operation["responses"]["default"]
        )
    assert "/v1/models/{model}" in document["paths"]


def test_a_remembered_list_of_models_hides_no_change(start_server, folders):
    server, graph = start_server(), opserve.from_pretrained(folders["embed"])

    def found():
        """And then the store looks old enough to be remembered."""
        replies = []
        for _ in range(3):
            replies.append(server.http.post("/v1/embeddings", json={"model": "org/name", "input": "cat"}).status_code)
            for path in server.data_dir / "graphs", *server.data_dir.glob("graphs/*/index.json"):
                if path.stat().st_mtime > time.time() - 60:
                    os.utime(path, (0, time.time() - 100))
        return set(replies)

    with opserve.Client(server.url) as client:
        client.register("a", graph)
        assert found() == {404}
        graph.text = replace(graph.text, hub_id="org/name")
        client.register("a", graph)
        assert found() == {200}
        client.register("b", graph)
        assert found() == {422}
        client.graph("a").delete()
        assert found() == {200}
