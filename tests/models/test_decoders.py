"""Gemma, Phi-3, Granite and SmolLM3 against transformers, on small random models."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import gguf
import numpy as np
import pytest

import opserve
from tests.generation.helpers import ChatServer, complete, refusal
from tests.support.gguf_files import write_gguf
from tests.support.models import InProcess, change

torch = pytest.importorskip("torch")

from .decoder_files import converted  # noqa: E402
from .decoders import MODELS, as_published, save_decoder  # noqa: E402
from .references import assert_matches, forward  # noqa: E402
from .test_families import assert_same_logits, padded_batch  # noqa: E402

pytestmark = pytest.mark.model

TOLERANCES = {"float32": 1e-4, "int16": 0.01, "bfloat16": 0.05, "int8": 0.1, "int4": 0.5}  # of a log-probability


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """By its name: a model's folder as transformers saves it now, the same as it was published, and the model."""

    @cache
    def save(name):
        now, published = (tmp_path_factory.mktemp(name) for _ in range(2))
        model = save_decoder(now, name)
        return now, as_published(shutil.copytree(now, published, dirs_exist_ok=True), name), model

    return save


@pytest.fixture(scope="module")
def cramped(tmp_path_factory):
    with ChatServer(tmp_path_factory.mktemp("cramped"), "--kv-cache-bytes", 500_000) as server:
        yield server


@pytest.mark.parametrize("name", MODELS)
def test_logits_from_either_layout_and_from_gguf(tmp_path, saved, name):
    now, published, reference = saved(name)
    expected = assert_same_logits(now, reference, "generate")
    inputs = {key: x[:1] for key, x in padded_batch().items()}
    for source in published, write_gguf(tmp_path / "model.gguf", *converted(published, name)):
        read = InProcess(opserve.from_pretrained(source))
        assert_matches(read.run(inputs), expected.run(inputs))
        assert read.graph.text.max_tokens == expected.graph.text.max_tokens
    assert not any("vision" in constant for constant in expected.graph.constants)


@pytest.mark.parametrize("name", ["phi-4-mini", "gemma-4-e2b"])
def test_fused_projections_and_layers_embeddings_stay_in_blocks(tmp_path, saved, name):
    metadata, tensors = converted(saved(name)[1], name)
    kind = gguf.GGMLQuantizationType.Q8_0
    blocks = {key: gguf.quantize(x, kind) for key, x in tensors.items() if x.ndim == 2}
    files = {"blocks": {key: (x, "Q8_0") for key, x in blocks.items()}}
    files["floats"] = {key: gguf.dequantize(x, kind) for key, x in blocks.items()}
    ours, exact = (
        InProcess(opserve.from_pretrained(write_gguf(tmp_path / f"{key}.gguf", metadata, tensors | own)))
        for key, own in files.items()
    )
    inputs = {key: x[:1] for key, x in padded_batch().items()}
    assert np.corrcoef(ours.run(inputs).ravel(), exact.run(inputs).ravel())[0, 1] > 0.999
    steps = ours.bind(inputs).explain()["steps"]
    assert all(step["precision"] == "int8" for step in steps if step["op"] == "matmul")


def test_each_text_is_long_or_short_by_itself(tmp_path, saved):
    _, folder, reference = saved("phi-4-mini")
    lengths = np.array([161, 160, 300, 5])
    mask = (np.arange(300) < lengths[:, None]).astype(np.int64)
    ids = np.random.default_rng(0).integers(3, 150, mask.shape)
    for source in folder, write_gguf(tmp_path / "model.gguf", *converted(folder, "phi-4-mini")):
        model = InProcess(opserve.from_pretrained(source))
        assert model.graph.text.max_tokens == 640
        for logits, row, length in zip(
            model.run({"input_ids": ids, "attention_mask": mask}), ids, lengths, strict=True
        ):
            assert_matches(logits[:length], forward(reference, {"input_ids": row[None, :length]}).logits[0])


def test_a_published_config_of_gemma_3_leaves_out_what_is_usual(tmp_path):
    usual = {"head_dim": 256, "query_pre_attn_scalar": 256, "num_attention_heads": 8, "num_key_value_heads": 4}
    usual |= {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "max_position_embeddings": 131_072}
    reference = save_decoder(tmp_path, "gemma-3-1b", **usual, num_hidden_layers=2, sliding_window_pattern=2)
    change(as_published(tmp_path, "gemma-3-1b"), "config.json", *usual, num_hidden_layers=2, sliding_window_pattern=2)
    assert assert_same_logits(tmp_path, reference, "generate").graph.text.max_tokens == 131_072


