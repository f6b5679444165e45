"""LoRA adapters against PEFT, which computes them without merging."""

import numpy as np
import pytest

import opserve
from tests.support.models import InProcess, change

torch = pytest.importorskip("torch")

import peft  # noqa: E402
import sentence_transformers  # noqa: E402
import transformers  # noqa: E402

from . import decoders  # noqa: E402
from .references import TEXTS, assert_matches, save_random  # noqa: E402
from .test_families import assert_same_logits, padded_batch  # noqa: E402
from .test_mixtures import MIXTURES  # noqa: E402

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("ignore::UserWarning")]

TABLES = ["embed_tokens", "lm_head"]


def randomize(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)


def save_adapter(folder, base, head="AutoModelForCausalLM", loading=None, saving=None, **options):
    model = getattr(transformers, head).from_pretrained(base, dtype=torch.float32, **loading or {})
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options))
    randomize(adapted)
    adapted.save_pretrained(folder, **saving or {})
    return adapted.eval()


@pytest.mark.parametrize(
    ("family", "saved", "options"),
    [
        ("llama", {"dtype": torch.bfloat16}, {"task_type": "CAUSAL_LM", "lora_alpha": 16}),
        ("llama", {}, {"use_rslora": True, "layers_to_transform": [1], "target_modules": ["q_proj", "up_proj"]}),
        ("llama", {}, {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"1\.mlp.up_proj": 3, "proj": 9, "v_proj": 1}}),
        ("llama", {}, {"use_dora": True, "target_modules": ["o_proj", "gate_proj", *TABLES]}),
        ("qwen2", {}, {"bias": "all", "modules_to_save": ["input_layernorm", *TABLES]}),
        ("gpt2", {}, {"fan_in_fan_out": True, "use_dora": True, "target_modules": ["c_attn", "c_proj", "wpe"]}),
        ("gpt2", {}, {"target_modules": ["c_proj", "lm_head"]}),
        *(
            ("llama", {"tie_word_embeddings": True}, {"target_modules": ["q_proj"], **options})
            for options in (
                {"target_modules": ["embed_tokens"]},
                {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
                {"modules_to_save": ["embed_tokens"]},
                {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
                {"modules_to_save": ["lm_head"]},
            )
        ),
    ],
    ids=str,
)
def test_language_models(tmp_path, family, saved, options):
    save_random(tmp_path / "base", family, "AutoModelForCausalLM", **saved)
    reference = save_adapter(tmp_path / "adapter", tmp_path / "base", **options)
    assert_same_logits(tmp_path / "adapter", reference, "generate")


@pytest.mark.parametrize(
    ("name", "head"), [("phi-4-mini", "AutoModelForCausalLM"), ("gemma-3-4b", "AutoModelForImageTextToText")]
)
def test_fused_projections_and_a_vision_tower(tmp_path, name, head):
    decoders.save_decoder(tmp_path, name)
    reference = save_adapter(tmp_path, tmp_path, head, {"trust_remote_code": False}, {"safe_serialization": False})
    change(tmp_path, "adapter_config.json", base_model_name_or_path="/gone")  # it is in the same folder
    assert_same_logits(tmp_path, reference, "generate")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3-30b-a3b", {}),  # for which PEFT turns "all-linear" into `target_parameters`
        ("qwen3-30b-a3b", {"target_modules": [], "target_parameters": ["1.mlp.experts.gate_up_proj"]}),
        ("gemma-4-26b-a4b", {"target_parameters": ["down_proj", "gate_up_proj"], "target_modules": ["q_proj"]}),
    ],
    ids=str,
)
def test_experts_that_are_stored_apart_or_stacked(tmp_path, monkeypatch, name, options):
    monkeypatch.setattr(decoders, "MODELS", decoders.MODELS | MIXTURES)
    decoders.save_decoder(base := tmp_path / "base", name)
    reference = save_adapter(tmp_path / "adapter", base, **options)
    models = assert_same_logits(tmp_path / "adapter", reference, "generate"), InProcess(opserve.from_pretrained(base))
    adapted, plain = (sum(step["flops"] for step in x.bind(padded_batch()).explain()["steps"]) for x in models)
    assert adapted == pytest.approx(plain, rel=0.01)


@pytest.mark.parametrize(
    ("family", "head", "task_type", "labels", "task"),
    [
        ("roberta", "AutoModelForSequenceClassification", "SEQ_CLS", 3, "classify"),
        ("distilbert", "AutoModelForSequenceClassification", "SEQ_CLS", 1, "rerank"),
        ("qwen3", "AutoModelForSequenceClassification", "SEQ_CLS", 2, "classify"),
        ("bert", "AutoModelForTokenClassification", "TOKEN_CLS", 5, "tag"),
    ],
)
def test_a_head_that_was_trained_with_the_adapter(tmp_path, family, head, task_type, labels, task):
    save_random(tmp_path / "base", family)
    sentence_transformers.SentenceTransformer(str(tmp_path / "base")).save(
        str(tmp_path / "base"), create_model_card=False
    )
    extra = {"modules_to_save": ["pre_classifier"], "target_modules": ["query", "q_lin", "q_proj"]}
    reference = save_adapter(
        tmp_path / "adapter", tmp_path / "base", head, {"num_labels": labels}, task_type=task_type, **extra
    )
    assert_same_logits(tmp_path / "adapter", reference, task)


@pytest.mark.parametrize("family", ["gte", "nomic_bert"])
def test_a_base_whose_layers_have_their_authors_names(tmp_path, family):
    save_random(tmp_path / "base", family, head := "AutoModelForTokenClassification")
    reference = save_adapter(tmp_path / "adapter", tmp_path / "base", head)
    ours = assert_same_logits(tmp_path / "adapter", reference, "tag")
    assert any("qkv" in name for name in ours.graph.constants)


def test_new_tokens_come_with_the_adapters_tokenizer(tmp_path):
    model = save_random(tmp_path / "base", "llama", "AutoModelForCausalLM", tie_word_embeddings=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    (tmp_path / "base/chat_template.jinja").write_text("the base's")
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(tmp_path / "adapter")
    change(tmp_path / "adapter", "tokenizer_config.json", chat_template="its own")
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    reference = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    reference.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    change(tmp_path / "adapter", "adapter_config.json", base_model_name_or_path="/on/another/machine/base")
    ours = assert_same_logits(tmp_path / "adapter", reference.eval(), "generate")
    assert ours.tokenizer.token_to_id("<new>") == len(tokenizer) - 1
    assert ours.graph.text.chat_template == "its own"


def test_an_embedder(tmp_path):
    save_random(tmp_path / "base", "bert")
    reference = sentence_transformers.SentenceTransformer(str(tmp_path / "base"), device="cpu")
    reference.add_adapter(peft.LoraConfig(task_type="FEATURE_EXTRACTION", target_modules=["query", "dense"]))
    randomize(reference)
    reference.save(str(tmp_path / "adapter"), create_model_card=False)
    ours = InProcess(opserve.from_pretrained(tmp_path / "adapter"))(TEXTS)
    assert_matches(ours, reference.encode(TEXTS))
    assert not np.allclose(ours, InProcess(opserve.from_pretrained(tmp_path / "base"))(TEXTS), atol=0.01)
