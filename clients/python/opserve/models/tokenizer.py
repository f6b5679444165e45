"""A folder's tokenizer, as one tokenizer.json that holds all that decides a text's tokens."""

import json
import re
from collections.abc import Iterator
from posixpath import join
from typing import Any, get_args

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from ..errors import Invalid, OpserveError
from ..text import Side
from .folder import Folder
from .sentencepiece import mark_as_llama, mark_as_xlm_roberta, steps
from .settings import Settings, unsupported
from .spm_file import read_unigram

_BERT = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}
_ROBERTA = {"bos": "<s>", "eos": "</s>", "unk": "<unk>", "sep": "</s>", "pad": "<pad>", "cls": "<s>", "mask": "<mask>"}
_LLAMA = {"bos": "<s>", "eos": "</s>"}
_END_OF_TEXT = "<|endoftext|>"
# The tokenizers that can be built from a vocabulary alone, and the special tokens that their files may leave unsaid.
_SPECIAL_TOKENS = {
    "bert": _BERT,
    "distilbert": _BERT,
    "mpnet": _ROBERTA | {"unk": "[UNK]"},
    "roberta": _ROBERTA,
    "debertav2": _BERT,
    "gpt2": dict.fromkeys(["bos", "eos", "unk"], _END_OF_TEXT),
    "whisper": dict.fromkeys(["bos", "eos", "unk"], _END_OF_TEXT),
    "qwen2": dict.fromkeys(["eos", "unk", "pad"], _END_OF_TEXT),
    "clip": dict.fromkeys(["eos", "unk", "pad"], _END_OF_TEXT) | {"bos": "<|startoftext|>"},
    "siglip": {"eos": "</s>", "unk": "<unk>", "pad": "</s>"},
}
_WORD_PIECE = "bert", "distilbert", "mpnet"
# Classes and model types whose tokenizer is of another's kind.
_KINDS = {
    "qwen3": "qwen2",
    **dict.fromkeys(["mistral", "codellama"], "llama"),
    **dict.fromkeys(["electra", "nomic_bert"], "bert"),
    **dict.fromkeys(["camembert", "gte"], "xlmroberta"),
}
_ADD_THEIR_ENDS = "llama", "gemma", "gptneox", "cohere"  # the classes that heed add_bos_token and add_eos_token
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CLIP_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
_ASCII_PUNCTUATION = r"[!-/:-@\[-`{-~]"
_TOKEN_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"
_TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
# The usual template would drop the calls of earlier turns.
_IF_TOOLS = "{% if tools or messages | selectattr('tool_calls') | list %}{% set tools = tools or [] %}\n"


