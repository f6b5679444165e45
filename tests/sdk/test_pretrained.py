"""Model folders as they come in the wild give the same model, or a refusal that names the cause."""

import json
import mmap

import numpy as np
import pytest
import safetensors.numpy
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

import opserve
from tests.support.models import InProcess, change, marked_byte_pairs, word_piece, write_bert, write_files, write_llama

TEXTS = ["The cat sat on the mat.", "", "Crème 東京 🙂"]
POOLING = "1_Pooling/config.json"


def take_weights(folder):
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    return weights


def add_module(folder, kind):
    listed = json.loads((folder / "modules.json").read_text())
    write_files(folder, {"modules.json": [*listed, {"path": "3_More", "type": kind}]})


def sharded(folder):
    weights = take_weights(folder)
    places = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(weights)}
    shards = {shard: {name: weights[name] for name in weights if places[name] == shard} for shard in places.values()}
    write_files(folder, shards | {"model.safetensors.index.json": {"weight_map": places}})


def from_tensorflow(folder):
    def old(name):
        return "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    write_files(folder, {"model.safetensors": {old(name): x for name, x in take_weights(folder).items()}})


def vocabulary_alone(folder, newline="\n", encoding="utf-8"):
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_text("\n".join(sorted(ids, key=ids.get)) + "\n", encoding, newline=newline)


def tokenizer_with_limits(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=32)
    tokenizer.save(str(folder / "tokenizer.json"))


def new_format(folder):
    change(folder, POOLING, "pooling_mode_mean_tokens", pooling_mode="mean")
    change(folder, "sentence_bert_config.json", "max_seq_length")
    change(folder, "tokenizer_config.json", model_max_length=64)
    moved = (folder / "modules.json").read_text().replace(".models.", ".sentence_transformer.modules.any.")
    write_files(folder, {"modules.json": moved})


def in_a_subfolder(folder):
    (folder / "0_Transformer").mkdir()
    for pattern in ("config.json", "model.*", "tokenizer*", "sentence_bert*"):
        for file in folder.glob(pattern):
            file.rename(folder / "0_Transformer" / file.name)
    listed = json.loads((folder / "modules.json").read_text())
    write_files(folder, {"modules.json": [listed[0] | {"path": "0_Transformer"}, *listed[1:]]})


def edited_on_windows(folder):
    vocabulary_alone(folder, "\r\n", "utf-8-sig")
    (folder / "config.json").write_text((folder / "config.json").read_text(), "utf-16")


def under_another_name(folder):
    (folder / "model.safetensors").rename(folder / "weights.safetensors")
    change(folder, "config.json", transformers_weights="weights.safetensors")


def with_settings_that_change_nothing(folder):
    change(folder, "config.json", head_dim=5, num_beams=4, hidden_dropout_prob=0.5, torch_dtype="bfloat16")
    change(folder, "sentence_bert_config.json", model_args={"attn_implementation": "eager", "trust_remote_code": True})


def no_stated_limit(folder):
    (folder / "sentence_bert_config.json").unlink()
    change(folder, "tokenizer_config.json", model_max_length=1e30)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return InProcess(opserve.from_pretrained(write_bert(tmp_path_factory.mktemp("clean"), layers=1)))(TEXTS)


@pytest.mark.parametrize(
    "variant",
    [
        sharded,
        from_tensorflow,
        vocabulary_alone,
        tokenizer_with_limits,
        new_format,
        in_a_subfolder,
        edited_on_windows,
        under_another_name,
        with_settings_that_change_nothing,
        no_stated_limit,
    ],
)
def test_a_variant_gives_the_same_model(tmp_path, clean, variant):
    variant(write_bert(tmp_path, layers=1))
    graph = opserve.from_pretrained(tmp_path)
    tokenizer = Tokenizer.from_str(graph.text.tokenizer)
    assert (graph.text.max_tokens, tokenizer.truncation, tokenizer.padding) == (64, None, None)
    np.testing.assert_array_equal(InProcess(graph)(TEXTS), clean)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weights_keep_their_names_and_are_mapped(tmp_path, dtype):
    constants = opserve.from_pretrained(write_llama(tmp_path, dtype=dtype)).constants
    for name, stored in safetensors.numpy.load_file(tmp_path / "model.safetensors").items():
        np.testing.assert_array_equal(constants[name], stored, strict=True)
        memory = constants[name]
        while isinstance(memory, np.ndarray):
            memory = memory.base
        assert isinstance(memory, mmap.mmap)


