"""The tokenizer that a GGUF file's vocabulary was taken from."""

from collections.abc import Callable
from typing import NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from ...errors import Invalid, OpserveError
from ..sentencepiece import MARK, unmarking
from ..tokenizer import QWEN_WORDS, between
from .file import Metadata
from .vocabulary import Vocabulary


class _Words(NamedTuple):
    """How a byte-level tokenizer splits a text before it merges. A file has only a name for that."""

    patterns: tuple[str, ...]  # each splits what those before it have left
    as_gpt2: bool = False  # and then so
    takes_whole: bool = False  # a word that is a token, whatever the merges would make of it
    adds_bos: bool = False
    composes: bool = False  # to Unicode's NFC


_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _cased_words(ending: str, number: str) -> str:
    return (
        rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+{ending}|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*{ending}|{number}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_MARKED_WORDS = QWEN_WORDS.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_LLAMA_WORDS = QWEN_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_EAST_ASIAN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
# By "tokenizer.ggml.pre".
_WORDS = {
    **dict.fromkeys(["gpt-2", "phi-2"], _Words((), as_gpt2=True)),
    **dict.fromkeys(["smollm", "starcoder", "refact"], _Words((r"\p{N}",), as_gpt2=True)),
    **dict.fromkeys(
        ["llama-bpe", "llama3", "llama-v3", "lfm2"], _Words((_LLAMA_WORDS,), takes_whole=True, adds_bos=True)
    ),
    **dict.fromkeys(["smaug-bpe", "dbrx"], _Words((_LLAMA_WORDS,))),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _Words((QWEN_WORDS,), composes=True)),
    "qwen35": _Words((_MARKED_WORDS,), composes=True),
    "gpt-4o": _Words((_cased_words("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}"),)),
    "tekken": _Words((_cased_words("", r"\p{N}"),), takes_whole=True, adds_bos=True),
    "deepseek-coder": _Words((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EAST_ASIAN, r"\p{N}")),
}
_WORDS_OF_FAMILY = {"gpt2": "gpt-2", "qwen2": "qwen2"}  # for files from before that key
# Phi-3's other added tokens take in the spaces after them, which a file does not record.
_KEEP_SPACES = "<unk>", "<s>", "<|endoftext|>"
# Tokens for filling in code, what only pairs of texts get, and what no folder's tokenizer heeds either.
_HARMLESS = "fim_*", "*fix_token_id", "middle_token_id", "add_sep_token", "token_type_count", "clean_spaces"
_OF_SOME_KINDS = "pre", "scores", "add_bos_token", "add_eos_token"  # which converters also write for the other kinds


def read_tokenizer(settings: Metadata, architecture: str) -> tuple[Tokenizer, Vocabulary]:
    """`settings` has the keys under "tokenizer.ggml."."""
    build, usual_ids = _KINDS[settings.choice("model", _KINDS)]
    vocabulary = Vocabulary(settings, usual_ids)
    try:
        tokenizer = build(settings, vocabulary, architecture)
        strips = architecture == "phi3" and build is _sentencepiece
        tokenizer.add_tokens(
            [
                AddedToken(token, special=is_special, normalized=False, rstrip=strips and token not in _KEEP_SPACES)
                for token, is_special in ((vocabulary.tokens[x], y) for x, y in vocabulary.added().items())
            ]
        )
    except OpserveError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise Invalid(f"the file's tokenizer cannot be read: {str(error)[:200]}") from None
    return tokenizer, vocabulary


def refuse_other_settings(settings: Metadata) -> None:
    off = "remove_extra_whitespaces", "normalizer.nfc", "normalizer.lowercase", "normalizer.strip_accents"
    settings.refuse_the_rest(*_HARMLESS, *_OF_SOME_KINDS, **dict.fromkeys([*off, "add_space_prefix"], False))


def _byte_pairs(settings: Metadata, vocabulary: Vocabulary, architecture: str) -> Tokenizer:
    name = settings.choice("pre", [*_WORDS, "gemma4"], _WORDS_OF_FAMILY.get(architecture))
    if name == "gemma4":
        return _marked_pairs(settings, vocabulary, architecture)
    words = _WORDS[name]
    tokenizer = Tokenizer(
        models.BPE(_ids(vocabulary.tokens), _listed_merges(settings), ignore_merges=words.takes_whole)
    )
    if settings.get("normalizer.nfc", words.composes):
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in words.patterns]
    # The original of a tokenizer that has splits of its own takes no notice of this setting.
    is_spaced = settings.get("add_space_prefix", False) and not splits
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=is_spaced, use_regex=words.as_gpt2)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    _add_ends(tokenizer, settings, vocabulary, words.adds_bos)
    return tokenizer


def _listed_merges(settings: Metadata) -> list[tuple[str, str]]:
    return [merge.partition(" ")[::2] for merge in settings.listed("merges", str)]


