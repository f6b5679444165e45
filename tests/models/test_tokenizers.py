"""Tokenizers whose config and tokenizer.json disagree, against transformers."""

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

import opserve
from tests.support.models import WORDS, marked_byte_pairs, word_piece, write_bert, write_files, write_llama

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.model

TEXTS = ["A heron waits.\n", "Hi</s>\n", " the  cat ", "", "a <s> b [MASK] c", "cat</s>dog  "]


def assert_same_tokens(folder, saved, **config):
    write_files(folder, {"tokenizer.json": saved.to_str(), "tokenizer_config.json": config})
    ours = Tokenizer.from_str(opserve.from_pretrained(folder).text.tokenizer)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert [row.ids for row in ours.encode_batch(TEXTS)] == theirs(TEXTS)["input_ids"]
    assert ours.encode(*TEXTS[:2]).ids == theirs(*TEXTS[:2])["input_ids"]


@pytest.mark.parametrize("config", [{"legacy": False}, {"add_prefix_space": False, "legacy": True}], ids=str)
def test_llama(tmp_path, config):
    assert_same_tokens(write_llama(tmp_path), marked_byte_pairs(), tokenizer_class="LlamaTokenizer", **config)


@pytest.mark.parametrize("kind", ["XLMRobertaTokenizer", "CamembertTokenizer"])
def test_sentencepiece_keeps_no_space_at_the_end(tmp_path, kind):
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    pieces = [*special, "▁", *map(chr, range(33, 127)), *(f"▁{word}" for word in WORDS)]
    saved = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=3))
    saved.normalizer = normalizers.Replace(Regex(r"\s+"), " ")
    saved.pre_tokenizer = pre_tokenizers.Metaspace()
    ends = [("<s>", 0), ("</s>", 2)]
    saved.post_processor = processors.TemplateProcessing("<s> $A </s>", "<s> $A </s> </s> $B </s>", ends)
    saved.add_special_tokens(special)
    assert_same_tokens(write_bert(tmp_path), saved, tokenizer_class=kind)


def test_the_configs_flags_of_an_added_token_hold(tmp_path):
    end = {"content": "</s>", "special": True, "normalized": False, "lstrip": False, "rstrip": True}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": {"2": end}}
    assert_same_tokens(write_llama(tmp_path), marked_byte_pairs(), **config)


def test_a_class_that_borrows_berts(tmp_path):
    assert_same_tokens(write_bert(tmp_path), word_piece(), tokenizer_class="ElectraTokenizer", do_lower_case=False)
