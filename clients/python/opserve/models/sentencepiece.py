"""Where a tokenizer that was made by SentencePiece marks a word's start. Its tokenizer.json is only a conversion."""

import json
from typing import Any, Literal

from tokenizers import Tokenizer, decoders, pre_tokenizers

from .settings import Settings

MARK = "▁"
_Scheme = Literal["always", "first", "never"]


def mark_as_llama(tokenizer: Tokenizer, config: Settings) -> None:
    """`legacy` puts a mark after each special token too, and `add_prefix_space: false` puts none anywhere."""
    normalizers, splitters = steps(tokenizer.normalizer), steps(tokenizer.pre_tokenizer)
    kinds = [step["type"] for step in normalizers + splitters]
    if kinds not in (["Prepend", "Replace"], ["Replace"], ["Metaspace"]):
        return  # its class is only borrowed, as for DeepSeek's byte pairs
    saved = splitters[0]["prepend_scheme"] if splitters else "always" if "Prepend" in kinds else "never"
    scheme: _Scheme = "never"
    if config.get("add_prefix_space", saved != "never"):
        scheme = "always" if config.get("legacy", saved == "always") else "first"
    if scheme != saved:
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(MARK, scheme, split=False)
        tokenizer.decoder = unmarking(scheme != "never")


def unmarking(is_first_word_marked: bool) -> decoders.Decoder:
    joined = decoders.Replace(MARK, " "), decoders.ByteFallback(), decoders.Fuse()
    return decoders.Sequence([*joined, *([decoders.Strip(" ", left=1)] if is_first_word_marked else [])])


def mark_as_xlm_roberta(tokenizer: Tokenizer, config: Settings) -> None:
    """SentencePiece drops the spaces at a text's end, of which Metaspace alone would make a token."""
    splitters = steps(tokenizer.pre_tokenizer)
    if [step["type"] for step in splitters] in (["Metaspace"], ["WhitespaceSplit", "Metaspace"]):
        is_marked = config.get("add_prefix_space", splitters[-1]["prepend_scheme"] != "never")
        marker = pre_tokenizers.Metaspace(MARK, "always" if is_marked else "never")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), marker])


def steps(part: Any) -> list[dict[str, Any]]:
    """Those of a normalizer or a pre-tokenizer, as tokenizer.json has them."""
    if part is None:
        return []
    form = json.loads(part.__getstate__())
    return list(form.get("normalizers", form.get("pretokenizers", [form])))
