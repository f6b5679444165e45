"""Sparse and multi-vector encoders and yes-or-no rerankers on a server, against sentence-transformers."""

import itertools
import json
import string

import numpy as np
import pytest
import safetensors.numpy

import opserve
from opserve.errors import Invalid
from tests.support import Server
from tests.support.models import byte_pairs, change, word_piece, write_files

torch = pytest.importorskip("torch")

import transformers  # noqa: E402
from sentence_transformers import CrossEncoder, MultiVectorEncoder, SparseEncoder  # noqa: E402
from sentence_transformers.base.modules import Dense, Normalize, Router, Transformer  # noqa: E402
from sentence_transformers.cross_encoder.modules import LogitScore  # noqa: E402
from sentence_transformers.multi_vector_encoder.modules import MultiVectorMask  # noqa: E402
from sentence_transformers.sentence_transformer.modules import Pooling  # noqa: E402
from sentence_transformers.sparse_encoder import modules as sparse  # noqa: E402

from .references import TEXTS, assert_matches, save_random  # noqa: E402
from .test_retrieval_families import OWN_SETTINGS  # noqa: E402

pytestmark = pytest.mark.model


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with (
        Server("--truncate", data_dir=tmp_path_factory.mktemp("store")) as server,
        opserve.Client(server.url) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def serve(client):
    numbers = itertools.count()

    def serve(folder, task=None, **options):
        client.register(name := f"model{next(numbers)}", opserve.from_pretrained(folder, task=task), **options)
        return name

    return serve


def saved(model, folder):
    model.save(str(folder / "saved"), create_model_card=False)
    return folder / "saved"


def assert_same_sparse(ours, theirs):
    theirs = theirs.to_dense().numpy()
    dense = np.zeros_like(theirs)
    for row, vector in zip(dense, ours, strict=True):
        assert vector["values"].all()
        assert (np.diff(vector["indices"]) > 0).all()
        row[vector["indices"]] = vector["values"]
    assert_matches(dense, theirs)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("bert", {"vocab_size": 2500, "hidden_act": "relu"}),
        ("bert", {"tie_word_embeddings": False}),
        *((family, {}) for family in ("distilbert", "roberta", "mpnet", "modernbert")),
        *OWN_SETTINGS.items(),
    ],
    ids=lambda value: str(value)[:30],
)
def test_splade_on_any_masked_language_model(client, serve, tmp_path, family, options):
    save_random(tmp_path, family, "AutoModelForMaskedLM", **options)
    vectors = client.embed(serve(tmp_path, "embed_sparse"), TEXTS)
    assert_same_sparse(vectors, SparseEncoder(str(tmp_path), device="cpu").encode(TEXTS))


@pytest.mark.parametrize(("pooling", "most"), [(("max", "log1p_relu"), 20), (("sum", "relu"), None)], ids=str)
def test_splade_as_it_is_saved(client, serve, tmp_path, pooling, most):
    save_random(tmp_path, "bert", "AutoModelForMaskedLM")
    parts = [Transformer(str(tmp_path), transformer_task="fill-mask"), sparse.SpladePooling(*pooling)]
    reference = SparseEncoder(modules=parts, device="cpu", max_active_dims=most, prompts={"query": "query: "})
    name = serve(folder := saved(reference, tmp_path))
    assert_same_sparse(client.embed(name, TEXTS, prompt_name="query"), reference.encode_query(TEXTS))
    assert_same_sparse(client.embed(name, TEXTS, dimensions=7), reference.encode(TEXTS, max_active_dims=7))
    kinds = {"": "MLMTransformer", "1_SpladePooling": "SpladePooling"}
    older = [{"path": path, "type": f"sentence_transformers.sparse_encoder.models.{x}"} for path, x in kinds.items()]
    write_files(folder, {"modules.json": older, "sentence_bert_config.json": {"max_seq_length": 160}})
    assert_same_sparse(client.embed(serve(folder), TEXTS), reference.encode(TEXTS))


def test_queries_that_are_only_looked_up(client, serve, tmp_path):
    save_random(tmp_path, "distilbert", "AutoModelForMaskedLM")
    body = Transformer(str(tmp_path), transformer_task="fill-mask")
    table = sparse.SparseStaticEmbedding(body.tokenizer, torch.randn(len(body.tokenizer)).relu())
    router = Router.for_query_document([table], [body, sparse.SpladePooling()])
    reference = SparseEncoder(modules=[router], device="cpu")
    name = serve(saved(reference, tmp_path))
    assert_same_sparse(client.embed(name, TEXTS, prompt_name="query"), reference.encode_query(TEXTS))
    assert_same_sparse(client.embed(name, TEXTS), reference.encode_document(TEXTS))
    assert client.embed(name, "", prompt_name="query")["indices"].size == 0


