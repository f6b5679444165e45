"""A GGUF file's vocabulary gives the tokens of the tokenizer that it was taken from."""

import itertools
import json
import random

import pytest
from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, normalizers

import opserve
from opserve.models.gguf.file import Metadata
from opserve.models.gguf.tokenizer import read_tokenizer
from tests.support.gguf_files import vocabulary_of
from tests.support.models import byte_pairs, marked_byte_pairs, word_piece, write_bert

TEXTS = ["", " ", "Hello  world\n", " the cat's 12345 é 東京 🙂", "<s>a</s> the dog<think> [MASK] sun</s>"]


@pytest.fixture
def read(write):
    """The tokenizer of a file that has this vocabulary, and these keys under "tokenizer.ggml."."""
    numbers = itertools.count()

    def tokenizer(original=None, **keys):
        metadata = vocabulary_of(json.loads(original.to_str())) if original else {}
        if metadata.get("tokenizer.ggml.model") == "llama" or keys.get("model") == "llama":
            keys = dict.fromkeys(["merges", "bos_token_id", "eos_token_id", "add_bos_token"]) | keys
        metadata |= {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        return Tokenizer.from_str(opserve.from_pretrained(write(metadata, name=f"{next(numbers)}.gguf")).text.tokenizer)

    return tokenizer


def assert_same(tokenizer, original):
    for text in TEXTS:
        ids = original.encode(text).ids
        assert (tokenizer.encode(text).ids, tokenizer.decode(ids)) == (ids, original.decode(ids))


@pytest.mark.parametrize("original", [lambda: byte_pairs(["<s>", "</s>"]), marked_byte_pairs])
def test_it_is_the_original(read, original):
    (original := original()).add_tokens([AddedToken("<think>", normalized=False)])
    assert_same(read(original), original)


@pytest.mark.parametrize("keys", [{}, {"tokenizer.ggml.normalizer.lowercase": False}])
def test_so_is_a_word_piece(write, tmp_path, keys):
    file, original = write(keys, folder=write_bert(tmp_path / "model", layers=1)), word_piece()
    original.normalizer.lowercase = not keys
    assert_same(Tokenizer.from_str(opserve.from_pretrained(file).text.tokenizer), original)


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("gpt-2", ["I", "'", "M", " camelCase", " 12345", " (", "x", ")", "\n\n"]),
        ("smollm", ["I", "'", "M", " camelCase", " ", *"12345", " (", "x", ")", "\n\n"]),
        ("llama-bpe", ["I", "'M", " camelCase", " ", "123", "45", " (", "x", ")\n\n"]),
        ("qwen2", ["I", "'M", " camelCase", " ", *"12345", " (", "x", ")\n\n"]),
        ("qwen35", ["I", "'M", " हिन्दी", " ", *"12345", " (", "x", ")\n\n"]),
        ("gpt-4o", ["I'M", " camel", "Case", " ", "123", "45", " (", "x", ")\n\n"]),
        ("tekken", ["I", "'M", " camel", "Case", " ", *"12345", " (", "x", ")\n\n"]),
        ("deepseek-coder", ["I", "'", "M", " camelCase", " ", *"12345", " (", "x", ")", "\n", "\n"]),
    ],
)
def test_each_kind_splits_its_own_way(read, kind, words):
    split = read(pre=kind).pre_tokenizer.pre_tokenize_str("".join(words))
    assert [decoders.ByteLevel().decode([word]) for word, _ in split] == words


def test_what_a_kind_implies(read):
    original = byte_pairs(["<s>", "</s>"])
    llama, qwen = (read(original, pre=kind, add_bos_token=None, merges=["Ġ t"]) for kind in ("llama-bpe", "qwen2"))
    assert (llama.encode(" the").tokens, qwen.encode(" the").tokens) == (["<s>", "Ġthe"], ["Ġt", "h", "e"])
    assert [x.decode(x.encode("e\u0301").ids) for x in (llama, qwen)] == ["e\u0301", "\u00e9"]


