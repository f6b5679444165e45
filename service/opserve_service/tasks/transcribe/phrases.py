"""A window's tokens as phrases of timed words, and those of overlapping windows as one text."""

import codecs
import re
import zlib
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import cached_property
from itertools import groupby
from statistics import fmean

from .sequence import WindowSequence
from .tokens import SpeechTokens
from .windows import SECOND, Window

# Scripts without spaces, in which each token counts as a word: Thai, Lao, Tibetan, Burmese, Khmer, kana and Han.
_STARTS_WORD = re.compile(r"\s|[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]").match
_NOT_LETTERS = re.compile(r"\W+")
_REPEATED = re.compile(r"(.+?)\1{2,}", re.DOTALL)
# Whisper's own signs of a text that was made up for silence, and of one that loops.
_NO_SPEECH, _UNSURE_LOGPROB, _LOOPING_RATIO = 0.6, -1.0, 2.4
# They miss the "Thank you." that it is sure of. But in clicks, tones and noise it hears no language clearly.
_CLEAR_LANGUAGE, _NONSENSE_LOGPROB = 0.7, -1.8
_TIMING_ERROR = 3 * SECOND // 2  # of a word whose time is only estimated from its place in a phrase


@dataclass
class TimedWord:
    phrase: int
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    start: float = 0  # in frames of the recording
    end: float = 0

    @property
    def letters(self) -> str:
        return _NOT_LETTERS.sub("", self.text.casefold()) or self.text


class Transcript:
    """Of one window, whose sequence has finished."""

    def __init__(self, sequence: WindowSequence, speech: SpeechTokens) -> None:
        self.sequence, self.window, self._speech = sequence, sequence.window, speech
        self.is_cut_off = sequence.said[-1:] != [speech.end]
        self.avg_logprob = fmean(sequence.logprobs or [0])
        self.end = self.window.end
        """Up to where it is to be believed."""

    @property
    def is_doubtful(self) -> bool:
        return self.avg_logprob < _UNSURE_LOGPROB or max(self.sequence.chances.values(), default=1) < _CLEAR_LANGUAGE

    @property
    def is_made_up(self) -> bool:
        return (self.sequence.no_speech > _NO_SPEECH and self.is_doubtful) or self.avg_logprob < _NONSENSE_LOGPROB

    @property
    def loops(self) -> bool:
        """Without times, only the limit of tokens ends a loop."""
        repeats = self.compression_ratio > _LOOPING_RATIO and self.end_of_first_lap is not None
        return self.is_cut_off or (self.sequence.has_times and repeats)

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
            elif token >= speech.time_zero and sequence.has_times:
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
            pending = []
        return words


def _timed(words: list[TimedWord], window: Window, start: int, end: int) -> list[TimedWord]:
    """Spreads a phrase over the sounds between its timestamps. With none near it, it was made up."""
    sounds, letters = window.sounds_within(start, end), sum(len(word.text) for word in words)
    if not len(sounds) and not len(window.sounds_within(start - SECOND, end + SECOND)):
        return []
    places, before = sounds if len(sounds) else [start, end], 0
    for word in words:
        word.start = int(places[(len(places) - 1) * before // max(letters, 1)])
        before += len(word.text)
        word.end = int(places[(len(places) - 1) * before // max(letters, 1)])
    return words


def splice(first: Transcript, second: Transcript) -> None:
    """Leaves what both windows have heard in only one. They meet in the middle of the longest run of words that they
    agree on, since each may garble the word that its edge cuts. With no such run, the times decide."""
    if (start := second.window.start) >= first.end:
        return
    head = sum(word.end < start - _TIMING_ERROR for word in first.words)
    late = [word.letters for word in first.words[head:]]
    early = [word.letters for word in second.words if word.start <= first.end + _TIMING_ERROR]
    match = SequenceMatcher(None, late, early, autojunk=False).find_longest_match()
    if match.size > 1:
        kept, dropped = head + match.a + match.size // 2, match.b + match.size // 2
    else:
        middle = (start + first.end) // 2 if second.words else first.end
        kept, dropped = (sum(word.start + word.end <= 2 * middle for word in each.words) for each in (first, second))
    del first.words[kept:], second.words[:dropped]
    if first.words and second.words and (last := first.words[-1]).end > (following := second.words[0]).start:
        meeting = max(last.start, min(following.end, (last.end + following.start) / 2))
        last.end = meeting
        for word in second.words:
            word.start, word.end = max(word.start, meeting), max(word.end, meeting)