@pytest.mark.parametrize(
    ("name", "key", "usual"), [("smollm3", "rope_theta", 2e6), ("phi-3-mini-4k", "rms_norm_eps", 1e-5)]
)
def test_a_null_is_the_familys_own_default(tmp_path, name, key, usual):
    reference = save_decoder(tmp_path, name, **{key: usual})
    change(as_published(tmp_path, name), "config.json", **{key: None})
    assert_same_logits(tmp_path, reference, "generate")


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("gemma-3-1b", {"attn_logit_softcapping": 50}, '"attn_logit_softcapping": 50'),
        ("gemma-4-31b", {"use_bidirectional_attention": "all"}, '"use_bidirectional_attention": "all"'),
        ("gemma-4-31b", {"per_layer_config": {"2": {"sliding_window": 3}}}, '"sliding_window": 3'),
        ("gemma-4-31b", {"per_layer_config": {"6": {"head_dim": 32}}}, "not the number of a layer"),
        ("gemma-4-31b", {"num_kv_shared_layers": 4}, "leaves layer 2 no keys"),
        ("phi-3-mini-4k", {"num_key_value_heads": 4}, "qkv_proj.weight is [128, 64]"),
        ("smollm3", {"no_rope_layers": [1, 0]}, '5 layers, but 2 "no_rope_layers"'),
    ],
)
def test_what_is_not_supported_or_does_not_fit_is_named(tmp_path, saved, name, settings, cause):
    change(shutil.copytree(saved(name)[0], tmp_path, dirs_exist_ok=True), "config.json", **settings)
    with pytest.raises(opserve.Invalid) as caught:
        opserve.from_pretrained(tmp_path)
    assert cause in caught.value.message


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("gemma-3-4b", "int8"),
        ("gemma-4-e2b", "float32"),
        ("gemma-4-e2b", "int4"),
        ("gemma-4-26b-a4b", "int16"),
        ("phi-4-mini", "float32"),
        ("phi-4-mini", "int4"),
        ("granite-3.3", "bfloat16"),
        ("smollm3", "int8"),
    ],
)
def test_generation_keeps_its_bits_in_a_full_cache(cramped, saved, name, precision):
    """Each prompt repeats itself, so that tokens are guessed.

    LongRoPE's short context has 160. One text outgrows it, and a longer one starts with the same tokens.
    """
    folder, _, reference = saved(name)
    cramped.client.register(name, opserve.from_pretrained(folder), precision=precision)
    prompts = [(list(range(10, 17 + length % 3)) * 30)[:length] for length in (150, 20, 90, 165)]
    bodies = [{"model": name, "prompt": x, "max_tokens": 25, "logprobs": 1} for x in prompts]
    alone = [complete(cramped, **body)["choices"] for body in bodies]
    hits = cramped.metric("opserve_cached_tokens_total")
    with ThreadPoolExecutor(15) as pool:
        assert list(pool.map(lambda body: complete(cramped, **body)["choices"], bodies * 3)) == alone * 3
    assert cramped.metric("opserve_cached_tokens_total") > hits
    crowd = {"model": name, "prompt": [[token] * 4 for token in range(20, 36)], "max_tokens": 170, "logprobs": 1}
    preemptions = cramped.metric("opserve_preemptions_total")
    together = complete(cramped, **crowd)["choices"]
    assert cramped.metric("opserve_preemptions_total") > preemptions
    for prompt, choice in list(zip(crowd["prompt"], together, strict=True))[7::8]:
        assert complete(cramped, **crowd | {"prompt": prompt})["choices"] == [choice | {"index": 0}]
    for tokens, [choice] in zip(prompts, alone, strict=True):
        for ours in choice["logprobs"]["token_logprobs"][: 14 if precision == "float32" and len(tokens) > 145 else 1]:
            theirs = forward(reference, {"input_ids": [tokens]}).logits[0, -1].log_softmax(-1)
            assert ours == pytest.approx(theirs.max().item(), abs=TOLERANCES[precision])
            tokens.append(theirs.argmax().item())
    cramped.client.graph(name).delete()


def test_an_image_is_refused(cramped, saved):
    graph = opserve.from_pretrained(saved("gemma-3-4b")[0])
    graph.text = opserve.TextConfig.from_json(graph.text.to_json() | {"chat_template": "{{ messages[0].content }}"})
    cramped.client.register("tower", graph)
    content = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
    messages = [{"role": "user", "content": content}]
    assert "image" in refusal(cramped, 422, "/v1/chat/completions", model="tower", messages=messages)["message"]
