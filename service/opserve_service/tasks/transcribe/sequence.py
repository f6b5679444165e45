"""One window's sequence in the generator, with the rules for which of Whisper's tokens may follow which."""

import math
from dataclasses import dataclass

import numpy as np

from opserve.wire import Array
from opserve_engine.generation import Sampler, Sampling

from ...scheduler.generation import Sequence, Token
from .tokens import TICKS, SpeechTokens
from .windows import SECOND, Window

# Speech has fewer tokens than this in any language, so a text that reaches it has been going round in a loop.
_TOKENS_A_SECOND, _SPARE_TOKENS = 25, 32
# A window leaves the recording's language only if that is this unlikely there, and another this likely.
_UNLIKELY, _SURE = 0.01, 0.9


@dataclass
class Instructions:
    """What all the windows of a recording are decoded with."""

    tokens: SpeechTokens
    prompt: list[int]
    sampling: Sampling
    max_tokens: int
    translates: bool
    language: str | None
    """The recording's, once that is known."""
    is_language_given: bool

    def language_for(self, chances: dict[str, float]) -> str:
        if self.language and self.is_language_given:
            return self.language
        likeliest = max(chances, key=chances.__getitem__)
        if not self.language or (chances[self.language] < _UNLIKELY and chances[likeliest] > _SURE):
            return likeliest
        return self.language


class WindowSequence(Sequence):
    """Its prompt ends at the start token, whose logits say whether there is speech, and in which language. The tokens
    that open a transcript are then forced."""

    def __init__(self, window: Window, instructions: Instructions) -> None:
        prompt, self._speech = instructions.prompt, instructions.tokens
        most = min(instructions.max_tokens - len(prompt), _SPARE_TOKENS + _TOKENS_A_SECOND * window.length // SECOND)
        sampler = Sampler(self._speech.logits, prompt, instructions.sampling)
        super().__init__(prompt, most, sampler, frozenset([self._speech.end]), None)
        self.window, self.source, self._instructions = window, window.features, instructions
        self.opening: list[int] = []
        self.logprobs: list[float] = []
        """Of the tokens after the opening."""
        self.language, self.chances, self.no_speech = "en", dict[str, float](), 0.0
        self._latest_time = 0

    @property
    def said(self) -> list[int]:
        return self.tokens[self.prompt_length + len(self.opening) :]

    def place_of(self, timestamp: int) -> int:
        return min(self.window.start + (timestamp - self._speech.time_zero) * SECOND // TICKS, self.window.end)

    def forced(self) -> list[int]:
        return self.opening[len(self.tokens) - self.prompt_length :]

    def sample(self, logits: Array) -> Token:
        if len(self.tokens) == self.prompt_length:
            self._listen(logits)
        if forced := self.forced():
            logits = np.full_like(logits, -np.inf)
            logits[forced[0]] = 0
            return super().sample(logits)
        token = super().sample(self._allowed(logits.copy()))
        self.logprobs.append(token.sample.logprob or 0.0)
        if token.sample.token >= self._speech.time_zero:
            self._latest_time = token.sample.token
        return token

    def _listen(self, logits: Array) -> None:
        speech = self._speech
        self.no_speech = math.exp(logits[speech.no_speech] - _log_sum(logits))
        if speech.languages:
            own = logits[list(speech.languages.values())]
            self.chances = dict(zip(speech.languages, np.exp(own - _log_sum(own)).tolist(), strict=True))
            self.language = self._instructions.language_for(self.chances)
            task = speech.translate if self._instructions.translates else speech.transcribe
            self.opening = [speech.languages[self.language], task]
        self.opening += [] if self.window.is_timed else [speech.no_timestamps]

    def _allowed(self, logits: Array) -> Array:
        """With times, each phrase lies between two of them, and they never go back."""
        speech, count = self._speech, len(self.logprobs)
        logits[speech.suppressed] = -np.inf
        if not count:
            logits[speech.suppressed_first] = -np.inf
        if not self.window.is_timed:
            return logits
        others, times = logits[: speech.time_zero], logits[speech.time_zero :]
        others[speech.no_timestamps] = -np.inf
        follows_time = count > 0 and self.tokens[-1] >= speech.time_zero
        if not count:
            others[:] = -np.inf
            if not len(self.window.sounds_within(0, self.window.start + SECOND)):  # or speech may follow music
                times[TICKS + 1 :] = -np.inf
        elif follows_time and (count == 1 or self.tokens[-2] >= speech.time_zero):  # a phrase has begun
            times[:] = -np.inf
            # Whisper leaves a late phrase for the next window, in case the edge cuts it. But that was cut with care.
            if len(self.window.sounds_within(self.place_of(self._latest_time), self.window.end)) > SECOND // 2:
                others[speech.end] = -np.inf
        elif follows_time:  # one has ended, and the next may begin at the same time
            others[: speech.end] = times[: self._latest_time - speech.time_zero] = -np.inf
        else:
            times[: self._latest_time - speech.time_zero + 1] = -np.inf
        # The chance of a time is spread over many tokens, none of which would win alone.
        if _log_sum(times) > others.max():
            others[:] = -np.inf
        return logits


def _log_sum(logits: Array) -> float:
    top = float(logits.max())
    return top + math.log(np.exp(logits - top).sum()) if math.isfinite(top) else top
