"""A GGUF file gives what the folder that it was made from gives."""

import math
import re

import gguf
import numpy as np
import pytest

import opserve
from opserve.wire import DTYPES
from tests.engine.table.blocks import HALVES_AT, random_blocks
from tests.support.gguf_files import converted, write_decoder, write_gguf
from tests.support.models import CHAT_TEMPLATE, InProcess, change, write_bert

GGUF_FORMATS = list(HALVES_AT)
TEXTS = ["hello world, the cat sat on the mat in paris", "one two"]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
YARN_KEYS = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 128}
FACTORS = np.linspace(1, 3, 8, dtype=np.float32)


def assert_same(file, folder, **options):
    read, original = (InProcess(opserve.from_pretrained(source, **options)) for source in (file, folder))
    assert (read.graph.text.task, read.graph.text.max_tokens) == (
        original.graph.text.task,
        original.graph.text.max_tokens,
    )
    np.testing.assert_allclose(read(TEXTS), original(TEXTS), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "config", "keys"),
    [
        ("llama", {"rope_theta": 500.0, "rms_norm_eps": 0.1, "attention_bias": True}, {"rope.dimension_count": 16}),
        ("llama", {"tied": True, "rope_scaling": {"type": "linear", "factor": 2.0}}, {"rope.scaling.factor": 2.0}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}, {"rope.scale_linear": 2.0}),
        ("llama", {}, {"rope.scaling.type": "none", "rope.scaling.factor": 2.0, "expert_count": 0}),
        ("mistral", {"sliding_window": 3}, {"attention.sliding_window": 3}),
        ("qwen2", {"rope_scaling": YARN}, YARN_KEYS | {"use_parallel_residual": True}),
        (
            "qwen3",
            {"head_dim": 16, "rope_scaling": YARN | {"beta_fast": 4, "truncate": False}},
            YARN_KEYS | {"rope.scaling.yarn_beta_fast": 4.0, "rope.scaling.yarn_truncate": False},
        ),
        ("gpt2", {"tied": True}, {}),
    ],
)
def test_a_decoder_has_its_folders_logits(write, tmp_path, family, config, keys):
    folder, prefix = write_decoder(tmp_path / "model", family, **config), family.replace("mistral", "llama")
    assert_same(write({f"{prefix}.{key}": value for key, value in keys.items()}, folder=folder), folder)


def test_llama_3s_scaling_is_read_from_a_tensor(write, tmp_path):
    scaling = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 32}
    folder = write_decoder(tmp_path / "model", "llama", rope_scaling={"rope_type": "llama3", **scaling})
    kept = np.clip((32 / (2 * math.pi * 10_000 ** (np.arange(8) / 8)) - 1) / 3, 0, 1)
    assert_same(write(tensors={"rope_freqs.weight": np.float32(1 / (kept + (1 - kept) / 8))}, folder=folder), folder)


def test_so_is_longrope(write, tmp_path):
    scaling = {"short_factor": FACTORS.tolist(), "attention_factor": 1.25, "original_max_position_embeddings": 8}
    scaling["long_factor"] = (9 * FACTORS).tolist()  # for the first text
    folder = write_decoder(tmp_path / "model", "llama", rope_scaling={"rope_type": "longrope", **scaling})
    keys = {"type": "longrope", "attn_factor": 1.25, "original_context_length": 8}
    tensors = {"rope_factors_short.weight": FACTORS, "rope_factors_long.weight": 9 * FACTORS}
    assert_same(write({f"llama.rope.scaling.{key}": keys[key] for key in keys}, tensors, folder=folder), folder)


@pytest.mark.parametrize(("number", "mode"), [(None, "mean"), (1, "mean"), (2, "cls"), (3, "lasttoken")])
def test_bert_has_its_folders_embeddings(write, tmp_path, number, mode):
    folder = change(write_bert(tmp_path / "model", layers=1), "1_Pooling/config.json", pooling_mode=mode)
    assert_same(write({"bert.pooling_type": number, "bert.attention.causal": False}, folder=folder), folder)