@pytest.mark.parametrize("normalize", [False, True])
def test_a_sparse_autoencoder(client, serve, tmp_path, normalize):
    save_random(tmp_path, "bert")
    autoencoder = sparse.SparseAutoEncoder(32, 128, k=12, k_aux=16, normalize=normalize)
    for bias in autoencoder.pre_bias, autoencoder.latent_bias:
        torch.nn.init.normal_(bias)
    reference = SparseEncoder(modules=[Transformer(str(tmp_path)), Pooling(32), autoencoder], device="cpu")
    assert_same_sparse(client.embed(serve(saved(reference, tmp_path)), TEXTS), reference.encode(TEXTS))


def save_body(folder, family="bert", **options):
    """Its tokenizer would split the markers of queries and documents, as BERT's does."""
    save_random(folder, family, vocab_size=400, **options)
    form = json.loads(word_piece().to_str())
    vocabulary = form["model"]["vocab"]
    vocabulary |= {"[unused0]": len(vocabulary), "[unused1]": len(vocabulary) + 1}
    change(
        write_files(folder, {"tokenizer.json": form}), "tokenizer_config.json", mask_token="[MASK]", unk_token="[UNK]"
    )


def assert_same_token_vectors(client, name, folder):
    reference = MultiVectorEncoder(str(folder), device="cpu")
    queries, documents = reference.encode_query(TEXTS), reference.encode_document(TEXTS)
    for ours, theirs in [
        (client.embed(name, TEXTS, prompt_name="query"), queries),
        (client.embed(name, TEXTS), documents),
        (client.embed(name, TEXTS, dimensions=5), reference.encode_document(TEXTS, truncate_dim=5)),
    ]:
        for own, expected in zip(ours, theirs, strict=True):
            assert own.shape == expected.shape
            assert_matches(own, expected)
    ranks = sorted(client.rerank(name, TEXTS[0], TEXTS), key=lambda rank: rank["index"])
    assert_matches([rank["relevance_score"] for rank in ranks], reference.similarity(queries[:1], documents)[0])


@pytest.mark.parametrize(
    ("family", "expansion", "similarity"),
    [
        ("roberta", {"strategy": "fixed", "length": 16}, "maxsim"),
        ("modernbert", {"strategy": "min", "length": 12, "attend": True, "token": "[PAD]"}, "meanmaxsim"),
        ("gte", None, "maxsim"),
    ],
    ids=str,
)
def test_multi_vector_encoders(client, serve, tmp_path, family, expansion, similarity):
    save_body(tmp_path, family)
    by_token = {"module_input_name": "token_embeddings"}
    parts = [
        Transformer(str(tmp_path), query_length=24, document_length=50, query_expansion=expansion),
        Dense(32, 48, use_residual=True, **by_token),
        Dense(48, 16, bias=False, activation_function=None, **by_token),
        MultiVectorMask([".", ",", "no such token"], skiplist_tasks=None if expansion else ["query", "document"]),
        Normalize(**by_token),
    ]
    prompts = {"query": "query: ", "document": "passage: "}
    folder = saved(MultiVectorEncoder(modules=parts, prompts=prompts, similarity_fn_name=similarity), tmp_path)
    assert_same_token_vectors(client, serve(folder), folder)


PROJECTION = {"linear.weight": np.random.default_rng(0).normal(size=(16, 32)).astype(np.float32)}


@pytest.mark.parametrize(
    "metadata", [None, {"query_maxlen": 20, "doc_maxlen": 40, "attend_to_mask_tokens": True}], ids=str
)
def test_colbert_as_stanfords_library_saves_it(client, serve, tmp_path, metadata):
    save_body(tmp_path)
    weights = {f"bert.{name}": x for name, x in safetensors.numpy.load_file(tmp_path / "model.safetensors").items()}
    write_files(
        tmp_path, {"model.safetensors": weights | PROJECTION} | ({"artifact.metadata": metadata} if metadata else {})
    )
    change(tmp_path, "config.json", architectures=["HF_ColBERT"])
    assert_same_token_vectors(client, serve(tmp_path), tmp_path)