class TokenizerFiles:
    def __init__(self, folder: Folder, directory: str, model: Settings) -> None:
        self._folder, self._directory, self._model_type = folder, directory, model.required("model_type", str)
        self.config = self._settings("tokenizer_config.json")
        if "added_tokens_decoder" not in self.config:  # which replaced this file
            self.config |= self._settings("special_tokens_map.json")
        self.config.expect(split_special_tokens=False, fast_tokenizer_files=None)
        self.config.expect(word_tokenizer_type="basic", subword_tokenizer_type="wordpiece", normalization=False)
        if isinstance(self.config.data.get("auto_map"), list) or "AutoTokenizer" in self.config.section("auto_map"):
            raise unsupported(f'A tokenizer with code of its own ("auto_map" in {self.config.where})')
        named = self.config.get("tokenizer_class", model.get("tokenizer_class", self._model_type))
        kind = named.removesuffix("Fast").removesuffix("Tokenizer").replace("-", "").lower()
        self._kind = _KINDS.get(kind, kind)
        # transformers gives a model no token types unless its tokenizer's config or class asks for them.
        inputs = self.config.items("model_input_names", str)
        withheld = "token_type_ids" not in inputs if inputs else self._kind in ("tokenizersbackend", "distilbert")
        self._withholds_token_types = withheld and self._model_type in ("bert", "deberta-v2", "gte", "nomic_bert")
        given = {key: self._token(value).content for key, value in self._named_tokens()}
        roles = _LLAMA if self._kind == "llama" else _SPECIAL_TOKENS.get(self._kind, {})
        usual = {f"{role}_token": token for role, token in roles.items()}
        self.special_tokens = {key: token for key, token in usual.items() if key not in self.config.data} | given

    def read(self, lower_case: bool) -> tuple[Tokenizer, Side]:
        """With the side on which a long text is cut."""
        try:
            # transformers reads only SigLIP's own file, whatever else is there.
            is_whole = self._has("tokenizer.json") and not (self._kind == "siglip" and self._has("spiece.model"))
            tokenizer = Tokenizer.from_str(self._text("tokenizer.json")) if is_whole else self._built()
            self._apply_config(tokenizer)
        except OpserveError:
            raise
        except Exception as error:  # the library raises nothing narrower
            raise Invalid(f"the tokenizer cannot be read: {error}") from None
        if lower_case:
            rest = [tokenizer.normalizer] if tokenizer.normalizer else []
            tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *rest])
        saved_side = (tokenizer.truncation or {}).get("direction", "right")
        side: Side = "left" if self.config.choice("truncation_side", get_args(Side), saved_side) == "left" else "right"
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return _with_one_token_type(tokenizer) if self._withholds_token_types else tokenizer, side

    def max_tokens(self, default: int) -> int:
        return self.config.size("model_max_length" if "model_max_length" in self.config else "max_len", default)

    def chat_template(self) -> str | None:
        """One that chooses between them, where the checkpoint has another template for chats with tools."""
        usual, for_tools = map(self._template_named, _TEMPLATE_FILES)
        if usual and for_tools:
            # Jinja drops the line break that ends a template, and the one that follows a tag.
            branches = (re.sub(r"(\r\n?|\n)\Z", "", source) + "{{ '' }}" for source in (for_tools, usual))
            return _IF_TOOLS + "{% else %}\n".join(branches) + "{% endif %}"
        return usual or for_tools

    def _template_named(self, name: str) -> str | None:
        if self._has(_TEMPLATE_FILES["default"]):  # which replaces all those of the config
            return self._text(_TEMPLATE_FILES[name]) if self._has(_TEMPLATE_FILES[name]) else None
        if isinstance(self.config.data.get("chat_template"), dict):
            return self.config.section("chat_template").optional(name, str)
        if not isinstance(listed := self.config.data.get("chat_template"), list):
            return self.config.optional("chat_template", str) if name == "default" else None
        templates = (Settings(item, f'"chat_template" in {self.config.where}') for item in listed)
        return next((item.required("template", str) for item in templates if item.get("name", "") == name), None)

    def _built(self) -> Tokenizer:
        if self._kind in _WORD_PIECE and self._has("vocab.txt"):
            tokenizer = self._word_piece()
        elif self._kind == "debertav2" and self._has("spm.model"):
            options = (self.config.get(key, False) for key in ("split_by_punct", "do_lower_case"))
            tokenizer = read_unigram(self._bytes("spm.model"), *options)
        elif self._kind == "siglip" and self._has("spiece.model"):
            tokenizer = self._without_punctuation()
        elif self._kind in _SPECIAL_TOKENS and self._has("vocab.json"):
            tokenizer = self._byte_pairs()
        else:
            advice = "Load the tokenizer with transformers and save it again, which writes that file."
            raise unsupported(
                "A tokenizer with no tokenizer.json, and no vocabulary of BERT's, DeBERTa's or GPT-2's kind,", advice
            )
        self._add_tokens(tokenizer)

        def with_id(role: str) -> tuple[str, int]:
            token = self.special_tokens[f"{role}_token"]
            return token, tokenizer.get_vocab()[token]

        if self._kind == "siglip":
            tokenizer.post_processor = between([], [with_id("eos")])
        elif self._kind == "clip":
            tokenizer.post_processor = between([with_id("bos")], [with_id("eos")])
        elif self._kind in ("roberta", "mpnet"):
            spaced = self.config.get("add_prefix_space", False)
            tokenizer.post_processor = processors.RobertaProcessing(with_id("sep"), with_id("cls"), True, spaced)
        elif self._kind in (*_WORD_PIECE, "debertav2"):
            tokenizer.post_processor = processors.BertProcessing(with_id("sep"), with_id("cls"))
        else:
            self._add_ends(tokenizer)
        return tokenizer

    def _word_piece(self) -> Tokenizer:
        lines = self._text("vocab.txt").removesuffix("\n").split("\n")
        vocabulary = {token: index for index, token in enumerate(lines)}
        tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=self.special_tokens["unk_token"]))
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.decoder = decoders.WordPiece()
        return tokenizer

    def _without_punctuation(self) -> Tokenizer:
        lower_case = self.config.get("do_lower_case", True)
        tokenizer = read_unigram(self._bytes("spiece.model"), False, lower_case, spells_bytes=True)
        dropped, joined = normalizers.Replace(Regex(_ASCII_PUNCTUATION), ""), normalizers.Replace(Regex(r"\s+"), " ")
        tokenizer.normalizer = normalizers.Sequence([dropped, joined, tokenizer.normalizer])
        return tokenizer

    def _byte_pairs(self) -> Tokenizer:
        lines = self._text("merges.txt").split("\n")
        merges = [line.partition(" ")[::2] for line in lines if line and not line.startswith("#version")]
        vocabulary = self._settings("vocab.json").data
        tokenizer = Tokenizer(models.BPE(vocabulary, merges))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        if self._kind == "clip":
            tokenizer.model = models.BPE(vocabulary, merges, end_of_word_suffix="</w>")
            tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
            words = pre_tokenizers.Split(Regex(_CLIP_WORDS), "removed", invert=True)
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, tokenizer.pre_tokenizer])
        if self._kind == "qwen2":
            tokenizer.normalizer = normalizers.NFC()
            words = pre_tokenizers.Split(Regex(QWEN_WORDS), "isolated")
            as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
        return tokenizer

    def _apply_config(self, tokenizer: Tokenizer) -> None:
        """Where tokenizer_config.json and tokenizer.json disagree on these, the model was trained by the first."""
        normalizer, splitter = tokenizer.normalizer, tokenizer.pre_tokenizer
        if self._kind in _WORD_PIECE and isinstance(normalizer, normalizers.BertNormalizer):
            normalizer.lowercase = self.config.get("do_lower_case", normalizer.lowercase)
            normalizer.strip_accents = self.config.optional("strip_accents", bool)
            normalizer.handle_chinese_chars = self.config.get("tokenize_chinese_chars", True)
        if self._kind in _SPECIAL_TOKENS and isinstance(splitter, pre_tokenizers.ByteLevel):
            splitter.add_prefix_space = self.config.get("add_prefix_space", splitter.add_prefix_space)
        if self._kind == "llama" and self._model_type != "phi3":  # whose `legacy` transformers has never heeded
            mark_as_llama(tokenizer, self.config)
        if self._kind == "xlmroberta":
            mark_as_xlm_roberta(tokenizer, self.config)
        if self._model_type == "mistral" and any(_is_llamas_split(step) for step in steps(splitter)):
            self.config.expect(fix_mistral_regex=False)
        if isinstance(tokenizer.model, models.BPE):
            tokenizer.model.dropout = None  # for training: it would give a text other tokens each time
        self._add_tokens(tokenizer)
        if self._kind in _ADD_THEIR_ENDS:
            self._add_ends(tokenizer)

    def _add_ends(self, tokenizer: Tokenizer) -> None:
        """The tokens before and after a text. One that the config leaves unsaid stays as the tokenizer has it."""
        saved = tokenizer.encode("").ids
        ends: dict[str, list[tuple[str, int]]] = {}
        for role, place in (("bos", saved[:1]), ("eos", saved[-1:])):
            token = self.special_tokens.get(f"{role}_token", "")
            index = tokenizer.token_to_id(token)
            is_saved = place == [index] and [index for _, index in ends.get("bos", [])] != saved
            is_added = self.config.get(f"add_{role}_token", is_saved)
            ends[role] = [(token, index)] if is_added and index is not None else []
        bos, eos = ends.values()
        if [index for _, index in bos + eos] != saved and any(f"add_{role}_token" in self.config for role in ends):
            tokenizer.post_processor = between(bos, eos)

    def _add_tokens(self, tokenizer: Tokenizer) -> None:
        """Those that are never split, and that the tokenizer lacks. A new one gets the next id, so order matters."""
        by_id = self.config.section("added_tokens_decoder").data
        listed = [self._token(by_id[index], special=False) for index in sorted(by_id, key=int)]
        restated = set(listed) - set(tokenizer.get_added_tokens_decoder().values())  # with other flags, or new
        special = [self._token(self.config.data.get(key) or token) for key, token in self.special_tokens.items()]
        for key in ("additional_special_tokens", "extra_special_tokens"):
            extra = self.config.data.get(key) or []
            special += map(self._token, extra.values() if isinstance(extra, dict) else extra)
        if not listed:
            ids, known = self._settings("added_tokens.json").data, {token.content: token for token in special}
            listed = [known.get(token) or AddedToken(token) for token in sorted(ids, key=ids.__getitem__)]
        added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        for token in listed + special:
            if token.content not in added or token in restated:
                added.add(token.content)
                tokenizer.add_tokens([token])

    def _named_tokens(self) -> Iterator[tuple[str, Any]]:
        extra = self.config.data.get("extra_special_tokens")
        for key, value in (self.config.data | (extra if isinstance(extra, dict) else {})).items():
            if key.endswith("_token") and isinstance(value, str | dict):
                yield key, value

    def _token(self, given: Any, special: bool = True) -> AddedToken:
        token = Settings({"content": given} if isinstance(given, str) else given, f"a token in {self.config.where}")
        flags = {"special": special} | {flag: token.required(flag, bool) for flag in _TOKEN_FLAGS if flag in token}
        return AddedToken(token.required("content", str), **flags)

    def _has(self, name: str) -> bool:
        return join(self._directory, name) in self._folder

    def _text(self, name: str) -> str:
        return self._folder.text(join(self._directory, name))

    def _bytes(self, name: str) -> bytes:
        return self._folder.path(join(self._directory, name)).read_bytes()

    def _settings(self, name: str) -> Settings:
        return self._folder.settings(join(self._directory, name))


