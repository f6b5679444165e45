"""How long a model's step takes for some count of tokens, as learnt from its steps so far."""

from collections.abc import Callable

# Guesses for a byte of weights, which a few steps correct.
_READING_SECONDS, _TOKEN_SECONDS = 2.5e-11, 2e-12
_LEAST_SECONDS = 2e-4
_SHARPNESS = 4
_LEARNING_RATE = 0.25
_MOST_SURPRISE = 1.5  # a step that is further off has probably waited for a core


class StepTimes:
    """A roofline with a round corner: a step waits for its weights, or else for the arithmetic of its tokens."""

    def __init__(self, bytes_read: Callable[[int], int]) -> None:
        """`bytes_read` are those of the weights that so many tokens need. A mixture's tokens each need some more."""
        self._bytes_read, self._slowness, self._a_token = bytes_read, 1.0, _TOKEN_SECONDS * bytes_read(1)

    def __call__(self, tokens: int) -> float:
        return float((self._reading(tokens) ** _SHARPNESS + (self._a_token * tokens) ** _SHARPNESS) ** (1 / _SHARPNESS))

    def note(self, tokens: int, seconds: float) -> None:
        """Each bound is corrected as far as it accounts for the step."""
        expected = self(tokens)
        correction = min(max(seconds / expected, 1 / _MOST_SURPRISE), _MOST_SURPRISE) ** _LEARNING_RATE
        share = (self._reading(tokens) / expected) ** _SHARPNESS
        self._slowness *= correction**share
        self._a_token *= correction ** (1 - share)

    def _reading(self, tokens: int) -> float:
        return self._slowness * (_LEAST_SECONDS + _READING_SECONDS * self._bytes_read(tokens))