@pytest.mark.parametrize(
    ("keys", "tokens"),
    [
        ({}, ["<s>", "▁a", "</s>", "▁a"]),
        ({"add_bos_token": False, "add_eos_token": True}, ["▁a", "</s>", "▁a", "</s>"]),
        ({"add_space_prefix": False}, ["<s>", "a", "</s>", "a"]),
        ({"metaspace.prepend_scheme": "first"}, ["<s>", "▁a", "</s>", "a"]),
    ],
)
def test_what_goes_around_a_sentencepiece_text(read, keys, tokens):
    tokenizer = read(marked_byte_pairs(), **keys)
    assert tokenizer.encode("a</s>a").tokens == tokens
    assert tokenizer.decode(tokenizer.encode("a cat").ids) == "a cat"


def test_gemma_4_lists_its_merges_and_hides_that_its_tool_tokens_are_special(read):
    original = marked_byte_pairs()
    original.normalizer, original.pre_tokenizer = normalizers.Replace(" ", "▁"), None
    original.add_tokens([AddedToken(token, normalized=False) for token in ("<|tool_call>", "<think>")])
    merges = list(map(" ".join, json.loads(original.to_str())["model"]["merges"]))
    tokenizer = read(
        original, model="gemma4", merges=merges, unknown_token_id=0, bos_token_id=1, add_space_prefix=False
    )
    for text in TEXTS:
        assert tokenizer.encode(text).ids == [1, *original.encode(text, add_special_tokens=False).ids]
    assert tokenizer.decode(tokenizer.encode(" a<|tool_call> cat<think>").ids) == " a cat<think>"


@pytest.mark.parametrize(("architecture", "after"), [("phi3", ["▁a"]), ("llama", ["▁", "\n", "a"])])
def test_phi_3s_special_tokens_take_in_the_spaces_after_them(architecture, after):
    metadata = Metadata(vocabulary_of(json.loads(marked_byte_pairs().to_str())), "tokenizer.ggml.")
    assert read_tokenizer(metadata, architecture)[0].encode("</s>\na").tokens[2:] == after


def by_scores(text, scores):
    """SentencePiece's rule, as it is stated."""
    pieces = list("▁" + text.replace(" ", "▁"))
    while joins := [(-scores[a + b], at) for at, (a, b) in enumerate(itertools.pairwise(pieces)) if a + b in scores]:
        _, at = min(joins)
        pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
    return [token for x in pieces for token in ([x] if x in scores else [f"<0x{byte:02X}>" for byte in x.encode()])]


def test_scores_choose_the_merges_and_bytes_stand_in(read):
    rng = random.Random(0)
    words = [start + "".join(x) for start in ("", "▁") for n in (1, 2, 3) for x in itertools.permutations("abcd", n)]
    scores = dict(zip(words, map(float, rng.sample(range(-999, 0), len(words))), strict=True))
    scores |= {"▁" * count: -1e9 for count in range(1, 9)}
    others = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
    others |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    tokenizer = read(
        model="llama",
        tokens=[*others, *scores, "[PAD0]"],
        token_type=list(map(int, [*others.values(), *[TokenType.NORMAL] * len(scores), TokenType.UNUSED])),
        scores=[0.0] * len(others) + [*scores.values(), 0.0],
    )
    assert tokenizer.token_to_id("[PAD0]") is None
    for _ in range(300):
        text = "".join(rng.choices([*"abcd", " ", "     ", "é"], k=20))
        encoding = tokenizer.encode(text, add_special_tokens=False)
        assert (encoding.tokens, tokenizer.decode(encoding.ids)) == (by_scores(text, scores), text)


def test_a_file_with_no_scores_merges_in_the_order_of_its_tokens(read):
    tokens = ["<unk>", "<s>", "</s>", "▁", "a", "b", "c", "bc", "ab"]
    tokenizer = read(model="llama", tokens=tokens, token_type=[2, 3, 3] + [1] * 6, scores=[-1000.0] * 9)
    assert tokenizer.encode("abc").tokens == ["<s>", "▁", "a", "bc"]