def _pieces(vocabulary: Vocabulary, merges: list[tuple[str, str]]) -> Tokenizer:
    unknown = _token(vocabulary, "unk")[0]
    return Tokenizer(models.BPE(_ids(vocabulary.tokens), merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))


def _marked_pairs(settings: Metadata, vocabulary: Vocabulary, architecture: str) -> Tokenizer:
    """SentencePiece's pieces, with a list of merges in the place of scores."""
    tokenizer = _pieces(vocabulary, _listed_merges(settings))
    tokenizer.normalizer, tokenizer.decoder = normalizers.Replace(" ", MARK), unmarking(False)
    _add_ends(tokenizer, settings, vocabulary, True)
    return tokenizer


def _sentencepiece(settings: Metadata, vocabulary: Vocabulary, architecture: str) -> Tokenizer:
    tokenizer, key = _pieces(vocabulary, _merges(vocabulary)), "metaspace.prepend_scheme"
    scheme = settings.choice(key, ["always", "first", "never"], "always")
    is_marked = settings.get("add_space_prefix", True) and scheme != "never"
    if is_marked and key in settings:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(
            MARK, "first" if scheme == "first" else "always", split=False
        )
    else:  # as SentencePiece itself, which marks a text that starts with a space too
        marks = [normalizers.Prepend(MARK)] if is_marked else []
        tokenizer.normalizer = normalizers.Sequence([*marks, normalizers.Replace(" ", MARK)])
    tokenizer.decoder = unmarking(is_marked)
    _add_ends(tokenizer, settings, vocabulary, True)
    return tokenizer


def _merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the piece of the highest score, and of equals the leftmost."""
    typed = zip(vocabulary.tokens, vocabulary.types, strict=True)
    pieces = {token: index for index, (token, kind) in enumerate(typed) if kind == TokenType.NORMAL}
    scores = vocabulary.for_each("scores", float)
    if len({scores[index] for index in pieces.values() if scores}) < 2:  # converted from a tokenizer.json, with none
        scores = [-index for index in range(len(vocabulary.tokens))]
    # In a run of spaces, whose pieces have one score, the leftmost piece is the longest.
    ranked = sorted(
        (-scores[index], -cut, cut - len(piece), piece[:cut], piece[cut:])
        for piece, index in pieces.items()
        for cut in range(1, len(piece))
        if piece[:cut] in pieces and piece[cut:] in pieces
    )
    return [(left, right) for *_, left, right in ranked]


def _word_piece(settings: Metadata, vocabulary: Vocabulary, architecture: str) -> Tokenizer:
    """The file marks the pieces that start a word, where the original marks the others."""
    added, roles = vocabulary.added(), vocabulary.roles
    whole = {index for index, token in enumerate(vocabulary.tokens) if token[:1] + token[-1:] == "[]"} | added.keys()
    vocabulary.tokens = tokens = [
        token.removeprefix(MARK) if token.startswith(MARK) or index in whole else f"##{token}"
        for index, token in enumerate(vocabulary.tokens)
    ]
    tokenizer = Tokenizer(models.WordPiece(_ids(tokens), unk_token=_token(vocabulary, "unk")[0]))
    lowers = settings.get("normalizer.lowercase", "A" not in tokens)  # older files do not say
    strips = settings.optional("normalizer.strip_accents", bool)
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowers, strip_accents=strips)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    first, last = "cls" if "cls" in roles else "bos", "sep" if "sep" in roles else "eos"
    tokenizer.post_processor = processors.BertProcessing(_token(vocabulary, last), _token(vocabulary, first))
    return tokenizer


def _add_ends(tokenizer: Tokenizer, settings: Metadata, vocabulary: Vocabulary, usually_adds_bos: bool) -> None:
    bos = [_token(vocabulary, "bos")] if settings.get("add_bos_token", usually_adds_bos) else []
    eos = [_token(vocabulary, "eos")] if settings.get("add_eos_token", False) else []
    if bos or eos:
        tokenizer.post_processor = between(bos, eos)


def _token(vocabulary: Vocabulary, role: str) -> tuple[str, int]:
    if role not in vocabulary.roles:
        raise Invalid(f"the file's tokenizer needs a {role} token, but its metadata names none")
    return vocabulary.tokens[vocabulary.roles[role]], vocabulary.roles[role]


def _ids(tokens: list[str]) -> dict[str, int]:
    return {token: index for index, token in enumerate(tokens)}


# By "tokenizer.ggml.model", with the ids of the special tokens that a file may leave unsaid.
_KINDS: dict[str, tuple[Callable[[Metadata, Vocabulary, str], Tokenizer], dict[str, int]]] = {
    "gpt2": (_byte_pairs, {}),
    "llama": (_sentencepiece, {"unk": 0, "bos": 1, "eos": 2}),
    "gemma4": (_marked_pairs, {"unk": 3}),
    "bert": (_word_piece, {}),
}
