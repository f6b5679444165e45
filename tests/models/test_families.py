"""Every family and head against transformers, on small random models."""

import numpy as np
import pytest

import opserve
from tests.support.models import InProcess, change

torch = pytest.importorskip("torch")

import transformers  # noqa: E402

from .references import DECODERS, assert_matches, forward, save_random  # noqa: E402

pytestmark = pytest.mark.model

ENCODERS = "bert", "roberta", "xlm-roberta", "camembert", "distilbert", "mpnet", "modernbert"
WINDOWS = {
    "modernbert": {"local_attention": 16, "global_attn_every_n_layers": 2},
    "mistral": {"sliding_window": 9},
    "qwen2": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen3": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2, "head_dim": 16},
}
LENGTHS = 150, 1, 37, 20


def padded_batch():
    """With a pad token inside a text, which RoBERTa's positions pass over."""
    random = np.random.default_rng(0)
    mask = (np.arange(max(LENGTHS)) < np.array(LENGTHS)[:, None]).astype(np.int64)
    ids = np.where(mask, random.integers(3, 150, mask.shape), 1)
    ids[2, 5] = 1
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": random.integers(0, 2, mask.shape)}


def assert_same_logits(folder, reference, task):
    model = InProcess(opserve.from_pretrained(folder))
    assert model.graph.text.task == task
    inputs = {name: x for name, x in padded_batch().items() if name in model.graph.inputs}
    ours, theirs = model.run(inputs), forward(reference, inputs).logits.numpy()
    real = inputs["attention_mask"] == 1 if ours.ndim == 3 else ...
    assert_matches(ours[real], theirs[real])
    for row, length in enumerate(LENGTHS):
        alone = model.run({name: x[row : row + 1, :length] for name, x in inputs.items()})[0]
        np.testing.assert_array_equal(alone, ours[row, :length] if ours.ndim == 3 else ours[row])
    return model


@pytest.mark.parametrize("family", ENCODERS + DECODERS)
def test_sequence_classifiers(tmp_path, family):
    reference = save_random(
        tmp_path, family, "AutoModelForSequenceClassification", num_labels=3, **WINDOWS.get(family, {})
    )
    assert_same_logits(tmp_path, reference, "classify")


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "mpnet", "modernbert", "qwen3", "gpt2"])
def test_token_classifiers_compute_only_real_tokens(tmp_path, family):
    reference = save_random(tmp_path, family, "AutoModelForTokenClassification", **WINDOWS.get(family, {}))
    steps = assert_same_logits(tmp_path, reference, "tag").bind(padded_batch()).explain()["steps"]
    costly = [step for step in steps if step["op"].startswith(("matmul", "attention"))]
    assert costly
    assert all(sum(LENGTHS) in step["outputs"][0]["shape"] for step in costly)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("bert", {"hidden_act": "relu", "layer_norm_eps": 0.1, "dtype": torch.float16, "shard_size": "20KB"}),
        ("modernbert", {"classifier_pooling": "mean", "local_attention": 8}),
        ("modernbert", dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias", "classifier_bias"], True)),
    ],
    ids=str,
)
def test_rerankers(tmp_path, family, options):
    reference = save_random(tmp_path, family, "AutoModelForSequenceClassification", num_labels=1, **options)
    assert_same_logits(tmp_path, reference, "rerank")


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}, "head_dim": 16}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, WINDOWS.get(family, {})) for family in DECODERS),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "dtype": torch.bfloat16}),
        ("llama", rope("linear", factor=4.0)),
        ("llama", rope("dynamic", factor=4.0)),
        ("llama", rope("yarn", factor=4.0, original_max_position_embeddings=48)),
        (
            "llama",
            rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64),
        ),
        (
            "llama",
            rope("longrope", short_factor=[1.5] * 8, long_factor=[4.0] * 8, original_max_position_embeddings=160),
        ),
        ("mistral", {"sliding_window": None}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False}),
    ],
    ids=str,
)
def test_language_models(tmp_path, family, options):
    assert_same_logits(tmp_path, save_random(tmp_path, family, "AutoModelForCausalLM", **options), "generate")


@pytest.mark.parametrize(
    ("family", "saved", "stated"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, {"attention_bias": False}),
        ("qwen3", {"attention_bias": True, "head_dim": 128}, {"attention_bias": False}),
        ("modernbert", {"norm_bias": True, "mlp_bias": True}, {"norm_bias": False}),
        ("modernbert", {}, {"sliding_window": 5}),
        ("gpt2", {}, {"num_attention_heads": 2}),
        ("distilbert", {}, {"num_hidden_layers": 2}),
    ],
    ids=str,
)
def test_a_config_that_was_edited_is_read_as_transformers_reads_it(tmp_path, family, saved, stated):
    save_random(tmp_path, family, "AutoModelForSequenceClassification", **saved)
    change(tmp_path, "config.json", "head_dim", **stated)
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert_same_logits(tmp_path, reference, "classify")


def test_angles_stay_right_far_into_a_context(tmp_path):
    options = {"max_position_embeddings": 8192, "num_hidden_layers": 1, "head_dim": 64}
    reference = save_random(tmp_path, "llama", "AutoModelForCausalLM", **options)
    ids = np.random.default_rng(0).integers(3, 150, (1, 6000))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    assert_matches(InProcess(opserve.from_pretrained(tmp_path)).run(inputs), forward(reference, inputs).logits.numpy())


def test_a_decoder_may_be_padded_on_the_left(tmp_path):
    save_random(tmp_path, "mistral", "AutoModelForCausalLM", sliding_window=9)
    model, right = InProcess(opserve.from_pretrained(tmp_path)), padded_batch()
    left = {name: np.stack([np.roll(row, -n) for row, n in zip(x, LENGTHS, strict=True)]) for name, x in right.items()}
    assert_matches(model.run(left)[left["attention_mask"] == 1], model.run(right)[right["attention_mask"] == 1])


def test_gradients_reach_the_checkpoints_weights(tmp_path, client):
    reference = save_random(tmp_path, "mpnet", "AutoModelForSequenceClassification")
    graph = opserve.from_pretrained(tmp_path)
    inputs = {name: padded_batch()[name] for name in graph.inputs}
    reference(**{name: torch.as_tensor(x) for name, x in inputs.items()}).logits.sum().backward()
    names = [name for name in graph.constants if name in dict(reference.named_parameters())]
    assert len(names) == len(list(reference.parameters()))
    grads = client.run(graph, inputs, grad={"of": "logits", "wrt": names, "seed": np.ones((4, 2), "float32")}).grads
    for name in names:
        if "embeddings.weight" not in name:  # PyTorch gives the pad token's row none
            assert_matches(grads[name], reference.get_parameter(name).grad.numpy())
