"""A window's tokens as phrases of timed words, and whether they are to be believed."""

import codecs
import re
import zlib
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from statistics import fmean

from opserve.wire import Array

from .sequence import WindowSequence
from .tokens import SpeechTokens
from .windows import SECOND, Window

# Scripts without spaces, in which each token counts as a word: Thai, Lao, Tibetan, Burmese, Khmer, kana and Han.
_STARTS_WORD = re.compile(r"\s|[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]").match
_REPEATED = re.compile(r"(.+?)\1{2,}", re.DOTALL)
# Whisper's own signs of a text that was made up for silence, and of one that loops.
_NO_SPEECH, _UNSURE_LOGPROB, _LOOPING_RATIO = 0.6, -1.0, 2.4
# They miss the "Thank you." that it is sure of. But in clicks, tones and noise it hears no language clearly.
_CLEAR_LANGUAGE, _FAINT_LANGUAGE, _NONSENSE_LOGPROB = 0.7, 0.35, -1.8
# In bytes of text for each second of sound: nobody speaks as slowly as the first.
_SPARSE, _SLOW_PACE, _USUAL_PACE = 4, 8, 14
_SENTENCE = 40  # bytes, which is more than it makes up at a speaker's pace


@dataclass
class TimedWord:
    phrase: int
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    spoken: int = 0
    """How many of its tokens come before any punctuation at its end."""
    start: int = 0  # in frames of the recording
    end: int = 0


class Transcript:
    """Of one window, whose sequence has finished."""

    def __init__(self, sequence: WindowSequence, speech: SpeechTokens) -> None:
        self.sequence, self.window, self._speech = sequence, sequence.window, speech
        self.is_cut_off = sequence.said[-1:] != [speech.end]
        self.avg_logprob = fmean(sequence.logprobs or [0])
        self.start, self.end = self.window.start, self.window.end
        """The part for which it is believed."""
        likeliest = max(sequence.chances.values(), default=1)
        self._language_chance = likeliest if likeliest > _CLEAR_LANGUAGE else sequence.chances[sequence.language]

    @property
    def begins(self) -> int:
        """Where its first timestamp says that the text does."""
        return self.sequence.place_of(self.sequence.said[0])

    @property
    def is_doubtful(self) -> bool:
        return self.avg_logprob < _UNSURE_LOGPROB or self._language_chance < _CLEAR_LANGUAGE

    @property
    def is_made_up(self) -> bool:
        is_fluent = _size(self.words) > _SENTENCE and not _is_slower(self.words, self.window.sounds, _SLOW_PACE)
        if is_fluent and self.avg_logprob > _UNSURE_LOGPROB and not self.loops:
            return False
        is_faint = self._language_chance < _FAINT_LANGUAGE or self.avg_logprob < _UNSURE_LOGPROB
        return (
            (self.sequence.no_speech > _NO_SPEECH and self.is_doubtful)
            or (is_faint and _is_slower(self.words, self.window.sounds, _SPARSE))
            or (self.avg_logprob < _NONSENSE_LOGPROB and self._language_chance < _CLEAR_LANGUAGE)
            or not any(letter.isalnum() for word in self.words for letter in word.text)
        )

    @property
    def may_skip(self) -> bool:
        """Whether it has so few words for its sound that only their times would show if some are left out."""
        return not self.window.is_timed and _is_slower(self.words, self.window.sounds, _SLOW_PACE)

    @property
    def loops(self) -> bool:
        """Without times, only the limit of tokens ends a loop."""
        repeats = self.compression_ratio > _LOOPING_RATIO and self.end_of_first_lap is not None
        return self.is_cut_off or (self.window.is_timed and repeats)

    @cached_property
    def compression_ratio(self) -> float:
        text = b"".join(map(self._speech.spelling, self.sequence.said))
        return len(text) / len(zlib.compress(text))

    @cached_property
    def words(self) -> list[TimedWord]:
        speech, window, sequence = self._speech, self.window, self.sequence
        said = sequence.said[: self.end_of_first_lap] if self.is_cut_off else sequence.said
        words: list[TimedWord] = []
        start, phrase = window.start, list[tuple[int, float]]()
        for token, logprob in zip(said, sequence.logprobs, strict=False):
            if token < speech.end:
                phrase.append((token, logprob))
            elif token >= speech.time_zero and window.is_timed:
                time = max(start, window.pause_near(sequence.place_of(token)))
                words += _timed(self._split(phrase, len(words)), window, start, time)
                start, phrase = time, []
        return words + _timed(self._split(phrase, len(words)), window, start, window.end)

    def phrases(self) -> list[list[TimedWord]]:
        return [list(words) for _, words in groupby(self.words, lambda word: word.phrase)]

    @cached_property
    def end_of_first_lap(self) -> int | None:
        """Among the tokens, if most of the text is the same words again and again."""
        places = [at for at, token in enumerate(self.sequence.said) if token < self._speech.end]
        laps = _REPEATED.finditer("".join(chr(self.sequence.said[at]) for at in places))
        longest = max(laps, key=lambda lap: len(lap[0]), default=None)
        return places[longest.end(1)] if longest and 2 * len(longest[0]) > len(places) else None

    def _split(self, phrase: list[tuple[int, float]], number: int) -> list[TimedWord]:
        """A word ends only after a whole character."""
        words: list[TimedWord] = []
        utf8, pending = codecs.getincrementaldecoder("utf-8")("replace"), list[tuple[int, float]]()
        for at, (token, logprob) in enumerate(phrase, 1):
            pending.append((token, logprob))
            spelled = b"".join(self._speech.spelling(each) for each, _ in pending)
            utf8.reset()
            text = utf8.decode(spelled, final=at == len(phrase))
            if utf8.getstate()[0]:
                continue
            if not words or (_STARTS_WORD(text) and words[-1].text.strip()):
                words.append(TimedWord(number))
            words[-1].text += text
            words[-1].tokens += [each for each, _ in pending]
            words[-1].logprobs += [each for _, each in pending]
            if any(map(str.isalnum, text)):
                words[-1].spoken = len(words[-1].tokens)
            pending = []
        return words


def _size(words: list[TimedWord]) -> int:
    return sum(len(word.text.encode()) for word in words)


def _is_slower(words: list[TimedWord], sounds: Array, pace: float) -> bool:
    return _size(words) + _USUAL_PACE < pace * len(sounds) / SECOND


def _timed(words: list[TimedWord], window: Window, start: int, end: int) -> list[TimedWord]:
    """Spreads a phrase over the sounds between its timestamps. With none near it, it was made up."""
    sounds, size = window.sounds_within(start, end), max(_size(words), 1)
    if not len(sounds) and not len(window.sounds_within(start - SECOND, end + SECOND)):
        return []
    if _is_slower(words, sounds, _SPARSE):  # it runs on over music, or over speech that is left out
        usual = size * SECOND // _USUAL_PACE
        sounds = sounds[-usual:] if start < window.start + SECOND < end < window.end - SECOND else sounds[:usual]
    places, before = sounds if len(sounds) else [start, end], 0
    for word in words:
        word.start = int(places[(len(places) - 1) * before // size])
        before += _size([word])
        word.end = int(places[(len(places) - 1) * before // size])
    return words