@pytest.mark.parametrize(
    ("task", "options", "scores"),
    [
        ("rerank", {}, "sigmoid"),
        ("classify", {}, "softmax"),
        ("classify", {"problem_type": "multi_label_classification"}, "sigmoid"),
        ("classify", {"problem_type": "regression"}, "raw"),
        ("classify", {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Sigmoid"}}, "sigmoid"),
        ("tag", {}, "softmax"),
    ],
)
def test_the_task_is_read_from_the_folder(tmp_path, task, options, scores):
    text = opserve.from_pretrained(write_bert(tmp_path, task, **options)).text
    assert (text.task, text.scores) == (task, scores)
    assert list(opserve.from_pretrained(tmp_path, task="embed").outputs) == ["embedding"]


@pytest.mark.parametrize("as_template", [False, True])
@pytest.mark.parametrize(("inputs", "second"), [(None, 1), (["input_ids", "attention_mask"], 0)])
def test_token_types_follow_the_tokenizers_config(tmp_path, as_template, inputs, second):
    change(write_bert(tmp_path, "rerank"), "tokenizer_config.json", model_input_names=inputs)
    if as_template:
        tokenizer, pair = word_piece(), "[CLS] $A [SEP] $B:1 [SEP]:1"
        tokenizer.post_processor = TemplateProcessing("[CLS] $A [SEP]", pair, [("[CLS]", 2), ("[SEP]", 3)])
        tokenizer.save(str(tmp_path / "tokenizer.json"))
    encoded = Tokenizer.from_str(opserve.from_pretrained(tmp_path).text.tokenizer).encode("cat", "dog")
    assert (encoded.tokens, encoded.type_ids) == (["[CLS]", "cat", "[SEP]", "dog", "[SEP]"], [0, 0, 0, second, second])


def test_what_generation_needs(tmp_path):
    write_llama(tmp_path, generation={"do_sample": True, "temperature": 0.6, "top_k": 20})
    text = opserve.from_pretrained(write_files(tmp_path, {"chat_template.jinja": "{{ messages }}"})).text
    assert (text.eos_token_ids, text.sampling) == ([1, 3], {"temperature": 0.6, "top_k": 20})
    assert (text.chat_template, text.special_tokens["bos_token"], text.max_tokens) == ("{{ messages }}", "<s>", 512)


def test_the_tokenizers_end_token_ends_a_reply_too(tmp_path):
    change(write_llama(tmp_path, generation={"eos_token_id": 1}), "tokenizer_config.json", eos_token="<|im_end|>")
    assert opserve.from_pretrained(tmp_path).text.eos_token_ids == [1, 3]


def test_the_folder_gives_a_requests_defaults(tmp_path):
    settings = {"do_sample": False, "temperature": 0.7, "typical_p": 0.5, "stop_strings": "Q:", "max_new_tokens": 9}
    text = opserve.from_pretrained(write_llama(tmp_path, generation=settings)).text
    assert (text.sampling, text.stop, text.max_new_tokens) == ({"temperature": 0}, ["Q:"], 9)


def test_an_old_config_gives_them_but_for_the_librarys_own(tmp_path):
    write_llama(tmp_path, do_sample=False, top_k=50, num_beams=1, no_repeat_ngram_size=3, repetition_penalty=1.2)
    assert opserve.from_pretrained(tmp_path).text.sampling == {}
    (tmp_path / "generation_config.json").unlink()
    assert opserve.from_pretrained(tmp_path).text.sampling == {"no_repeat_ngram_size": 3, "repetition_penalty": 1.2}


def tokenizer_of(folder, saved, **config):
    write_files(write_llama(folder, layers=1), {"tokenizer.json": saved.to_str(), "tokenizer_config.json": config})
    return Tokenizer.from_str(opserve.from_pretrained(folder).text.tokenizer)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, "<s> ▁cat </s> ▁a"),
        ({"legacy": True, "add_bos_token": True}, "<s> ▁cat </s> ▁a"),
        ({"add_eos_token": True}, "<s> ▁cat </s> ▁a </s>"),
        ({"add_bos_token": False}, "▁cat </s> ▁a"),
        ({"legacy": False}, "<s> ▁cat </s> a"),
        ({"add_prefix_space": False}, "<s> c a t </s> a"),
        ({"tokenizer_class": "PreTrainedTokenizerFast", "legacy": False, "add_bos_token": False}, "<s> ▁cat </s> ▁a"),
    ],
    ids=str,
)
def test_a_llama_tokenizer_follows_its_config(tmp_path, config, expected):
    tokenizer = tokenizer_of(tmp_path, marked_byte_pairs(), **{"tokenizer_class": "LlamaTokenizer"} | config)
    assert tokenizer.encode("cat</s>a").tokens == expected.split()
    assert tokenizer.decode(tokenizer.encode("the cat").ids) == "the cat"


