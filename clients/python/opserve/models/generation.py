"""How a model's authors say that it is to generate: its end tokens, and the defaults of a request."""

from posixpath import join
from typing import Any

from ..errors import Invalid
from .folder import Folder
from .settings import Settings

# Ways to choose a token that opserve does not have, and the value that turns each off.
_OTHER_SEARCHES = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "token_healing": False,
    **dict.fromkeys(["dola_layers", "constraints", "force_words_ids", "sequence_bias", "watermarking_config"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"]),
}
_OTHER_SAMPLERS = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
# Early releases of transformers wrote their own defaults into config.json, where these two say nothing of a model.
_LIBRARY_DEFAULTS = ("do_sample", False), ("top_k", 50)


class GenerationSettings:
    def __init__(self, folder: Folder, directory: str, config: Settings) -> None:
        self._config, name = config, join(directory, "generation_config.json")
        if name in folder:
            settings = folder.settings(name)
        else:
            folder.require_absent(name)
            settings = Settings(dict(x for x in config.data.items() if x not in _LIBRARY_DEFAULTS), config.where)
        self.stated, is_greedy = settings, not settings.get("do_sample", True)
        settings.expect(**_OTHER_SEARCHES | ({} if is_greedy else _OTHER_SAMPLERS))
        self._numbers = _numbers(settings) | ({"temperature": 0.0} if is_greedy else {})
        self.max_new_tokens = settings.size("max_new_tokens") if "max_new_tokens" in settings else None
        self.stop = settings.items("stop_strings", str)
        if "" in self.stop:
            raise Invalid(f'"stop_strings" in {settings.where} must not have an empty text')

    def end_tokens(self, vocabulary: int, tokenizers_end: int | None) -> list[int]:
        """A fine-tune often changes the tokenizer's end token, and keeps the settings of its base."""
        ends = _tokens(self.stated, "eos_token_id", vocabulary) or _tokens(self._config, "eos_token_id", vocabulary)
        if tokenizers_end is not None and tokenizers_end < vocabulary and tokenizers_end not in ends:
            ends.append(tokenizers_end)
        return ends

    def sampling(self, vocabulary: int, end_tokens: list[int]) -> dict[str, Any]:
        settings = self.stated
        bans: dict[str, Any] = {
            **{key: _tokens(settings, key, vocabulary) for key in ("suppress_tokens", "begin_suppress_tokens")},
            **{key: settings.size(key, 0, least=0) for key in ("no_repeat_ngram_size", "min_new_tokens", "min_length")},
        }
        listed = (Settings({"bad_words_ids": word}, settings.where) for word in settings.items("bad_words_ids", list))
        words = [_tokens(word, "bad_words_ids", vocabulary) for word in listed]
        if [] in words:
            raise Invalid(f'"bad_words_ids" in {settings.where} must not have an empty list')
        bans["bad_words_ids"] = [word for word in words if word[1:] or word[0] not in end_tokens]
        if "min_new_tokens" in settings:  # which transformers takes in the place of the other
            del bans["min_length"]
        if bans["min_new_tokens"] or bans.get("min_length"):
            bans["end_tokens"] = end_tokens
        return self._numbers | {key: value for key, value in bans.items() if value}


def _numbers(settings: Settings) -> dict[str, float]:
    numbers = {
        "temperature": settings.number("temperature", 1, least=0),
        "top_k": settings.size("top_k", 0, least=-1),  # folders made for vLLM write "no limit" so
        "top_p": settings.number("top_p", 1, least=0, most=1),
        "min_p": settings.number("min_p", 0, least=0, most=1),
        "repetition_penalty": settings.number("repetition_penalty", 1, above=0),
    }
    return {key: value for key, value in numbers.items() if key in settings}


def _tokens(settings: Settings, key: str, vocabulary: int) -> list[int]:
    tokens = settings.items(key, int)
    if outside := [token for token in tokens if not 0 <= token < vocabulary]:
        raise Invalid(f'"{key}" in {settings.where} has the token {outside[0]}, but the model has {vocabulary:,}')
    return tokens
