"""Images through the routes, the SDK and the store."""

import asyncio
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import openai
import pytest
from typer.testing import CliRunner

import opserve
from opserve.cli import app
from tests.support import wait_until
from tests.support.calls import ENDLESS, RawConnection, head
from tests.support.images import LABELS, MAX_TOKENS, as_input, good_files, picture, saved, write_vit
from tests.support.models import change

FILES = good_files(7)
IMAGE = as_input(saved(picture()))


def cosines(a, b):
    a, b = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (np.float64(a), np.float64(b)))
    return a @ b.T


def test_labels_come_best_first(server, client):
    reply = server.http.post("/v1/classify", json={"model": "labels", "input": IMAGE}).json()
    [entry] = reply["data"]
    scores = [label["score"] for label in entry["labels"]]
    assert sorted(label["label"] for label in entry["labels"]) == sorted(LABELS)
    assert scores == sorted(scores, reverse=True) and sum(scores) == pytest.approx(1)
    assert reply["usage"]["prompt_tokens"] == 9
    assert client.classify("labels", picture(), top_k=2) == entry["labels"][:2]


@pytest.mark.parametrize("model", ["clip", "siglip"])
def test_texts_and_images_keep_their_places_and_their_bits(server, client, model):
    items = ["a cat", FILES[0], FILES[1], "the dog sat on the mat " * 9, "", FILES[2]]
    alone = [client.embed(model, item) for item in items]
    np.testing.assert_array_equal(client.embed(model, items), alone)
    np.testing.assert_array_equal(client.embed(model, items, dimensions=5), np.array(alone)[:, :5])
    sent = [{"text": items[0]}, as_input(items[1])]
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as stock:
        reply = stock.embeddings.create(model=model, input=sent)
    np.testing.assert_array_equal([entry.embedding for entry in reply.data], alone[:2])
    assert reply.usage.prompt_tokens == 9 + (MAX_TOKENS if model == "siglip" else 3)


@pytest.mark.parametrize("model", ["clip", "siglip"])
def test_candidate_labels_are_scored_by_their_cosines(client, folders, model):
    text, labels = opserve.from_pretrained(folders[model]).text, ["cat", "{0} {}", "dog"]
    sentences = [f"a {label} {{x}}" for label in labels]
    powers = np.exp(
        text.logit_scale * cosines(client.embed(model, FILES), client.embed(model, sentences)) + text.logit_bias
    )
    expected = powers / (powers.sum(1, keepdims=True) if model == "clip" else 1 + powers)
    found = client.classify(model, FILES, candidate_labels=labels, hypothesis_template="a {} {x}")
    by_label = [{entry["label"]: entry["score"] for entry in entries} for entries in found]
    np.testing.assert_allclose([[scores[label] for label in labels] for scores in by_label], expected, rtol=1e-9)


def test_requests_share_batches_and_keep_their_bits(server, client):
    alone, body = [client.embed("clip", file) for file in FILES], json.dumps(ENDLESS).encode()

    def have_shared():
        np.testing.assert_array_equal(list(pool.map(lambda file: client.embed("clip", file), FILES)), alone)
        requests, runs = (server.metric(f"opserve_batch_requests_{x}", graph="clip") for x in ("sum", "count"))
        return requests > runs

    # They gather while a long call holds the worker.
    with ThreadPoolExecutor(len(FILES)) as pool, RawConnection(server, head("/v1/run", len(body)) + body):
        wait_until(have_shared)


