"""A model from the Hub is whole, whatever the cache holds and however the Hub answers."""

import huggingface_hub
import pytest

import opserve
from tests.support.hub import Hub
from tests.support.models import change, write_bert


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """It has org/tiny, which pools by its first token."""
    folder = change(write_bert(tmp_path / "tiny", layers=1), "1_Pooling/config.json", pooling_mode="cls")
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the library's tries
    with Hub(tmp_path) as running:
        running.stand_in(monkeypatch)
        running.nodes, running.commit = nodes(folder), running.head("tiny")
        yield running


def nodes(source):
    return opserve.from_pretrained(source).to_dict()["nodes"]


def cache_as_auto_model_does():
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        huggingface_hub.hf_hub_download("org/tiny", name)


def test_a_commit_that_was_read_before_asks_nothing(hub):
    assert opserve.from_pretrained("hf://org/tiny").text.revision == hub.commit
    hub.requests.clear()
    assert (nodes(f"hf://org/tiny@{hub.commit}"), hub.requests) == (hub.nodes, [])


@pytest.mark.parametrize("source", ["hf://org/tiny", "hf://org/tiny@{}"])
def test_a_busy_hub_is_asked_again_for_what_the_cache_lacks(hub, source):
    cache_as_auto_model_does()
    hub.status_of = lambda path: 429 if "/api/" in path or sum(x.endswith(path) for x in hub.requests) < 3 else 200
    assert nodes(source.format(hub.commit)) == hub.nodes


@pytest.mark.parametrize(("status", "error"), [(429, opserve.Unreachable), (401, opserve.NotFound)])
def test_a_part_of_a_model_is_never_taken_for_the_whole(hub, status, error):
    cache_as_auto_model_does()
    hub.status = status
    with pytest.raises(error, match=rf"(?s)(?=.*modules\.json)(?=.*{status})"):
        opserve.from_pretrained("hf://org/tiny")


def test_nor_is_it_offline(hub, monkeypatch):
    cache_as_auto_model_does()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(opserve.Unreachable, match=r"modules\.json"):
        opserve.from_pretrained("hf://org/tiny")


@pytest.mark.parametrize("status", [401, 429])
@pytest.mark.parametrize("download", [lambda name: nodes(f"hf://{name}"), huggingface_hub.snapshot_download])
def test_a_whole_cache_stands_in(hub, status, download):
    download("org/tiny")
    hub.status = status
    assert nodes("hf://org/tiny") == hub.nodes


@pytest.mark.parametrize(
    ("page", "source"),
    [
        ("https://huggingface.co/org/name-v1.5/tree/main", "hf://org/name-v1.5"),
        ("/home/me/https:/hf.co/org/name/resolve/main/q4/a.gguf?download=true", "hf://org/name/q4/a.gguf"),
    ],
)
def test_the_address_of_a_page_is_answered_with_its_source(page, source):
    with pytest.raises(opserve.NotFound, match=f"written {source}$"):
        opserve.from_pretrained(page)
