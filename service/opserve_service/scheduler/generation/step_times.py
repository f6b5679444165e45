"""How long a model's step takes for some count of tokens, as learnt from its steps so far."""

# Guesses for a byte of weights, which a few steps correct.
_READING_SECONDS, _TOKEN_SECONDS = 2.5e-11, 2e-12
_LEAST_SECONDS = 2e-4
_SHARPNESS = 4
_LEARNING_RATE = 0.25
_MOST_SURPRISE = 1.5  # a step that is further off has probably waited for a core


class StepTimes:
    """A roofline with a round corner: a step waits for its weights, or else for the arithmetic of its tokens."""

    def __init__(self, weight_bytes: int) -> None:
        self._reading, self._a_token = _LEAST_SECONDS + _READING_SECONDS * weight_bytes, _TOKEN_SECONDS * weight_bytes

    def __call__(self, tokens: int) -> float:
        return float((self._reading**_SHARPNESS + (self._a_token * tokens) ** _SHARPNESS) ** (1 / _SHARPNESS))

    def note(self, tokens: int, seconds: float) -> None:
        """Each bound is corrected as far as it accounts for the step."""
        expected = self(tokens)
        correction = min(max(seconds / expected, 1 / _MOST_SURPRISE), _MOST_SURPRISE) ** _LEARNING_RATE
        share = (self._reading / expected) ** _SHARPNESS
        self._reading *= correction**share
        self._a_token *= correction ** (1 - share)
