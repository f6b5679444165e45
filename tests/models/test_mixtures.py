"""Mixtures of experts against transformers, on small random models with the settings of published ones."""

import numpy as np
import pytest

import opserve

torch = pytest.importorskip("torch")

import safetensors.torch  # noqa: E402

from . import decoders  # noqa: E402
from .references import assert_matches  # noqa: E402
from .test_families import assert_same_logits, padded_batch  # noqa: E402

pytestmark = pytest.mark.model

_EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 48, "router_aux_loss_coef": 0.001}
_QWEN3 = _EXPERTS | {
    "head_dim": 32,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "norm_topk_prob": True,
    "max_window_layers": 48,
    "rope_theta": 1e6,
    "rope_scaling": None,
    "sliding_window": None,
    "use_sliding_window": False,
}
_QWEN35 = _EXPERTS | {
    "shared_expert_intermediate_size": 40,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "attn_output_gate": True,
    "mlp_only_layers": [],
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 16),
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    | {"mrope_interleaved": True, "mrope_section": [2, 1, 1]},
}
_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_position_embeddings": 16}
MIXTURES = {
    "qwen3.5-35b-a3b": ("qwen3_5_moe_text", _QWEN35, {"model_type": "qwen3_5_moe", "vision_config": _TOWER}),
    "qwen3.5's text model": ("qwen3_5_moe_text", _QWEN35),
    "qwen3-30b-a3b": ("qwen3_moe", _QWEN3),
    "qwen3 with dense layers": (
        "qwen3_moe",
        _EXPERTS
        | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1], "attention_bias": True}
        | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 48},
    ),
    "granite-3.1-a400m": (
        "granitemoe",
        {"num_local_experts": 8, "num_experts_per_tok": 3, "rope_theta": 1.5e6, "tie_word_embeddings": True}
        | {"attention_multiplier": 0.0625, "embedding_multiplier": 12.0, "residual_multiplier": 0.22}
        | {"logits_scaling": 6.0},
    ),
}


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.setattr(decoders, "MODELS", MIXTURES)

    def save(name, as_published):
        """Or else as transformers holds it, with its experts stacked. Published Qwens mostly have them apart."""
        model = decoders.save_decoder(tmp_path, name)
        for rates in (x for key, x in model.state_dict().items() if key.endswith("A_log")):
            rates -= 4  # where states fade within a token, transformers' own float32 is off by over 1e-4
        model.save_pretrained(tmp_path)
        weights = {key: x.clone() for key, x in model.state_dict().items()}
        if as_published:
            decoders.as_published(tmp_path, name)
            assert safetensors.torch.load_file(tmp_path / "model.safetensors").keys() - weights.keys()
        else:
            safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
        return model

    return save


@pytest.mark.parametrize("as_published", [False, True])
@pytest.mark.parametrize("name", MIXTURES)
def test_logits(tmp_path, save, name, as_published):
    assert_same_logits(tmp_path, save(name, as_published), "generate")


def test_gradients_reach_the_experts_and_their_router(tmp_path, save, client):
    reference, graph = save("qwen3-30b-a3b", as_published=False), opserve.from_pretrained(tmp_path)
    inputs = {name: padded_batch()[name][:1, :20] for name in graph.inputs}
    logits = reference(**{name: torch.as_tensor(x) for name, x in inputs.items()}).logits
    logits.backward(seed := torch.randn_like(logits) / 20)
    names = [name for name in graph.constants if ".mlp." in name]
    grads = client.run(graph, inputs, grad={"of": "logits", "wrt": names, "seed": seed.numpy()}).grads
    assert len(names) == 6 and all(np.any(grads[name]) for name in names)
    for name in names:
        assert_matches(grads[name], reference.get_parameter(name).grad.numpy())
