"""Published models by name, from text to result, against their own libraries."""

import shutil

import pytest
from huggingface_hub import hf_hub_download

import opserve
from opserve.models.folder import Folder
from opserve.models.tokenizer import TokenizerFiles
from tests.support.models import InProcess

torch = pytest.importorskip("torch")

import transformers  # noqa: E402
from sentence_transformers import CrossEncoder, SentenceTransformer  # noqa: E402

from .references import LONG_TEXT, TEXTS, assert_matches  # noqa: E402

pytestmark = pytest.mark.model


def load(name):
    return InProcess(opserve.from_pretrained(f"hf://{name}"))


@pytest.mark.parametrize(
    ("name", "max_tokens"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", 256),
        ("answerdotai/ModernBERT-base", 8192),
    ],
)
def test_embedders(name, max_tokens):
    model = load(name)
    assert (model.graph.text.task, model.graph.text.max_tokens) == ("embed", max_tokens)
    assert_matches(model(TEXTS), SentenceTransformer(name, device="cpu").encode(TEXTS, batch_size=1))


def test_reranker():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    model, pairs = load(name), [*(("Where is Paris?", text) for text in TEXTS), (LONG_TEXT, LONG_TEXT[:1500])]
    assert model.graph.text.task == "rerank"
    scores = CrossEncoder(name, device="cpu").predict(pairs, batch_size=1, activation_fn=torch.nn.Identity())
    assert_matches(model(pairs)[:, 0], scores)


def test_classifier():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = load(name)
    assert (model.graph.text.task, model.graph.text.labels) == ("classify", ["NEGATIVE", "POSITIVE"])
    pipeline = transformers.pipeline("text-classification", name, device="cpu")
    expected = pipeline(TEXTS, truncation=True, top_k=None, function_to_apply="none")
    assert_matches(model(TEXTS), [[x["score"] for x in sorted(row, key=lambda x: x["label"])] for row in expected])


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("google-bert/bert-base-cased", "tokenizer.json tokenizer_config.json"),
        ("dslim/bert-base-NER", "vocab.txt tokenizer_config.json special_tokens_map.json added_tokens.json"),
        ("sentence-transformers/all-mpnet-base-v2", "vocab.txt tokenizer_config.json special_tokens_map.json"),
        ("FacebookAI/roberta-base", "tokenizer.json"),
        ("FacebookAI/roberta-base", "vocab.json merges.txt"),
        ("FacebookAI/xlm-roberta-base", "tokenizer.json tokenizer_config.json"),
        ("distilbert/distilgpt2", "vocab.json merges.txt"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json tokenizer_config.json"),
    ],
)
def test_tokenizers(tmp_path, name, files):
    for file in ["config.json", *files.split()]:
        shutil.copy(hf_hub_download(name, file), tmp_path)
    folder = Folder(tmp_path)
    ours, _ = TokenizerFiles(folder, "", folder.settings("config.json")).read(lower_case=False)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert [row.ids for row in ours.encode_batch(TEXTS)] == theirs(TEXTS)["input_ids"]
    assert ours.encode(*TEXTS[3:5]).ids == theirs(*TEXTS[3:5])["input_ids"]