def test_a_tokenizer_saved_in_training_drops_no_merges(tmp_path):
    saved = marked_byte_pairs()
    saved.model.dropout = 0.9
    assert tokenizer_of(tmp_path, saved).encode("the capital").tokens == ["<s>", "▁the", "▁capital"]


@pytest.mark.parametrize(("stated", "side"), [(None, "left"), ("right", "right")])
def test_the_side_that_is_cut(tmp_path, stated, side):
    tokenizer = word_piece()
    tokenizer.enable_truncation(8, direction="left")
    write_files(write_bert(tmp_path), {"tokenizer.json": tokenizer.to_str()})
    change(tmp_path, "tokenizer_config.json", truncation_side=stated)
    assert opserve.from_pretrained(tmp_path).text.truncation_side == side


def test_a_tied_weight_may_be_stored_under_either_name(tmp_path):
    weights = take_weights(write_llama(tmp_path, layers=1, tie_word_embeddings=True))
    tied, results = weights.pop("lm_head.weight"), []
    del weights["model.embed_tokens.weight"]
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        folder = write_llama(tmp_path / name, layers=1, tie_word_embeddings=True)
        write_files(folder, {"model.safetensors": weights | {name: tied}})
        results.append(InProcess(opserve.from_pretrained(folder))(TEXTS))
    np.testing.assert_array_equal(*results)


def test_old_and_new_rope_settings_agree(tmp_path):
    old = write_llama(tmp_path / "old", layers=1, rope_theta=300, rope_scaling={"type": "linear", "factor": 2})
    new = write_llama(
        tmp_path / "new", layers=1, rope_parameters={"rope_type": "linear", "factor": 2, "rope_theta": 300}
    )
    plain = write_llama(tmp_path / "plain", layers=1)
    old, new, plain = (InProcess(opserve.from_pretrained(folder))(TEXTS) for folder in (old, new, plain))
    np.testing.assert_array_equal(old, new)
    assert not np.allclose(old, plain)


def configured(name="config.json", **settings):
    return lambda folder: change(folder, name, **settings)