@pytest.mark.parametrize("settings", [{}, {"model_type": "ColBERT", "do_query_expansion": False}], ids=str)
def test_colbert_as_pylate_saves_it(client, serve, tmp_path, settings):
    save_body(tmp_path, "modernbert")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_tokens(["[Q] ", "[D] "])
    tokenizer.save_pretrained(tmp_path)
    kinds = {"": "sentence_transformers.models.Transformer", "1_Dense": "pylate.models.Dense.Dense"}
    linear = {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"}
    files = {
        "modules.json": [{"idx": 0, "name": path or "0", "path": path, "type": kind} for path, kind in kinds.items()],
        "sentence_bert_config.json": {"max_seq_length": 59, "do_lower_case": False},
        "1_Dense/config.json": {"in_features": 32, "out_features": 16, **linear},
        "1_Dense/model.safetensors": PROJECTION,
        "config_sentence_transformers.json": {
            "query_prefix": "[Q] ",
            "document_prefix": "[D] ",
            "query_length": 18,
            "document_length": 60,
            "attend_to_expansion_tokens": False,
            "skiplist_words": [*string.punctuation],
            "prompts": {},
            **settings,
        },
    }
    assert_same_token_vectors(client, serve(write_files(tmp_path, files)), tmp_path)


JUDGE = """\
{%- set asked = messages | selectattr("role", "eq", "system") | map(attribute="content") | first | default("good") -%}
<s>system
yes or no</s><s>user {{ asked }}
query {{ (messages | selectattr("role", "eq", "query") | first).content }}
passage {{ (messages | selectattr("role", "eq", "document") | first).content }}</s>
{%- if add_generation_prompt %}<s>assistant{% endif %}
"""
DOCUMENTS = [text for text in TEXTS if "<s>" not in text]


def save_language_model(folder, family="qwen3", template=JUDGE, **options):
    save_random(folder, family, "AutoModelForCausalLM", **{"vocab_size": 600, "num_key_value_heads": 2} | options)
    backend = byte_pairs(["<s>", "<pad>", "</s>"])
    backend.add_tokens(["yes", "no"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", model_max_length=160)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)


def assert_same_scores(client, name, reference, instruction=None):
    ranks = sorted(client.rerank(name, "the cat", DOCUMENTS, instruction=instruction), key=lambda rank: rank["index"])
    expected = reference.predict([("the cat", document) for document in DOCUMENTS], prompt=instruction)
    assert_matches([rank["relevance_score"] for rank in ranks], expected)
    assert client.rerank(name, "the cat", DOCUMENTS[:1], instruction=instruction) == ranks[:1]


@pytest.mark.parametrize(
    ("family", "template", "options"),
    [
        ("qwen3", JUDGE, {"tie_word_embeddings": True, "dtype": torch.bfloat16}),
        ("gemma3_text", None, {"head_dim": 8, "final_logit_softcapping": 2.0}),
    ],
    ids=["a template", "none"],
)
def test_a_language_model_reranks_by_yes_against_no(client, serve, tmp_path, family, template, options):
    save_language_model(tmp_path, family, template, **options)
    reference = CrossEncoder(str(tmp_path), device="cpu", model_kwargs={"dtype": torch.float32})
    assert_same_scores(client, serve(tmp_path, "rerank"), reference)


@pytest.mark.parametrize(("template", "answers"), [(JUDGE, (7, 9)), (None, (7,))], ids=["a template", "none"])
def test_a_yes_or_no_reranker_as_it_is_saved(client, serve, tmp_path, template, answers):
    save_language_model(tmp_path, template=template)
    switches = {"chat_template": {"add_generation_prompt": True}} if template else None
    parts = [
        Transformer(str(tmp_path), transformer_task="text-generation", processing_kwargs=switches),
        LogitScore(*answers),
    ]
    reference = CrossEncoder(
        modules=parts, device="cpu", prompts={"query": 'is it "true"? '}, default_prompt_name="query"
    )
    name = serve(saved(reference, tmp_path))
    assert_same_scores(client, name, reference)
    assert_same_scores(client, name, reference, "who sat? ")


def test_a_template_for_chats_is_no_rerankers_prompt(tmp_path):
    save_language_model(tmp_path, template='{% for m in messages if m.role == "user" %}{{ m.content }}{% endfor %}')
    with pytest.raises(Invalid, match='lacks the roles "query" and "document"'):
        opserve.from_pretrained(tmp_path, task="rerank")


@pytest.mark.parametrize(
    ("family", "head", "task"),
    [
        ("deberta-v2", "AutoModelForMaskedLM", "embed_sparse"),
        ("nomic_bert", "AutoModel", "embed_tokens"),
        ("qwen3", None, "rerank"),
    ],
)
def test_every_precision_is_close_and_has_the_same_bits_alone(client, serve, tmp_path, family, head, task):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 1100}
    if head:
        save_random(tmp_path, family, head, **OWN_SETTINGS[family] | sizes)
    else:
        save_language_model(tmp_path, head_dim=16, **sizes)

    def results(name, texts):
        if task == "rerank":
            ranks = sorted(client.rerank(name, "the cat", texts, raw_scores=True), key=lambda rank: rank["index"])
            return np.array([rank["relevance_score"] for rank in ranks])
        vectors = client.embed(name, texts)
        return np.concatenate([np.bincount(*x.values(), 1100) for x in vectors] if task == "embed_sparse" else vectors)

    exact = results(serve(tmp_path, task), TEXTS)
    for precision, most in {"int16": 0.002, "bfloat16": 0.05, "int8": 0.1, "int4": 0.6}.items():
        together = results(name := serve(tmp_path, task, precision=precision), TEXTS)
        assert np.linalg.norm(together - exact) < most * np.linalg.norm(exact)
        assert precision in ("int16", "bfloat16") or (together != exact).any()  # which not every CPU has
        np.testing.assert_array_equal(np.concatenate([results(name, [text]) for text in TEXTS]), together)


def test_a_published_masked_language_model_as_splade(client, serve):
    source = "distilbert/distilbert-base-uncased"
    vectors = client.embed(serve(f"hf://{source}", "embed_sparse"), TEXTS[:-1])
    assert_same_sparse(vectors, SparseEncoder(source, device="cpu").encode(TEXTS[:-1]))
