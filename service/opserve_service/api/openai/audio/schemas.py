"""The fields of a transcription's form, and its replies."""

from collections.abc import Hashable
from typing import Annotated, Any, ClassVar, Literal, Self, get_origin

from pydantic import BaseModel, ConfigDict, Field

from opserve.errors import Invalid
from opserve_engine import validate

from ....tasks.audio import language_code
from ....tasks.transcribe import TranscriptionRequest
from ...form import FILE
from ..bodies import OpenAIBody

Language = Annotated[str, Field(max_length=40)]


class TranscriptionCall(OpenAIBody):
    """A list is a field that is repeated, with or without `[]` after its name."""

    model_config = ConfigDict(strict=False)  # every value of a form is a text

    unsupported: ClassVar = {"chunking_strategy": ("auto",), "known_speaker_names": (), "known_speaker_references": ()}

    file: bytes = Field(json_schema_extra={"format": "binary"})
    """WAV, MP3, M4A, MP4, WebM, Ogg, FLAC or the like. Its name and type do not matter."""
    language: Language | None = None
    """The language that is spoken, such as `en`, `en-US` or `english`. By default it is detected."""
    languages: list[Language] = Field(default=[], max_length=1)
    """The same, as a list of one."""
    prompt: str = ""
    """Text that the speech could follow on from. It sets the style, and the spelling of names."""
    keywords: list[str] = Field(default=[])
    """Words to expect, which are added to the prompt."""
    temperature: float = Field(0, ge=0, le=1)
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    timestamp_granularities: list[Literal["segment", "word"]] = Field(default=[])
    """With `word`, `verbose_json` has `words` as well as `segments`."""
    include: list[Literal["logprobs"]] = Field(default=[])
    stream: bool = False

    @classmethod
    def from_form(cls, fields: list[tuple[str, str]]) -> Self:
        """An empty field counts as left out, and the last of a repeated one counts."""
        given: dict[str, Any] = {FILE: b""}
        for written, value in fields:
            name = written.partition("[")[0]
            if value and name in cls.model_fields and get_origin(cls.model_fields[name].annotation) is list:
                given.setdefault(name, []).append(value)
            elif value:
                given[name] = value
        call = validate(cls, given)
        if call.language and call.languages:
            raise Invalid("give language or languages, but not both", "languages")
        if call.has_words and call.response_format != "verbose_json":
            raise Invalid("the times of words need the response_format verbose_json", "timestamp_granularities")
        if call.include and not (call.stream or call.response_format.endswith("json")):
            raise Invalid("logprobs need the response_format json or verbose_json, or a stream", "include")
        return call

    @property
    def has_words(self) -> bool:
        return "word" in self.timestamp_granularities

    def as_request(self, translate: bool, caller: Hashable) -> TranscriptionRequest:
        language = self.language or next(iter(self.languages), "auto")
        return TranscriptionRequest(
            language=None if language.lower() == "auto" else language_code(language),
            translate=translate,
            prompt=" ".join(filter(None, [self.prompt, ", ".join(self.keywords)])),
            temperature=self.temperature,
            timestamps=self.response_format not in ("json", "text"),
            words=self.has_words,
            caller=caller,
        )


class TranscriptWord(BaseModel):
    word: str
    start: float
    end: float


class TranscriptSegment(BaseModel):
    """The fields from `temperature` on are those of its whole window."""

    id: int
    seek: int = Field(description="Where its window starts, in hundredths of a second.")
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class TranscriptLogprob(BaseModel):
    token: str
    bytes: list[int]
    logprob: float


class SpokenLanguage(BaseModel):
    code: str


class DurationUsage(BaseModel):
    type: Literal["duration"]
    seconds: int


class Transcript(BaseModel):
    """For `json`. The fields from `task` on are for `verbose_json`. The other formats are plain text."""

    text: str
    languages: list[SpokenLanguage]
    usage: DurationUsage
    logprobs: list[TranscriptLogprob] | None = None
    task: Literal["transcribe", "translate"] | None = None
    language: str | None = Field(None, description="That of the text, by its name.")
    duration: float | None = None
    segments: list[TranscriptSegment] | None = None
    words: list[TranscriptWord] | None = None