def between(bos: list[tuple[str, int]], eos: list[tuple[str, int]]) -> processors.PostProcessor:
    """What puts these tokens, each with its id, before and after every text."""
    single = [*dict(bos), "$A", *dict(eos)]
    second = [f"{piece}:1" for piece in (*dict(bos), "$B", *dict(eos))]
    return processors.TemplateProcessing(single, single + second, bos + eos)


def _is_llamas_split(step: dict[str, Any]) -> bool:
    """Some of Mistral's tokenizers were converted with it, in the place of their own, which tells the cases apart."""
    return step["type"] == "Split" and r"\p{Lu}" not in step["pattern"].get("Regex", "")


def _with_one_token_type(tokenizer: Tokenizer) -> Tokenizer:
    form = json.loads(tokenizer.to_str())
    processor = form["post_processor"] or {}
    if processor.get("type") == "BertProcessing":
        cls, sep = tuple(processor["cls"]), tuple(processor["sep"])
        single = [cls[0], "$A", sep[0]]
        tokenizer.post_processor = processors.TemplateProcessing(single, [*single, "$B:0", sep[0]], [cls, sep])
    elif processor.get("type") == "TemplateProcessing":
        for piece in processor["pair"]:
            next(iter(piece.values()))["type_id"] = 0
        return Tokenizer.from_str(json.dumps(form))
    return tokenizer