@pytest.mark.parametrize(
    ("route", "body", "status", "param", "words"),
    [
        ("embeddings", {"model": "bert", "input": ["a", IMAGE]}, 422, "input[1]", '"bert" takes only text'),
        ("embeddings", {"model": "vectors", "input": [IMAGE, "a.jpg"]}, 422, "input[1]", "takes only images"),
        ("classify", {"model": "labels", "input": "a.jpg"}, 422, "input[0]", "pathlib.Path"),
        ("tokenize", {"model": "labels", "input": "a"}, 422, "input", "takes images, not text"),
        ("embeddings", {"input": {"image": "http://127.0.0.1:1/a.png"}}, 422, "input[0].image", "fetches no URL"),
        ("embeddings", {"input": {"image": "photo.png"}}, 422, "input[0].image", "opens no path"),
        ("embeddings", {"input": {"image": None}}, 422, "input[0].image", "must hold the file itself"),
        ("embeddings", {"input": [IMAGE | {"text": "a"}]}, 422, "input[0]", 'or be {"image": "data:'),
        ("embeddings", {"model": "clip", "input": ["a", IMAGE["image"]]}, 422, "input[1]", "would be read as a text"),
        ("embeddings", {"model": "clip", "input": {"image": "data:;base64,é1"}}, 422, "input[0]", "its base64"),
        ("embeddings", {"input": [IMAGE] * 41}, 413, "input", "41 images, but the limit is 40 (--max-images)"),
        ("embeddings", {"model": "clip", "input": [IMAGE, "a " * 20], "truncate": False}, 422, "input[1]", "limit"),
        ("classify", {"model": "clip", "input": IMAGE}, 422, "candidate_labels", "has no labels of its own"),
        ("classify", {"model": "labels", "input": IMAGE, "candidate_labels": ["a"]}, 422, "candidate_labels", "CLIP"),
        ("classify", {"model": "vectors", "input": IMAGE, "candidate_labels": ["a"]}, 422, "candidate_labels", "CLIP"),
        (
            "classify",
            {"model": "clip", "input": IMAGE, "candidate_labels": []},
            422,
            "candidate_labels",
            "at least one",
        ),
        ("classify", {"model": "clip", "input": IMAGE, "candidate_labels": [1]}, 422, "candidate_labels[0]", "string"),
        ("classify", {"input": IMAGE, "hypothesis_template": "{}"}, 422, "hypothesis_template", "needs candidate"),
        (
            "classify",
            {"model": "clip", "input": IMAGE, "candidate_labels": ["a"], "hypothesis_template": "{0}"},
            422,
            "hypothesis_template",
            "{} once",
        ),
    ],
)
def test_a_wrong_request_says_why(server, route, body, status, param, words):
    reply = server.http.post(f"/v1/{route}", json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (status, param)
    assert words in reply.json()["error"]["message"]


def test_an_upload_is_shown_the_right_form(server):
    for sent in {"content": FILES[0]}, {"files": {"file": FILES[0]}}:
        reply = server.http.post("/v1/classify", **sent)
        assert reply.status_code == 400 and 'send {"input": {"image": ' in reply.json()["error"]["message"]


def test_the_lists_say_which_models_take_images(server):
    cards = {card["id"]: card.get("modalities") for card in server.http.get("/v1/models").json()["data"]}
    assert [cards[name] for name in ("labels", "clip", "bert")] == [["image"], ["text", "image"], None]
    held = {model["name"]: model for model in server.http.get("/v1/overview").json()["models"]}
    assert (held["labels"]["task"], list(held["labels"]["inputs"])) == ("classify", ["pixels"])


def test_the_sdk_takes_a_path_a_file_bytes_or_an_image(server, client, tmp_path):
    picture().save(path := tmp_path / "photo.png")
    forms, expected = [path, path.read_bytes(), bytearray(path.read_bytes()), picture()], client.embed("clip", path)

    async def ask():
        async with opserve.AsyncClient(server.url) as awaiting:
            return await awaiting.embed("clip", iter(forms))

    np.testing.assert_array_equal([*client.embed("clip", forms), *asyncio.run(ask())], [expected] * 8)
    with path.open("rb") as file:
        np.testing.assert_array_equal(client.embed("clip", file), expected)
    with pytest.raises(opserve.Invalid, match="fromarray"):
        client.embed("clip", np.asarray(picture()))
    assert not np.array_equal(client.embed("clip", str(path)), expected)
    with pytest.raises(opserve.Invalid, match=r"input\[1\] cannot be read: .*absent.png"):
        client.classify("labels", [path, tmp_path / "absent.png"])


def test_the_sdk_needs_no_pillow(server, folders, tmp_path):
    picture().save(path := tmp_path / "photo.png")
    code = f"""
import pathlib, sys
sys.modules["PIL"] = None
import opserve
opserve.from_pretrained({str(folders["clip"])!r})
print(len(opserve.Client({server.url!r}).classify("labels", pathlib.Path({str(path)!r}))))"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == f"{len(LABELS)}\n"


@pytest.mark.parametrize("model", ["vectors", "clip", "siglip"])
@pytest.mark.parametrize(
    ("precision", "least"), [("bfloat16", 0.999), ("int16", 0.99999), ("int8", 0.999), ("int4", 0.9)]
)
def test_every_precision_stays_near_float32(client, folders, model, precision, least):
    items = FILES[:3] + ["a cat"] * (model != "vectors")
    client.register("rounded", opserve.from_pretrained(folders[model]), precision=precision)
    assert cosines(client.embed("rounded", items), client.embed(model, items)).diagonal().min() > least


def test_models_survive_a_backup_and_a_restart(server, client, start_server, tmp_path):
    first = start_server()
    for command, url in ("export", server.url), ("import", first.url):
        assert (
            CliRunner()
            .invoke(app, ["store", command, str(tmp_path / "backup.tar")], env={"OPSERVE_URL": url})
            .exit_code
            == 0
        )
    first.stop()
    with opserve.Client(start_server(data_dir=first.data_dir).url) as other:
        assert other.classify("labels", FILES[0]) == client.classify("labels", FILES[0])
        np.testing.assert_array_equal(*(each.embed("siglip", [FILES[0], "a"]) for each in (other, client)))


def test_a_graph_keeps_its_image_config_as_json(folders):
    graph = opserve.from_pretrained(folders["clip"])
    assert opserve.Graph.from_json(graph.to_json()).text == graph.text


@pytest.mark.parametrize(
    ("text", "image", "words"),
    [
        ({}, {"crop": [24, 16]}, "uint8 [batch, 24, 16, 3]"),
        ({}, {"crop": [9000, 9000]}, "--max-image-pixels"),
        ({}, {"size": [0]}, "the length of the shorter side"),
        ({}, {"patches": 0}, "patches must be 1 or more"),
        ({}, {"filter": "best"}, "text.image.filter"),
        ({"task": "rerank"}, {}, "the task must be embed or classify"),
    ],
)
def test_a_config_that_does_not_fit_its_graph_is_refused(client, folders, text, image, words):
    graph = opserve.from_pretrained(folders["vectors"])
    graph.text = replace(graph.text, image=replace(graph.text.image, **image), **text)
    with pytest.raises(opserve.Invalid, match=re.escape(words)):
        client.register("unfit", graph)


@pytest.mark.parametrize(
    ("file", "settings", "words"),
    [
        ("preprocessor_config.json", {"size": 32}, "32 by 32 pixels are 16 patches"),
        ("preprocessor_config.json", {"size": {"shortest_edge": 24}}, "does not give every image one size"),
        ("preprocessor_config.json", {"size": {"height": 24, "width": 24, "longest_edge": 9}}, "longest_edge"),
        ("preprocessor_config.json", {"image_processor_type": "ConvNextImageProcessor"}, "ConvNext"),
        ("preprocessor_config.json", {"image_std": [1, 0, 1]}, "must not be 0"),
        ("preprocessor_config.json", {"image_mean": [0.5, 0.5]}, "one number, or three"),
        ("preprocessor_config.json", {"resample": 9}, "resample"),
        ("preprocessor_config.json", {"do_pad": True}, "do_pad"),
        ("config.json", {"num_channels": 1}, "num_channels"),
        ("config.json", {"hidden_size": 64}, "does not fit"),
        ("config.json", {"id2label": {"0": "one"}}, "has 4 labels"),
    ],
)
def test_a_folder_that_would_be_misread_is_refused(tmp_path, file, settings, words):
    with pytest.raises(opserve.Invalid, match=words):
        opserve.from_pretrained(change(write_vit(tmp_path), file, **settings))


def test_the_task_may_be_chosen(folders):
    assert list(opserve.from_pretrained(folders["labels"], task="embed").outputs) == ["embedding"]
    for model, task, words in ("clip", "classify", "candidate_labels"), ("labels", "generate", "embed or classify"):
        with pytest.raises(opserve.Invalid, match=words):
            opserve.from_pretrained(folders[model], task=task)
