"""The tokens with which Whisper is told what to do, and with which it tells the time."""

import numpy as np

from opserve.errors import Invalid
from opserve.text import TextConfig
from opserve.wire import Array

from ..tokenizer import Tokenizer

TICKS = 50  # timestamps a second


class SpeechTokens:
    def __init__(self, config: TextConfig, tokenizer: Tokenizer, logits: int) -> None:
        def named(*names: str) -> int:
            ids = (tokenizer.library.token_to_id(f"<|{name}|>") for name in names)
            if (found := next((token for token in ids if token is not None and token < logits), None)) is None:
                raise Invalid(f"a model that transcribes needs the token <|{names[0]}|>", "graph.text.tokenizer")
            return found

        self._tokenizer, self.logits = tokenizer, logits
        self.end, self.start, self.previous = named("endoftext"), named("startoftranscript"), named("startofprev")
        self.transcribe, self.translate = named("transcribe"), named("translate")
        self.no_speech, self.no_timestamps = named("nospeech", "nocaptions"), named("notimestamps")
        self.languages = {code: named(code) for code in config.languages}
        self.time_zero = self.no_timestamps + 1  # older tokenizers do not list the timestamps
        if self.time_zero + 30 * TICKS >= logits:
            raise Invalid("a model that transcribes needs a token for each time up to 30 s", "graph.outputs")
        self.suppressed, self.suppressed_first = (
            self._checked(config, key) for key in ("suppress_tokens", "begin_suppress_tokens")
        )

    def spelling(self, token: int) -> bytes:
        return self._tokenizer.vocabulary[token] if token < self.end else b""

    def _checked(self, config: TextConfig, key: str) -> Array:
        tokens = config.sampling.get(key, [])
        if not isinstance(tokens, list) or not all(type(x) is int and 0 <= x < self.logits for x in tokens):
            raise Invalid(f"{key} must be a list of token ids", "graph.text.sampling")
        return np.array(tokens, np.intp)