def test_a_decoder_embeds_if_it_pools_or_is_asked_to(write, llama):
    assert_same(write(), llama, task="embed")
    last = InProcess(opserve.from_pretrained(llama, task="embed"))(TEXTS)
    pooled = InProcess(opserve.from_pretrained(write({"llama.pooling_type": 3}, name="pooled.gguf")))(TEXTS)
    np.testing.assert_allclose(pooled, last / np.linalg.norm(last, axis=1, keepdims=True), atol=1e-6)


@pytest.mark.parametrize(("dtype", "kind"), [("float16", "F16"), ("bfloat16", "BF16")])
def test_halves_stay_halves(write, llama, dtype, kind):
    halves = {name: array.astype(DTYPES[dtype]) for name, array in converted(llama)[1].items()}
    graph = opserve.from_pretrained(write(tensors={name: (x.view(np.uint8), kind) for name, x in halves.items()}))
    for name, array in opserve.from_pretrained(llama).constants.items():
        if name.endswith(".weight"):
            np.testing.assert_array_equal(graph.constants[name], array.astype(DTYPES[dtype]), strict=True)


def quantised(tensors, formats):
    """Random blocks in the place of each matrix, and the floats that they stand for."""
    blocks, floats = {}, {}
    matrices = (name for name in tensors if tensors[name].ndim == 2)
    for index, name in enumerate(matrices):
        format = formats[index % len(formats)]
        kind, data = gguf.GGMLQuantizationType[format.upper()], random_blocks(format, *tensors[name].shape)
        data = np.roll(data, index, axis=0)
        gain, size = tensors[name].std() / gguf.dequantize(data, kind).std(), gguf.GGML_QUANT_SIZES[kind][1]
        for at in HALVES_AT[format]:
            data.reshape(-1, size)[:, at : at + 2].view(np.float16)[...] *= gain
        blocks[name], floats[name] = (data, kind.name), gguf.dequantize(data, kind)
    return blocks, floats


def log_probabilities(file):
    logits = InProcess(opserve.from_pretrained(file))(TEXTS[:1])[0].astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


@pytest.mark.parametrize(
    ("family", "tied", "formats"),
    [("llama", False, GGUF_FORMATS), ("llama", True, GGUF_FORMATS[::-1]), ("gpt2", True, GGUF_FORMATS)],
)
def test_quantised_weights_stay_as_they_are(write, tmp_path, family, tied, formats):
    folder = write_decoder(tmp_path / "model", family, width=256, tied=tied)
    blocks, floats = quantised(converted(folder)[1], formats)
    file = write(tensors=blocks, folder=folder)
    held = [x for x in opserve.from_pretrained(file).constants.values() if getattr(x, "ndim", 0) == 2]
    assert {x.dtype.name for x in held} == {"uint8"}
    assert sorted(x.shape for x in held) == sorted(data.shape for data, _ in blocks.values())
    wanted = log_probabilities(write(tensors=floats, folder=folder, name="floats.gguf"))
    assert (np.exp(wanted) * (wanted - log_probabilities(file))).sum(axis=-1).mean() < 0.005


def test_it_generates_as_the_file_says(write):
    sampling = {"temp": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.05, "penalty_repeat": 1.1, "mirostat": 0}
    keys = {f"general.sampling.{key}": value for key, value in sampling.items()}
    text = opserve.from_pretrained(
        write(keys | {"tokenizer.ggml.suppress_tokens": [9], "tokenizer.ggml.eom_token_id": 2})
    ).text
    wanted = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.1}
    assert text.sampling == wanted | {"suppress_tokens": [9]}
    assert text.eos_token_ids == [1, 2, 3]  # the last is <|im_end|>, which no key names
    assert (text.chat_template, text.special_tokens) == (CHAT_TEMPLATE, {"bos_token": "<s>", "eos_token": "</s>"})


def test_its_template_for_tools_is_read_too(write):
    source = opserve.from_pretrained(write({"tokenizer.chat_template.tool_use": "for tools"})).text.chat_template
    assert "for tools" in source and CHAT_TEMPLATE in source


def test_a_file_is_known_by_its_first_bytes_too(write, llama):
    assert_same(write(name="sha256-0123"), llama)


