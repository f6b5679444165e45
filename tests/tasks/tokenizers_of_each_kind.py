"""Small tokenizers that are built as the published ones are, and trained on a few words."""

import random
from functools import cache

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from tests.support.models import WORDS, word_piece

SPECIAL = ["<unk>", "<s>", "</s>", "[INST]"]
_PIECES = [
    *WORDS,
    "aaaaaaa",
    "1234567",
    "東京",
    "é",
    "🙂",
    "it's",
    "...",
    ".\n",
    "\n\n",
    "   ",
    "\t",
    "<",
    "|",
    ">",
    "[/]",
]


def prose(seed, words, more=()):
    draw = random.Random(seed)
    return "".join(draw.choice([*_PIECES, *more]) + draw.choice([" ", " ", " ", ""]) for _ in range(words))


def _trained(model, trainer, normalizer=None, splitter=None, **options):
    tokenizer = Tokenizer(model)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    texts = [prose(seed, 30, ["INST", "_"]) for seed in range(100)]
    tokenizer.train_from_iterator(
        texts, trainer(vocab_size=500, special_tokens=SPECIAL, show_progress=False, **options)
    )
    return tokenizer


def _byte_level(splitter):
    return _trained(
        models.BPE(), trainers.BpeTrainer, None, splitter, initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )


def roberta():
    tokenizer = _byte_level(pre_tokenizers.ByteLevel(add_prefix_space=True))
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 1))
    return tokenizer


def grouping_digits():
    words = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+\n*|\s+(?!\S)|\s+"), "isolated")
    return _byte_level(pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)]))


def unigram():
    return _trained(
        models.Unigram(), trainers.UnigramTrainer, normalizers.NFKC(), pre_tokenizers.Metaspace(), unk_token="<unk>"
    )


def unsplit():
    """As Llama 2's: trained on words, but with nothing that splits a text into them."""
    tokenizer = _trained(models.BPE(unk_token="<unk>"), trainers.BpeTrainer, None, pre_tokenizers.Metaspace())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return tokenizer


KINDS = {make.__name__: cache(make) for make in (word_piece, roberta, grouping_digits, unigram, unsplit)}
