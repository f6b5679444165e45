"""SentencePiece's own file, for a folder that has no tokenizer.json. It is a protocol buffer."""

import struct
from collections import defaultdict
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from .sentencepiece import MARK
from .settings import unsupported

# The numbers of the fields, and of the values, that are read.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _KIND = 1, 2, 3
_UNKNOWN = 2
_ALGORITHM, _UNIGRAM, _CHARACTER_MAP = 3, 1, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by a field's wire type


def read_unigram(data: bytes, splits_punctuation: bool, lower_case: bool, spells_bytes: bool = False) -> Tokenizer:
    """A character with no piece is the unknown token, as in DeBERTa, unless it `spells_bytes` and can."""
    model = _fields(data)
    if _fields(b"".join(model[_TRAINER]))[_ALGORITHM] not in ([], [_UNIGRAM]):
        raise unsupported("A SentencePiece model that is not a unigram model, with no tokenizer.json,")
    pieces = list(map(_fields, model[_PIECES]))
    vocabulary = [(x[_TEXT][0].decode(), struct.unpack("<f", x[_SCORE][0])[0] if x[_SCORE] else 0) for x in pieces]
    tokenizer = Tokenizer(models.Unigram(vocabulary, [x[_KIND] for x in pieces].index([_UNKNOWN]), spells_bytes))
    maps = filter(None, _fields(b"".join(model[_NORMALIZER]))[_CHARACTER_MAP])
    spaces = normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")
    cases = [normalizers.Lowercase()] * lower_case
    tokenizer.normalizer = normalizers.Sequence([*cases, *map(normalizers.Precompiled, maps), *spaces])
    marks = [pre_tokenizers.Punctuation()] * splits_punctuation
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*marks, pre_tokenizers.Metaspace(MARK)])
    tokenizer.decoder = decoders.Metaspace(MARK)
    return tokenizer


def _fields(data: bytes) -> dict[int, list[Any]]:
    """A message's values by their field's number: whole numbers, and the bytes of anything else."""
    fields, at = defaultdict[int, list[Any]](list), 0

    def number() -> int:
        nonlocal at
        found = 0
        for shift in range(0, 70, 7):
            found, at = found | (data[at] & 0x7F) << shift, at + 1
            if data[at - 1] < 0x80:
                break
        return found

    while at < len(data):
        field, wire_type = divmod(number(), 8)
        if wire_type == 0:
            fields[field].append(number())
        else:
            size = _FIXED_BYTES.get(wire_type) or number()
            fields[field].append(data[at : at + size])
            at += size
    if at > len(data):
        raise ValueError("its SentencePiece model is cut short")
    return fields