def test_a_split_file_is_read_whole_or_not_at_all(llama, tmp_path):
    write_gguf(tmp_path / "split/model.gguf", *converted(llama), split_max_tensors=8)
    first, second, third = sorted((tmp_path / "split").iterdir())
    assert_same(first, llama)
    assert opserve.from_pretrained(third).to_json() == opserve.from_pretrained(first).to_json()
    with pytest.raises(opserve.Invalid, match=r"one of 3 parts, so its name must end as in -00001-of-00003\.gguf"):
        opserve.from_pretrained(second.rename(tmp_path / "renamed.gguf"))
    with pytest.raises(opserve.Invalid, match=f"part 2 of 3: the model has no {second.name}"):
        opserve.from_pretrained(first)
    second.write_bytes(third.read_bytes())
    with pytest.raises(opserve.Invalid, match="part 2 of 3: it holds part 3"):
        opserve.from_pretrained(first)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("general.architecture", "mamba"),
        ("general.type", "adapter"),
        ("general.sampling.mirostat", 2),
        ("general.sampling.xtc_probability", 0.5),
        ("general.sampling.penalty_last_n", 64),
        ("llama.expert_count", 8),
        ("llama.attention.causal", False),
        ("llama.attention.head_count", [4, 2]),
        ("llama.attention.value_length", 8),
        ("llama.attention.scale", 0.5),
        ("llama.attention.layer_norm_rms_epsilon", None),
        ("llama.final_logit_softcapping", 30.0),
        ("llama.pooling_type", 4),
        ("llama.rope.dimension_count", 8),
        ("llama.rope.freq_base", math.nan),
        ("llama.rope.scaling.type", "other"),
        ("llama.rope.scaling.attn_factor", 2.0),
        ("llama.rope.scaling.yarn_log_multiplier", 0.1),
        ("prism.hadamard.version", 1),
        ("tokenizer.ggml.model", "t5"),
        ("tokenizer.ggml.pre", "falcon"),
        ("tokenizer.ggml.pre", None),
        ("tokenizer.ggml.tokens", [1, 2]),
        ("tokenizer.ggml.tokens", ["a" * 20_000]),
        ("tokenizer.ggml.token_type", [1]),
        ("tokenizer.ggml.eos_token_id", 10_000),
        ("tokenizer.ggml.remove_extra_whitespaces", True),
        ("tokenizer.ggml.normalizer.lowercase", True),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_key_that_cannot_be_applied_is_named(write, key, value):
    with pytest.raises(opserve.Invalid, match=rf'model\.gguf: .*"{re.escape(key)}"'):
        opserve.from_pretrained(write({"general.sampling.penalty_repeat": 1.1, key: value}))


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({}, {"output.bias": FACTORS}, "the tensor output.bias is not supported"),
        ({}, {"blk.0.attn_q_norm.weight": FACTORS}, "the tensor blk.0.attn_q_norm.weight is not supported"),
        ({}, {"blk.1.ffn_up.weight": None}, "lacks the weight layers.1.mlp.up_proj.weight"),
        ({}, {"output.weight": (np.zeros((4, 84), np.uint8), "Q2_K")}, "the type Q2_K of the tensor output.weight"),
        ({}, {"rope_freqs.weight": FACTORS[1:]}, "must have 8 numbers"),
        ({"llama.block_count": 1}, {}, "the tensor blk.1.attn_k.weight is not supported"),
        ({"llama.block_count": 2**40}, {}, "21 tensors, too few"),
        ({"llama.attention.key_length": 2**40}, {}, "no rows for heads of 1099511627776 features"),
        ({"llama.attention.head_count": 128}, {}, "must be 1 or more"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "no rope_factors_short.weight"),
        ({"tokenizer.ggml.merges": ["no such"]}, {}, "tokenizer cannot be read"),
        ({"tokenizer.ggml.bos_token_id": None}, {}, "needs a bos token"),
        ({"tokenizer.ggml.tokens": ["a", "a"], "tokenizer.ggml.token_type": None}, {}, "'a' more than once"),
    ],
)
def test_parts_that_do_not_fit_are_named(write, keys, tensors, cause):
    with pytest.raises(opserve.Invalid, match=cause):
        opserve.from_pretrained(write(keys, tensors))
