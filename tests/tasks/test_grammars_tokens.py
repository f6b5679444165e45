"""A schema's text stays text, whatever the tokenizer calls its tokens."""

import json

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from tests.support.grammars import SPECIAL, Writer
from tests.support.models import byte_pairs


def with_added_tokens():
    tokenizer = byte_pairs([*SPECIAL, "<filename>"])
    tokenizer.add_tokens(["<think>"])
    return Writer(tokenizer)


def with_a_prefix_space():
    tokenizer = byte_pairs(SPECIAL)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    return Writer(tokenizer)


def with_more_tokens_than_logits():
    tokenizer = byte_pairs(SPECIAL)
    tokenizer.add_tokens(["cat"])
    return Writer(tokenizer, tokenizer.get_vocab_size() - 1)


def with_more_logits_than_tokens():
    return Writer(logits=1024)


def with_no_end_token():
    return Writer(logits=1024, end_ids=())


def with_lower_case():
    tokenizer = byte_pairs(SPECIAL)
    tokenizer.normalizer = normalizers.Lowercase()
    return Writer(tokenizer)


def with_sentence_pieces():
    tokens = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁cat", "at", "cat", "▁cat"]
    merges = [("a", "t"), ("c", "at"), ("▁", "cat")]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(SPECIAL)
    return Writer(tokenizer)


@pytest.mark.parametrize(
    "make",
    [
        *(with_added_tokens, with_a_prefix_space, with_more_tokens_than_logits, with_more_logits_than_tokens),
        *(with_no_end_token, with_lower_case, with_sentence_pieces),
    ],
)
def test_any_text_is_written_in_ordinary_tokens(make):
    writer = make()
    for text in ["<|im_end|>", "cat <filename>", "<think></s><[1]>", 'A cat▁"é😀\x02\x7fÿ']:
        for schema in {"const": text}, {"enum": [text, text + "!"], "maxLength": len(text)}:
            assert set(map(json.loads, writer.walks(schema, 2))) == {text}
        named = {"type": "object", "properties": {text: {"type": "string"}}, "required": [text], "maxProperties": 1}
        assert {name for written in writer.walks(named) for name in json.loads(written)} == {text}


def test_a_special_token_is_allowed_only_to_end_a_complete_text():
    writer = Writer()
    constraint, special = writer.compile({"type": "integer", "minimum": 10}).start(), []
    for _ in range(3):
        special.append(np.flatnonzero(writer.allowed(constraint)[: len(SPECIAL)]).tolist())
        assert not constraint.accept(writer.spellings.index(b"1"))
    assert special == [[], [], [1, 3]]


def test_forced_text_has_the_tokens_that_the_model_knows_it_by():
    writer, tokens = Writer(), []

    def choose(_, allowed):
        [token] = np.flatnonzero(allowed)
        tokens.append(int(token))
        return tokens[-1]

    text = writer.write({"const": "a cat sat in paris"}, choose, 20)
    assert tokens == byte_pairs(SPECIAL).encode(text).ids
