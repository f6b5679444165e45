"""What names an adapter's base, what is fetched and stored for it, and what is refused."""

import json
import sys

import numpy as np
import pytest
import safetensors.numpy

import opserve
from opserve_service.store import folder_stamps
from tests.support import Server
from tests.support.hub import Hub
from tests.support.models import InProcess, change, write_files, write_llama

LAYER = "model.layers.0.self_attn.q_proj"
TEXTS = ["the cat sat on the mat"]


@pytest.fixture
def base(tmp_path):
    return write_llama(tmp_path / "base")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub(tmp_path) as running:
        running.stand_in(monkeypatch)
        yield running


def write_adapter(folder, base, layer=LAYER, width=64, parts="AB", **config):
    random = np.random.default_rng(0)
    shapes = {"A": (2, width), "B": (width, 2)}
    weights = {f"base_model.model.{layer}.lora_{x}.weight": random.normal(0, 0.2, shapes[x]) for x in parts}
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "base_model_name_or_path": str(base)} | config
    weights = {name: x.astype(np.float32) for name, x in weights.items()}
    return write_files(folder, {"adapter_config.json": config, "adapter_model.safetensors": weights})


def logits(source):
    return InProcess(opserve.from_pretrained(source))(TEXTS)


def merged_by_hand(folder, adapter):
    weights = safetensors.numpy.load_file(write_llama(folder) / "model.safetensors")
    own = safetensors.numpy.load_file(adapter / "adapter_model.safetensors")
    a, b = (own[f"base_model.model.{LAYER}.lora_{x}.weight"] for x in "AB")
    return write_files(
        folder, {"model.safetensors": weights | {f"{LAYER}.weight": weights[f"{LAYER}.weight"] + 2 * b @ a}}
    )


@pytest.mark.parametrize("name", ["{}", "base", "../base", "/on/another/machine/base", "org/base"])
def test_the_base_is_a_folder_or_on_the_hub(tmp_path, base, hub, name):
    adapter = write_adapter(tmp_path / "adapter", name.format(base))
    np.testing.assert_allclose(logits(adapter), logits(merged_by_hand(tmp_path / "merged", adapter)), atol=1e-4)
    assert bool(hub.requests) == (name == "org/base")


def test_an_adapter_on_the_hub_has_the_bases_revision_and_no_folder_of_this_machine(tmp_path, base, hub):
    adapter = write_adapter(tmp_path / "adapter", "org/base", revision=hub.head("base"))
    expected = logits(merged_by_hand(tmp_path / "merged", adapter))
    write_llama(base, seed=1)
    np.testing.assert_allclose(logits("hf://org/adapter"), expected, atol=1e-4)
    write_adapter(adapter, base)
    with pytest.raises(opserve.NotFound, match="is not here"):
        logits("hf://org/adapter")


def test_the_store_takes_only_the_adapters_matrices(tmp_path, base):
    adapter = write_adapter(tmp_path / "adapter", base)
    flags = "--model", f"base={base}", "--model", f"named={adapter}"
    with Server(*flags, data_dir=tmp_path / "store") as server, opserve.Client(server.url) as client:
        client.register("pushed", opserve.from_pretrained(adapter))
        client.register("merged", opserve.from_pretrained(merged_by_hand(tmp_path / "merged", adapter)))
        body = {"prompt": TEXTS[0], "max_tokens": 12, "temperature": 0, "ignore_eos": True}
        texts = {
            name: server.http.post("/v1/completions", json=body | {"model": name}).json()["choices"][0]["text"]
            for name in ("base", "named", "pushed", "merged")
        }
        assert texts["base"] != texts["named"] == texts["pushed"] == texts["merged"]
        refs = {
            name: {
                x["ref"]
                for x in server.http.get(f"/v1/graphs/{name}").json()["graph"]["constants"].values()
                if isinstance(x, dict)
            }
            for name in texts
        }
    assert refs["named"] == refs["pushed"] > refs["base"]
    assert len(refs["pushed"] - refs["base"]) == 2


def test_a_restart_notices_that_the_base_has_changed(tmp_path, base, monkeypatch):
    monkeypatch.setattr(folder_stamps, "SETTLED_SECONDS", -1)
    adapter = str(write_adapter(tmp_path / "adapter", base))
    before = folder_stamps.stamp_of_source(adapter)
    assert before and folder_stamps.stamp_of_source(adapter) == before
    change(base, "config.json", rope_theta=500)
    assert folder_stamps.stamp_of_source(adapter) != before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"peft_type": "IA3"}, '"peft_type": "IA3"'),
        ({"task_type": "SEQ_2_SEQ_LM"}, '"task_type": "SEQ_2_SEQ_LM"'),
        ({"init_lora_weights": "pissa_niter_4"}, '"init_lora_weights": "pissa_niter_4"'),
        ({"layer_replication": [[0, 1], [0, 2]]}, '"layer_replication"'),
        ({"alora_invocation_tokens": [5]}, '"alora_invocation_tokens"'),
        ({"a_later_setting": True}, '"a_later_setting": true'),
        ({"alpha_pattern": {"(": 1}}, "no regular expression"),
        ({"base_model_name_or_path": None}, "no base model is in its folder"),
        ({"layer": "model.layers.7.mlp.up_proj"}, "changes model.layers.7.mlp.up_proj.weight, which its base"),
        ({"parts": "B"}, "no lora_A"),
        ({"width": 32}, "lora_A is [2, 32], but its base calls for [2, 64]"),
    ],
)
def test_what_is_not_supported_or_does_not_fit_is_named(tmp_path, base, options, cause):
    with pytest.raises(opserve.Invalid) as caught:
        opserve.from_pretrained(write_adapter(tmp_path / "adapter", base, **options))
    assert cause in caught.value.message


def test_a_pickle_is_not_downloaded_without_pytorch(base, hub, monkeypatch):
    (base / "model.safetensors").rename(base / "pytorch_model.bin")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(opserve.Invalid, match=r"only in pytorch_model\.bin.*PyTorch.*is not installed"):
        opserve.from_pretrained("hf://org/base")
    assert not any(".bin" in request for request in hub.requests)


def test_a_shard_with_only_a_vision_tower_is_not_downloaded(base, hub):
    expected = logits(base)
    text = {f"language_model.{x}": y for x, y in safetensors.numpy.load_file(base / "model.safetensors").items()}
    tower = {"vision_tower.weight": np.ones(4, np.float32)}
    (base / "model.safetensors").unlink()
    shards = dict.fromkeys(text, "text.safetensors") | dict.fromkeys(tower, "tower.safetensors")
    files = {"text.safetensors": text, "tower.safetensors": tower}
    write_files(base, files | {"model.safetensors.index.json": {"weight_map": shards}})
    config = json.loads((base / "config.json").read_text())
    change(base, "config.json", *config.keys() - {"model_type", "architectures"}, text_config=config)
    np.testing.assert_array_equal(logits("hf://org/base"), expected)
    assert not any("tower" in request for request in hub.requests)
