"""A choice is one sequence as its caller sees it: text, log-probabilities and a reason to end, in OpenAI's forms."""

from typing import Any, ClassVar

from opserve_engine.generation import Sample

from ...scheduler.generation import Token
from .detokenizing import Detokenizer, Vocabulary

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # OpenAI's figure for a token that cannot come, as JSON has no infinity


class Choice:
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    starts_text: ClassVar[bool]

    def __init__(self, index: int, vocabulary: Vocabulary, stops: list[str], has_logprobs: bool) -> None:
        self.tokens = 0
        self.finish_reason: str | None = None
        self.last_token_time = 0.0
        self._index, self._vocabulary, self._has_logprobs = index, vocabulary, has_logprobs
        self._detokenizer = Detokenizer(vocabulary, stops, self.starts_text)
        # What has not yet been taken: pieces of text, and each sample with its offset in the text.
        self._pieces: list[str] = []
        self._samples: list[tuple[Sample, int]] = []

    def add(self, token: Token) -> None:
        self.tokens, self.last_token_time = self.tokens + 1, token.time
        if self._has_logprobs:
            self._samples.append((token.sample, self._detokenizer.length))
        if piece := self._detokenizer.add(token.sample.token, token.finish is not None):
            self._pieces.append(piece)
        self.finish_reason = "stop" if self._detokenizer.has_stopped else token.finish

    @property
    def has_news(self) -> bool:
        return bool(self._pieces or self._samples or self.finish_reason)

    def opening(self) -> list[Json]:
        """What a stream says of it before its first token."""
        return []

    def take(self, as_chunk: bool) -> Json:
        """All that has come since it was last taken."""
        choice = {
            "index": self._index,
            **self._text("".join(self._pieces), as_chunk),
            "logprobs": self._logprobs() if self._has_logprobs else None,
            "finish_reason": self.finish_reason,
        }
        self._pieces, self._samples = [], []
        return choice

    def _text(self, text: str, as_chunk: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self) -> Json:
        raise NotImplementedError


class CompletionChoice(Choice):
    id_prefix, whole_object, chunk_object, starts_text = "cmpl", "text_completion", "text_completion", False

    def _text(self, text: str, as_chunk: bool) -> Json:
        return {"text": text}

    def _logprobs(self) -> Json:
        name, samples = self._vocabulary.name, [sample for sample, _ in self._samples]
        return {
            "tokens": [name(sample.token) for sample in samples],
            "token_logprobs": [_finite(sample.logprob) for sample in samples],
            "top_logprobs": [self._by_name(sample) for sample in samples],
            "text_offset": [offset for _, offset in self._samples],
        }

    def _by_name(self, sample: Sample) -> dict[str, float]:
        """The chosen token is always listed. Of two tokens that are spelled alike, the likelier is."""
        by_name: dict[str, float] = {}
        for token, logprob in (*sample.top, (sample.token, sample.logprob)):
            by_name.setdefault(self._vocabulary.name(token), _finite(logprob))
        return by_name


class ChatChoice(Choice):
    id_prefix, whole_object, chunk_object, starts_text = "chatcmpl", "chat.completion", "chat.completion.chunk", True

    def opening(self) -> list[Json]:
        """The role comes alone, since OpenAI's client would count a log-probability beside it twice."""
        return [self.take(as_chunk=True) | {"delta": {"role": "assistant", "content": ""}}]

    def _text(self, text: str, as_chunk: bool) -> Json:
        return {"delta": {"content": text}} if as_chunk else {"message": {"role": "assistant", "content": text}}

    def _logprobs(self) -> Json:
        content = [
            self._entry(sample.token, sample.logprob) | {"top_logprobs": [self._entry(*top) for top in sample.top]}
            for sample, _ in self._samples
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float | None) -> Json:
        vocabulary = self._vocabulary
        return {"token": vocabulary.name(token), "logprob": _finite(logprob), "bytes": list(vocabulary[token])}


def _finite(logprob: float | None) -> float:
    assert logprob is not None
    return max(_LEAST_LOGPROB, logprob)
