"""Whisper's logits, and how its authors say that it is to be decoded."""

from dataclasses import replace
from posixpath import join

from ..._graph import Value
from ...text import ALIGNMENT, TextConfig
from ..families.whisper import Whisper
from ..generation import GenerationSettings
from ..settings import Settings
from ..transformer import Transformer
from .head import Head

_MULTILINGUAL_VOCABULARY = 51_865  # one more than an English model has


class Transcriber(Head):
    def add(self, model: Transformer, hidden: Value, text: TextConfig) -> TextConfig:
        assert isinstance(model, Whisper)
        directory = self.modules.directory
        self.folder.settings(join(directory, "preprocessor_config.json")).expect(
            sampling_rate=16_000, n_fft=400, hop_length=160, chunk_length=30, dither=0
        )
        model.graph.output("logits", model.next_token_logits(hidden))
        generation = GenerationSettings(self.folder, directory, self.config)
        stated = generation.stated
        if heads := stated.items("alignment_heads", list):
            pairs = [Settings({"alignment_heads": x}, stated.where).items("alignment_heads", int) for x in heads]
            model.graph.name(ALIGNMENT, model.alignment(pairs))
        is_multilingual = stated.get("is_multilingual", model.vocabulary >= _MULTILINGUAL_VOCABULARY)
        languages = self._languages() if is_multilingual else {}
        return replace(
            text,
            max_tokens=model.max_tokens,
            sampling=generation.sampling(model.vocabulary, generation.end_tokens(model.vocabulary, None)),
            mel_bins=self.config.size("num_mel_bins"),
            languages=list(languages.values()),
            language=_own_language(stated, languages) if languages else None,
            aligns=bool(heads),
        )

    def _languages(self) -> dict[int, str]:
        """By token. They lie between these two."""
        first, last = (self.tokenizer.token_to_id(f"<|{name}|>") or 0 for name in ("startoftranscript", "translate"))
        return {token: (self.tokenizer.id_to_token(token) or "").strip("<|>") for token in range(first + 1, last)}


def _own_language(stated: Settings, languages: dict[int, str]) -> str | None:
    """A fine-tune names it, or forces its token as the first."""
    forced = (pair[1] for pair in stated.items("forced_decoder_ids", list) if pair[:1] == [1] and pair[1:])
    token = next(forced, None)
    return stated.optional("language", str) or (languages.get(token) if isinstance(token, int) else None)
