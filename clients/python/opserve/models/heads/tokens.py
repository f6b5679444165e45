"""A vector for each token, as in ColBERT, from a folder of sentence-transformers, PyLate or Stanford's library."""

import string
from dataclasses import replace
from functools import cached_property
from typing import Any

from tokenizers import AddedToken

from ..._graph import Value
from ...errors import Invalid
from ...text import NOT_ATTENDED, TextConfig
from ..settings import Settings
from ..transformer import Transformer
from .head import Head, architecture

_QUERY_LENGTH = 32
_ROLES = "query", "document"


class TokenEmbedder(Head):
    @cached_property
    def _settings(self) -> Settings:
        """Under the names that sentence-transformers has for them, and with PyLate's for the two prefixes."""
        modules = self.modules
        if self._is_stanfords:
            return _from_stanford(self.folder.settings("artifact.metadata"))
        if modules.kind == "ColBERT":
            return _from_pylate(modules.config) | modules.transformer
        masks = [module.config for module in modules.after if module.kind == "MultiVectorMask"]
        return modules.transformer | masks[0] if masks else modules.transformer

    @property
    def _is_stanfords(self) -> bool:
        return architecture(self.config) == "HF_ColBERT" and not any(x.kind == "Dense" for x in self.modules.after)

    def prepare(self, model: Transformer) -> None:
        for role in _ROLES:
            self._keep_whole(self._settings.get(f"{role}_prefix", ""))
        if "query_expansion" in self._settings and not self._settings.section("query_expansion").get("attend", False):
            model.positions  # noqa: B018 (they count the tokens that are about to be hidden)
            model.mask = model.graph.where(model.mask == NOT_ATTENDED, 0, model.mask)

    def _keep_whole(self, prefix: str) -> None:
        """A marker such as [unused0] is in the vocabulary, but the tokenizer would split it."""
        tokenizer = self.tokenizer
        known = (name for name in (prefix, *prefix.split()[:1]) if tokenizer.token_to_id(name) is not None)
        name = next(known, None)
        if name and tokenizer.encode(name, add_special_tokens=False).ids != [tokenizer.token_to_id(name)]:
            tokenizer.add_special_tokens([AddedToken(name, normalized=False, special=True)])

    def add(self, model: Transformer, hidden: Value, text: TextConfig) -> TextConfig:
        g, modules, settings = model.graph, self.modules, self._settings
        settings.expect(keep_only_token_ids=None)
        vectors = modules.by_token(model.product(hidden, "linear") if self._is_stanfords else hidden)
        is_native = modules.kind == "MultiVectorEncoder"
        is_cut = "truncate_dim" in modules.config
        g.output("embedding", g.lp_normalization(modules.truncated(vectors)) if is_cut or not is_native else vectors)
        text = self.with_prompts(model, text, settings)
        prefixes = {role: settings.get(f"{role}_prefix", "") for role in _ROLES}
        marked = {role: x + text.prompts.get(role, "").removeprefix(x) for role, x in prefixes.items()}
        skipped = {self.tokenizer.token_to_id(word) for word in settings.items("skiplist_words", str)}
        skipping = settings.items("skiplist_tasks", str) if "skiplist_tasks" in settings else ["document"]
        text = replace(
            text,
            prompts=text.prompts | marked,
            default_prompt_name=text.default_prompt_name or "document",
            skipped_ids={role: sorted(x for x in skipped if x is not None) for role in _ROLES if role in skipping},
            averages_matches=modules.config.get("similarity_fn_name", "") == "meanmaxsim",
        )
        return self._with_expansion(model, text) if "query_expansion" in settings else text

    def _with_expansion(self, model: Transformer, text: TextConfig) -> TextConfig:
        """A short query is filled up with tokens that the model turns into further terms."""
        expansion, special = self._settings.section("query_expansion"), self.files.special_tokens
        name = expansion.get("token", special.get("mask_token", special.get("eos_token", "")))
        if (token := self.tokenizer.token_to_id(name)) is None or token >= model.vocabulary:
            raise Invalid(f"the model expands queries with the token {name!r}, which it does not have")
        if (length := expansion.size("length")) > model.max_tokens:
            raise Invalid(f"the model expands queries to {length} tokens, but reads at most {model.max_tokens}")
        is_fixed = expansion.choice("strategy", ["fixed", "min"]) == "fixed"
        return replace(
            text,
            max_query_tokens=length if is_fixed else max(length, text.max_query_tokens or text.max_tokens),
            min_query_tokens=length,
            filler_id=token,
            attends_filler=expansion.get("attend", False),
        )


def _expansion(config: Settings, length_key: str, attend: bool) -> dict[str, Any]:
    return {"strategy": "fixed", "attend": attend, "length": config.size(length_key, _QUERY_LENGTH)}


def _from_pylate(config: Settings) -> Settings:
    attend = config.get("attend_to_expansion_tokens", config.get("attend_to_mask_tokens", False))
    expansion = _expansion(config, "query_length", attend) if config.get("do_query_expansion", True) else None
    return Settings({"query_expansion": expansion, "skiplist_words": [*string.punctuation]}, config.where) | config


def _from_stanford(config: Settings) -> Settings:
    settings = {
        "query_prefix": config.get("query_token_id", "[unused0]") + " ",
        "document_prefix": config.get("doc_token_id", "[unused1]") + " ",
        "document_length": config.size("doc_maxlen") if "doc_maxlen" in config else None,
        "query_expansion": _expansion(config, "query_maxlen", config.get("attend_to_mask_tokens", False)),
        "skiplist_words": [*string.punctuation] if config.get("mask_punctuation", True) else [],
    }
    return Settings(settings, config.where)
