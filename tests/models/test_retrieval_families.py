"""nomic-embed, GTE, DeBERTa and EmbeddingGemma against transformers, as it saves them and as their authors did."""

import io

import numpy as np
import pytest

import opserve
from opserve.errors import Invalid
from tests.support.models import WORDS, InProcess, change, write_files

torch = pytest.importorskip("torch")

import sentencepiece  # noqa: E402
import transformers  # noqa: E402
from sentence_transformers import SentenceTransformer  # noqa: E402
from sentence_transformers.sentence_transformer import modules  # noqa: E402

from .references import LONG_TEXT, TEXTS, assert_matches, forward, save_random  # noqa: E402
from .test_families import LENGTHS, assert_same_logits, padded_batch  # noqa: E402

pytestmark = pytest.mark.model

DEBERTA_V3 = {
    "relative_attention": True,
    "position_buckets": 32,
    "max_relative_positions": -1,
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
    "pos_att_type": "p2c|c2p",
    "position_biased_input": False,
    "type_vocab_size": 0,
}
OWN_SETTINGS = {"deberta-v2": DEBERTA_V3, "gte": {}, "nomic_bert": {}}


@pytest.mark.parametrize("family", OWN_SETTINGS)
def test_taggers_compute_only_real_tokens(tmp_path, family):
    options = OWN_SETTINGS[family] | {"type_vocab_size": 2}
    reference = save_random(tmp_path, family, "AutoModelForTokenClassification", **options)
    steps = assert_same_logits(tmp_path, reference, "tag").bind(padded_batch()).explain()["steps"]
    costly = [step for step in steps if step["op"].startswith(("matmul", "attention"))]
    assert len(costly) > 20
    assert all(sum(LENGTHS) in step["outputs"][0]["shape"] for step in costly)
    biases = [step["flops"] for step in steps if step["op"] == "distance_bias"]
    assert biases == [4 * sum(LENGTHS) * max(LENGTHS) * 32] * (3 if family == "deberta-v2" else 0)


@pytest.mark.parametrize("as_authors", [True, False])
@pytest.mark.parametrize("family", ["gte", "nomic_bert"])
def test_both_layouts_of_weights(tmp_path, family, as_authors):
    reference = save_random(tmp_path, family, "AutoModelForSequenceClassification", num_labels=1)
    reference.save_pretrained(tmp_path, save_original_format=as_authors)
    constants = assert_same_logits(tmp_path, reference, "rerank").graph.to_dict()["constants"]
    assert any("qkv" in name for name in constants) == as_authors


@pytest.mark.parametrize(
    "options",
    [
        {"num_labels": 1, "dtype": torch.float16},
        {"max_relative_positions": 40, "position_buckets": 8, "share_att_key": False, "pooler_hidden_act": "tanh"},
        {"position_buckets": -1, "max_relative_positions": 20, "norm_rel_ebd": "none", "position_biased_input": True},
    ],
    ids=str,
)
def test_deberta_classifiers(tmp_path, options):
    reference = save_random(tmp_path, "deberta-v2", "AutoModelForSequenceClassification", **DEBERTA_V3 | options)
    assert_same_logits(tmp_path, reference, "rerank" if "num_labels" in options else "classify")


def test_debertas_published_buckets(tmp_path):
    options = DEBERTA_V3 | {"position_buckets": 256, "max_position_embeddings": 512, "num_hidden_layers": 1}
    reference = save_random(tmp_path, "deberta-v2", "AutoModelForTokenClassification", **options)
    ids = np.random.default_rng(0).integers(3, 150, (1, 512))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    assert_matches(InProcess(opserve.from_pretrained(tmp_path)).run(inputs), forward(reference, inputs).logits)


def test_debertas_sentencepiece_file(tmp_path):
    save_random(tmp_path, "deberta-v2", **DEBERTA_V3, vocab_size=400)
    trained, special = io.BytesIO(), {"pad": "[PAD]", "bos": "[CLS]", "eos": "[SEP]", "unk": "[UNK]"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([LONG_TEXT, *WORDS, *TEXTS[3:5]]),
        model_writer=trained,
        vocab_size=120,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
        **{f"{role}_id": index for index, role in enumerate(special)},
        **{f"{role}_piece": piece for role, piece in special.items()},
    )
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "spm.model").write_bytes(trained.getvalue())
    write_files(tmp_path, {"tokenizer_config.json": {"do_lower_case": False, "vocab_type": "spm"}})
    ours = InProcess(opserve.from_pretrained(tmp_path)).tokenizer
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    original = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    ours.no_truncation()
    for text in [*TEXTS, " ﬁsh  ①\u00a0cat\u200b "]:
        assert ours.encode(text, "a cat").ids == theirs(text, "a cat")["input_ids"]
        if "[" not in text:
            assert ours.encode(text, add_special_tokens=False).ids == original.encode(text)
    (tmp_path / "spm.model").write_bytes(trained.getvalue()[:-9])
    with pytest.raises(Invalid, match="cut short"):
        opserve.from_pretrained(tmp_path)