def refusal(folder, **options):
    with pytest.raises(opserve.Invalid) as caught:
        opserve.from_pretrained(folder, **options)
    assert str(folder) in caught.value.message
    return caught.value.message


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (configured(model_type="t5"), '"model_type": "t5"'),
        (configured(hidden_act="mish"), '"hidden_act": "mish"'),
        (configured(position_embedding_type="relative_key"), "relative_key"),
        (configured(is_decoder=True), "is_decoder"),
        (configured(auto_map={"AutoModel": "mine.Model"}), "code of its own"),
        (configured(quantization_config={"bits": 4}), "quantized"),
        (configured(per_layer_config={"0": {"hidden_act": "relu"}}), "per_layer_config"),
        (lambda folder: write_files(folder, {"adapter_config.json": {"peft_type": "LORA"}}), "adapter_model"),
        (configured("tokenizer_config.json", auto_map={"AutoTokenizer": ["mine.Mine", None]}), "code of its own"),
        (configured("tokenizer_config.json", word_tokenizer_type="mecab"), "mecab"),
        (configured("sentence_bert_config.json", model_args={"add_pooling_layer": False}), "add_pooling_layer"),
        (configured("sentence_bert_config.json", modality_config={"message": {}}), "chat template"),
        (configured(POOLING, pooling_mode="median"), "median"),
        (configured(POOLING, pooling_mode_median_tokens=True), "pooling_mode_median_tokens"),
        (lambda folder: add_module(folder, "mine.Normalize"), "mine.Normalize"),
        (lambda folder: (folder / "model.safetensors").unlink(), "no model.safetensors"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "no tokenizer.json"),
    ],
)
def test_what_is_not_supported_is_named_with_the_onnx_route(tmp_path, spoil, cause):
    spoil(write_bert(tmp_path))
    assert cause in (message := refusal(tmp_path))
    assert "export it to ONNX" in message


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / POOLING).unlink(), f"has no {POOLING}"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json cannot be read as JSON"),
        (lambda folder: (folder / "tokenizer.json").write_text("{}"), "the tokenizer cannot be read"),
        (lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs"), "Git LFS pointer"),
        (configured(num_attention_heads="2"), '"num_attention_heads" in config.json must be a whole number'),
        (configured(num_attention_heads=5), '"hidden_size" in config.json must be a multiple of its 5 heads'),
        (configured(hidden_size=64), '"hidden_size" in config.json calls for 64'),
        (configured(layer_norm_eps=-1), '"layer_norm_eps" in config.json must be above 0'),
        (configured("tokenizer_config.json", tokenizer_class="LlamaTokenizer", add_eos_token=True), "adds the token"),
        (configured(num_hidden_layers=3), "lacks the weight encoder.layer.2."),
        (configured(max_position_embeddings=65), "position_embeddings.weight has 64 rows"),
        (
            lambda folder: write_files(
                folder, {"modules.json": [{"path": "..", "type": "sentence_transformers.models.Transformer"}]}
            ),
            "outside its folder",
        ),
    ],
)
def test_a_broken_folder_is_refused_with_the_cause(tmp_path, spoil, cause):
    spoil(write_bert(tmp_path))
    assert cause in refusal(tmp_path)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *(
            ("generation_config.json", settings)
            for settings in [
                {"repetition_penalty": 0},
                {"temperature": -1},
                {"temperature": float("inf")},
                {"temperature": 10**400},
                {"top_p": 1.5},
                {"top_k": -2},
                {"min_p": float("nan")},
                {"max_new_tokens": 0},
                {"no_repeat_ngram_size": -1},
                {"eos_token_id": [1, 9999]},
                {"suppress_tokens": [-1]},
                {"bad_words_ids": [[4, 9999]]},
                {"bad_words_ids": [[]]},
                {"stop_strings": [""]},
                {"do_sample": "no"},
                {"num_beams": 4},
                {"typical_p": 0.9},
                {"sequence_bias": [[[4], 2.0]]},
                {"forced_bos_token_id": 0},
            ]
        ),
        ("config.json", {"rope_theta": float("nan")}),
        ("config.json", {"rope_theta": 0}),
        ("config.json", {"rope_scaling": {"type": "linear", "factor": 0}}),
        ("config.json", {"rope_parameters": {"rope_type": "yarn", "beta_fast": -1}}),
        ("config.json", {"rope_parameters": {"full_attention": {"rope_theta": 500}}}),
        ("config.json", {"rms_norm_eps": float("nan")}),
        ("config.json", {"num_key_value_heads": 3}),
        ("config.json", {"num_key_value_heads": 4}),
    ],
    ids=lambda value: str(value)[:60],
)
def test_a_bad_setting_is_refused_with_its_name_and_its_files(tmp_path, name, settings):
    assert f'"{next(iter(settings))}"' in (
        message := refusal(change(write_llama(tmp_path, layers=1), name, **settings))
    )
    assert f" in {name}" in message


@pytest.mark.parametrize(
    "settings",
    [
        {"id2label": {1: "a", 2: "b", 3: "c"}},
        {"problem_type": "ranking"},
        {"sbert_ce_default_activation_function": "torch.nn.modules.activation.Tanh"},
    ],
    ids=str,
)
def test_scores_that_would_mislead_are_refused(tmp_path, settings):
    assert next(iter(settings)) in refusal(write_bert(tmp_path, "classify", **settings))


def test_a_task_that_the_model_cannot_do_is_refused(tmp_path):
    assert "lacks the weight classifier.weight" in refusal(write_bert(tmp_path / "a"), task="classify")
    assert "with an encoder" in refusal(tmp_path / "a", task="generate")
    assert "has 3 labels" in refusal(write_bert(tmp_path / "b", "classify"), task="rerank")
    assert "QuestionAnswering" in refusal(write_bert(tmp_path / "c", "tag", architectures=["BertForQuestionAnswering"]))
    assert '"rope_type": "su"' in refusal(write_llama(tmp_path / "d", rope_scaling={"rope_type": "su"}))


def test_a_name_that_is_no_folder_points_to_the_hub(tmp_path):
    with pytest.raises(opserve.NotFound, match="hf://org/name"):
        opserve.from_pretrained(tmp_path / "org" / "name")


def test_an_included_model_takes_other_weights(tmp_path, client):
    model, name = opserve.from_pretrained(write_bert(tmp_path, "classify", layers=1)), "bert.pooler.dense.weight"
    g = opserve.Graph()
    weight = g.constant("frozen", model.constants[name]) + g.constant("change", np.float32(0.25))
    g.output("logits", g.include(model, constants={name: weight})["logits"])
    inputs = InProcess(model).tokens(TEXTS)
    expected = client.run(model, inputs, constants={name: model.constants[name] + np.float32(0.25)})["logits"]
    np.testing.assert_allclose(client.run(g, inputs)["logits"], expected, atol=1e-5)
