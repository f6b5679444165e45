"""Pooling and the modules after it against sentence-transformers, on folders that it saves."""

import numpy as np
import pytest

import opserve
from tests.support.models import InProcess, change, write_bert, write_files

torch = pytest.importorskip("torch")

import transformers  # noqa: E402
from sentence_transformers import CrossEncoder, SentenceTransformer  # noqa: E402
from sentence_transformers.sentence_transformer import modules  # noqa: E402

from .references import TEXTS, assert_matches, save_random  # noqa: E402

pytestmark = pytest.mark.model

MODES = "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"


def save_embedder(folder, family, mode, *after, include_prompt=True, **options):
    save_random(folder / "body", family)
    body = modules.Transformer(str(folder / "body"), max_seq_length=40)
    pooling = modules.Pooling(32, mode, include_prompt=include_prompt)
    SentenceTransformer(modules=[body, pooling, *after], device="cpu", **options).save(
        str(folder / "model"), create_model_card=False
    )
    return folder / "model"


def assert_same_embeddings(folder, **options):
    model = InProcess(opserve.from_pretrained(folder, **options))
    assert_matches(model(TEXTS), SentenceTransformer(str(folder), device="cpu").encode(TEXTS))
    np.testing.assert_array_equal(model(TEXTS[:1])[0], model(TEXTS)[0])
    return model.graph.text


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("bert", "cls"),
        ("bert", MODES),
        ("mpnet", "cls"),
        ("modernbert", "max"),
        ("qwen3", "lasttoken"),
        ("gpt2", MODES),
    ],
    ids=str,
)
def test_pooling(tmp_path, family, mode):
    assert assert_same_embeddings(save_embedder(tmp_path, family, mode)).max_tokens == 40


def test_modules_after_pooling(tmp_path):
    torch.manual_seed(0)
    after = [
        modules.Dense(32, 24),
        modules.Dropout(),
        modules.LayerNorm(24),
        modules.Dense(24, 16, bias=False, activation_function=torch.nn.Identity()),
        modules.Dense(16, 8, activation_function=torch.nn.GELU(), use_residual=True),
        modules.Normalize(),
    ]
    assert assert_same_embeddings(save_embedder(tmp_path, "distilbert", "mean", *after)).normalizes


def test_a_prompt_may_be_left_out_of_the_pool(tmp_path):
    folder = save_embedder(tmp_path, "bert", MODES, include_prompt=False, prompts={"query": "query the "})
    model = InProcess(opserve.from_pretrained(folder))
    assert (model.graph.text.prompts["query"], model.graph.text.pools_prompt) == ("query the ", False)
    inputs = model.tokens([f"query the {text}" for text in TEXTS])
    inputs["attention_mask"][:, :3] = 2
    assert_matches(model.run(inputs), SentenceTransformer(str(folder), device="cpu").encode(TEXTS, prompt_name="query"))


def test_the_old_format_with_several_modes(tmp_path):
    flags = {f"pooling_mode_{mode}": True for mode in ("mean_tokens", "cls_token", "lasttoken", "max_tokens")}
    write_files(write_bert(tmp_path), {"1_Pooling/config.json": {"word_embedding_dimension": 32, **flags}})
    assert_same_embeddings(tmp_path)


@pytest.mark.parametrize(("family", "head"), [("roberta", "AutoModelForMaskedLM"), ("llama", "AutoModelForCausalLM")])
def test_a_folder_with_no_modules(tmp_path, family, head):
    save_random(tmp_path, family, head)
    assert_same_embeddings(tmp_path, task="embed")


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_a_cross_encoder_that_it_saves(tmp_path, family):
    save_random(tmp_path / "body", family, "AutoModelForSequenceClassification", num_labels=1)
    reference = CrossEncoder(str(tmp_path / "body"), device="cpu", max_length=50)
    reference.save(str(tmp_path / "model"), create_model_card=False)
    model, pairs = InProcess(opserve.from_pretrained(tmp_path / "model")), list(zip(TEXTS, TEXTS[::-1], strict=True))
    assert (model.graph.text.task, model.graph.text.max_tokens) == ("rerank", 50)
    assert_matches(model(pairs)[:, 0], reference.predict(pairs, activation_fn=torch.nn.Identity()))


def test_the_stated_width_and_the_side_that_tokenizer_json_cuts(tmp_path):
    change(write_bert(tmp_path), "config_sentence_transformers.json", truncate_dim=8)
    cut = {"direction": "Left", "max_length": 16, "strategy": "LongestFirst", "stride": 0}
    assert_same_embeddings(change(tmp_path, "tokenizer.json", truncation=cut))


FLAT = (
    "\n{% for m in messages %}{% if m.role == 'system' %}{{ m.content }}\n{% elif m.role == 'query' %}Q {{ m.content }}"
    "{% elif m.role == 'document' %} D {{ m.content }}{% endif %}{% endfor %}{{ eos_token }} yes"
)


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        (FLAT, None),
        (FLAT, 'Is it "good" %} \\ 東京 🙂?\n'),
        (FLAT.replace("m.content", "m.content[0].text"), None),
        ("{{ messages[1].content }} for {{ messages[0].content }}", None),
    ],
)
def test_a_reranker_with_a_template(tmp_path, template, prompt):
    save_random(tmp_path, "qwen3", "AutoModelForSequenceClassification", num_labels=1)
    write_files(tmp_path, {"chat_template.jinja": template})
    prompts = {"prompts": {"ask": prompt}, "default_prompt_name": "ask"} if prompt else {}
    reference, pairs = CrossEncoder(str(tmp_path), device="cpu", **prompts), [("the cat", "a dog sat"), ("sun", "")]
    if prompt:
        reference.save(str(tmp_path := tmp_path / "saved"), create_model_card=False)
    model = InProcess(opserve.from_pretrained(tmp_path))
    render = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template
    for query, document in pairs:
        messages = [{"role": "query", "content": query}, {"role": "document", "content": document}]
        text = render(messages, chat_template=model.graph.text.chat_template, tokenize=False)
        ids = np.array([model.tokenizer.encode(text, add_special_tokens=False).ids])
        ours = model.run({"input_ids": ids, "attention_mask": np.ones_like(ids)})
        assert_matches(ours[0], reference.predict([(query, document)], activation_fn=torch.nn.Identity()))


def test_a_reranker_passes_over_its_bases_template_for_conversations(tmp_path):
    save_random(tmp_path, "qwen3", "AutoModelForSequenceClassification", num_labels=1)
    write_files(tmp_path, {"chat_template.jinja": FLAT.replace("query", "user").replace("document", "assistant")})
    assert opserve.from_pretrained(tmp_path).text.chat_template is None
