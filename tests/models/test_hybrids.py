"""Qwen3.5 and LFM2 against transformers, on small random models with the settings of published ones."""

import numpy as np
import pytest

import opserve
from opserve_engine import Engine
from opserve_engine.generation import Chunk, Decoder

torch = pytest.importorskip("torch")

import safetensors.torch  # noqa: E402

from . import decoders  # noqa: E402
from .references import assert_matches, forward  # noqa: E402
from .test_families import assert_same_logits, padded_batch  # noqa: E402

pytestmark = pytest.mark.model

_QWEN = {
    "attn_output_gate": True,
    "full_attention_interval": 4,
    "head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "mamba_ssm_dtype": "float32",
    "num_hidden_layers": 4,
}
_ROPE = {"mrope_interleaved": True, "mrope_section": [2, 1, 1], "rope_type": "default", "rope_theta": 1e7}
_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
_LFM = {
    "block_auto_adjust_ff_dim": True,
    "block_ff_dim": 96,
    "block_multiple_of": 16,
    "block_use_swiglu": True,
    "conv_L_cache": 3,
    "conv_bias": False,
    "norm_eps": 1e-5,
    "num_hidden_layers": 4,
    "use_pos_enc": True,
}
MODELS = {
    "qwen3.5-0.8b": (
        "qwen3_5_text",
        _QWEN
        | {"layer_types": ["linear_attention"] * 3 + ["full_attention"], "tie_word_embeddings": True}
        | {"rope_parameters": _ROPE | {"partial_rotary_factor": 0.25}},
        {
            "model_type": "qwen3_5",
            "tie_word_embeddings": True,
            "vision_config": _TOWER | {"num_position_embeddings": 16},
        },
    ),
    "qwen3.5-9b": (
        "qwen3_5_text",
        _QWEN | {"linear_num_value_heads": 6, "linear_value_head_dim": 24, "full_attention_interval": 3},
    ),
    "lfm2-1.2b": ("lfm2", _LFM | {"full_attn_idxs": [2], "rope_theta": 1e6}),
    "lfm2.5": (
        "lfm2",
        _LFM | {"layer_types": ["conv", "full_attention"] * 2, "tie_embedding": False, "conv_bias": True},
    ),
}


@pytest.fixture(autouse=True)
def hybrids(monkeypatch):
    monkeypatch.setattr(decoders, "MODELS", MODELS)


def form_of(folder):
    return {key: value for key, value in opserve.from_pretrained(folder).to_dict().items() if key != "text"}


def save_hybrid(folder, name):
    """Its states fade slowly, and its checkpoint has a weight for drafting."""
    model = decoders.save_decoder(folder, name)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    for tensors in (weights, model.state_dict()):
        for key in [key for key in tensors if key.endswith("A_log")]:
            tensors[key].copy_(torch.linspace(-5, 1, len(tensors[key])))
    safetensors.torch.save_file(weights | {"mtp.fc.weight": torch.ones(2, 2)}, folder / "model.safetensors")
    return model


@pytest.mark.parametrize("name", MODELS)
def test_logits_as_saved_today_and_as_published(tmp_path, name):
    reference = save_hybrid(tmp_path, name)
    assert_same_logits(tmp_path, reference, "generate")
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    safetensors.torch.save_file({key: x.bfloat16() for key, x in weights.items()}, tmp_path / "model.safetensors")
    for weight in reference.state_dict().values():
        weight.copy_(weight.bfloat16())
    assert_same_logits(decoders.as_published(tmp_path, name), reference, "generate")


@pytest.mark.parametrize("name", ["qwen3.5-9b", "lfm2.5"])
def test_decoding_padding_on_the_left_and_gradients(tmp_path, name):
    reference, engine, ids = save_hybrid(tmp_path, name), Engine(threads=2), padded_batch()["input_ids"][:1, :50]
    compiled, expected = engine.compile(form_of(tmp_path)), forward(reference, {"input_ids": ids}).logits.numpy()[0]
    decoder, tokens = Decoder(compiled), ids[0].tolist()
    cache, pages = decoder.cache(12), range(12)
    found = [*decoder.step(cache, [Chunk(tokens[:21], 0, pages, 21)])]
    found += [decoder.step(cache, [Chunk([tokens[at]], at, pages)])[0] for at in range(21, 50)]
    assert_matches(found, expected)

    inputs = {"input_ids": np.pad(ids, [(0, 0), (5, 0)]), "attention_mask": np.int64([[0] * 5 + [1] * 50])}
    seed = np.random.default_rng(0).normal(0, 0.1, expected.shape).astype(np.float32)
    names = [name for name, _ in reference.named_parameters() if "embed_tokens" not in name]
    grad = {"of": "logits", "wrt": names, "seed": np.pad(seed, [(5, 0), (0, 0)])[None]}
    result = engine.run(compiled, inputs, grad=grad)
    assert_matches(result["logits"][0, 5:], expected)
    reference(torch.as_tensor(ids), use_cache=False).logits[0].backward(torch.as_tensor(seed))
    for name in names:
        theirs = reference.get_parameter(name).grad.numpy()
        np.testing.assert_allclose(result.grads[name], theirs, atol=2e-4 * np.abs(theirs).max(), err_msg=name)