def assert_same_mean(folder, reference):
    inputs = {name: x for name, x in padded_batch().items() if name != "token_type_ids"}
    hidden, mask = forward(reference, inputs).last_hidden_state.numpy(), inputs["attention_mask"][..., None]
    model = InProcess(opserve.from_pretrained(folder))
    assert_matches(model.run(inputs | {"token_type_ids": 0 * mask[..., 0]}), (hidden * mask).sum(1) / mask.sum(1))
    return model.graph.text


def test_gte_under_its_authors_settings(tmp_path):
    """Their NTK scaling multiplies the base by the factor, and divides the frequencies by factor ** (2 / head size)."""
    rope = {"rope_type": "linear", "rope_theta": 160_000.0, "factor": 8 ** (2 / 8)}
    reference = save_random(tmp_path, "gte", rope_parameters=rope)
    authors = {
        "model_type": "new",
        "architectures": ["NewModel", "NewForTokenClassification"],
        "auto_map": {"AutoModel": "Alibaba-NLP/new-impl--modeling.NewModel"},
        "rope_scaling": {"type": "ntk", "factor": 8.0},
        "rope_theta": 20_000,
        "position_embedding_type": "rope",
        "layer_norm_type": "layer_norm",
        "pack_qkv": True,
        "logn_attention_scale": False,
    }
    assert_same_mean(change(tmp_path, "config.json", "rope_parameters", **authors), reference)
    with pytest.raises(Invalid, match="logn_attention_scale"):
        opserve.from_pretrained(change(tmp_path, "config.json", logn_attention_scale=True))


def test_nomic_under_its_authors_settings(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 500.0}
    reference = save_random(
        tmp_path, "nomic_bert", rope_parameters=rope, layer_norm_eps=0.1, max_position_embeddings=150
    )
    authors = {
        "model_type": "nomic_bert",
        "architectures": ["NomicBertModel"],
        "auto_map": {"AutoModel": "nomic-ai/nomic-bert-2048--modeling_hf_nomic_bert.NomicBertModel"},
        "n_embd": 32,
        "n_head": 4,
        "n_layer": 3,
        "n_inner": 48,
        "n_positions": 8192,
        "max_trained_positions": 150,
        "rotary_emb_base": 500,
        "rotary_emb_fraction": 1.0,
        "rotary_scaling_factor": 2,
        "prenorm": False,
        "activation_function": "swiglu",
        "layer_norm_epsilon": 0.1,
        "qkv_proj_bias": False,
        "type_vocab_size": 2,
    }
    assert assert_same_mean(write_files(tmp_path, {"config.json": authors}), reference).max_tokens == 150
    with pytest.raises(Invalid, match="moe_every_n_layers"):
        opserve.from_pretrained(change(tmp_path, "config.json", moe_every_n_layers=2))


@pytest.mark.parametrize("is_older", [False, True])
def test_embedding_gemma(tmp_path, is_older):
    kinds = ["sliding_attention", "full_attention", "sliding_attention"]
    options = {"head_dim": 16, "num_key_value_heads": 1, "sliding_window": 12, "query_pre_attn_scalar": 16}
    save_random(tmp_path / "body", "gemma3_text", use_bidirectional_attention=True, layer_types=kinds, **options)
    dense = [
        modules.Dense(*sizes, bias=False, activation_function=torch.nn.Identity()) for sizes in [(32, 64), (64, 32)]
    ]
    parts = [modules.Transformer(str(tmp_path / "body")), modules.Pooling(32), *dense, modules.Normalize()]
    SentenceTransformer(modules=parts, device="cpu").save(str(folder := tmp_path / "model"), create_model_card=False)
    if is_older:
        bases = {"rope_theta": 5000.0, "rope_local_base_freq": 100.0, "rope_scaling": None, "sliding_window": 15}
        change(folder, "config.json", "rope_parameters", **bases)
    model = InProcess(opserve.from_pretrained(folder))
    assert_matches(model(TEXTS), SentenceTransformer(str(folder), device="cpu").encode(TEXTS))
    np.testing.assert_array_equal(model(TEXTS[:1])[0], model(TEXTS)[0])
    with pytest.raises(Invalid, match="sees both ways"):
        opserve.from_pretrained(folder, task="generate")
