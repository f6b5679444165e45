"""Writes a transcript in the format that was asked for: each segment as a stream's event, and then the whole."""

import math

from ....tasks import Vocabulary
from ....tasks.audio import LANGUAGE_NAMES
from ....tasks.generate import Json
from ....tasks.transcribe import Finished, Segment
from ..generation_replies import finite
from .schemas import TranscriptionCall, TranscriptSegment
from .subtitles import VTT_HEAD, srt_cue, vtt_cue

_SEGMENT_FIELDS = [name for name in TranscriptSegment.model_fields if name != "id"]


class Writer:
    def __init__(self, call: TranscriptionCall, translate: bool, vocabulary: Vocabulary) -> None:
        self._call, self._translate, self._vocabulary = call, translate, vocabulary
        self._format, self._is_verbose = call.response_format, call.response_format == "verbose_json"
        self._texts: list[str] = []
        self._held = VTT_HEAD if self._format == "vtt" else ""
        """What goes before the next text, if one comes: the deltas must join to exactly the whole."""
        self._lists: dict[str, list[Json]] = {name: [] for name in self._list_names()}

    def _list_names(self) -> list[str]:
        wanted = {"segments": self._is_verbose, "words": self._call.has_words, "logprobs": self._call.include}
        return [name for name, is_wanted in wanted.items() if is_wanted]

    def add(self, segment: Segment) -> Json:
        """Returns the event for a segment that has text."""
        number = len(self._texts)
        if self._format in ("srt", "vtt"):
            delta = self._held + (srt_cue(number + 1, segment) if self._format == "srt" else vtt_cue(segment))
            self._held = ""
        else:
            text = self._held + segment.text if number else segment.text.lstrip()
            delta = text.rstrip()
            self._held = text[len(delta) :]
        self._texts.append(delta)
        added = {name: self._entries(name, number, segment) for name in self._lists}
        for name, entries in added.items():
            self._lists[name] += entries
        return {"type": "transcript.text.delta", "delta": delta, **added}

    def _entries(self, name: str, number: int, segment: Segment) -> list[Json]:
        if name == "segments":
            return [{"id": number} | {field: getattr(segment, field) for field in _SEGMENT_FIELDS}]
        if name == "words":
            return [word._asdict() | {"word": word.word.strip()} for word in segment.words]
        return [
            {"token": self._vocabulary.name(token), "bytes": list(self._vocabulary[token]), "logprob": finite(logprob)}
            for token, logprob in zip(segment.tokens, segment.logprobs, strict=True)
        ]

    @property
    def text(self) -> str:
        return "".join(self._texts) or self._held

    def whole(self, finished: Finished) -> Json:
        reply: Json = {"text": self.text, "languages": [{"code": finished.language}] if self._texts else []}
        if self._is_verbose:
            code = "en" if self._translate else finished.language
            task = "translate" if self._translate else "transcribe"
            reply |= {"task": task, "language": LANGUAGE_NAMES.get(code, code), "duration": finished.duration}
        return reply | self._lists | {"usage": {"type": "duration", "seconds": math.ceil(finished.duration)}}

    def last_events(self, finished: Finished) -> list[Json]:
        tokens = {"input_tokens": finished.input_tokens, "output_tokens": finished.output_tokens}
        usage = {"type": "tokens", **tokens, "total_tokens": sum(tokens.values())}
        done = {"type": "transcript.text.done", **self.whole(finished), "usage": usage}
        return [done] if self._texts else [{"type": "transcript.text.delta", "delta": self.text}, done]
