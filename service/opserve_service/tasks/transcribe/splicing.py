"""Makes one text of the words of windows that follow or overlap each other."""

import re
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import pairwise

from .transcript import TimedWord, Transcript
from .windows import SECOND

_NOT_LETTERS = re.compile(r"\W+")
_TIMING_ERROR = 3 * SECOND // 2  # of a word whose time is only estimated from its place in a phrase


def splice_until(place: int, transcripts: list[Transcript]) -> tuple[list[Transcript], list[Transcript]]:
    """Those that are whole, in their order, and those that must wait for a window that may start at `place`."""
    ordered: list[Transcript] = []
    for transcript in sorted(transcripts, key=lambda each: (each.start, each.end)):
        # A part that was heard again may lie within a neighbouring window, whose text it would cut short.
        if not ordered or transcript.end > ordered[-1].end:
            ordered.append(transcript)
    whole = sum(transcript.end <= place for transcript in ordered)
    for first, second in pairwise(ordered[: whole + 1]):
        splice(first, second)
    return ordered[:whole], ordered[whole:]


def splice(first: Transcript, second: Transcript) -> None:
    """Leaves what both have heard in only one, and no word of the first after one of the second."""
    kept, dropped = _meeting(first, second) if second.start < first.end else (len(first.words), 0)
    is_mid_phrase = 0 < dropped < len(second.words) and second.words[dropped - 1].phrase == second.words[dropped].phrase
    del first.words[kept:], second.words[:dropped]
    words = first.words + second.words[:1]
    for word, following in zip(words[-2::-1], words[::-1], strict=False):
        word.start, word.end = min(word.start, following.start), min(word.end, following.start)
    # A phrase that one meeting cuts stays whole. It goes to the second, where the next window will look for its words.
    begun = [word for word in first.words if word.phrase == first.words[-1].phrase]
    if is_mid_phrase and begun and begun[0].start >= first.start:
        del first.words[-len(begun) :]
        second.words[:0] = [replace(word, phrase=second.words[0].phrase) for word in begun]


def _meeting(first: Transcript, second: Transcript) -> tuple[int, int]:
    """How many words each has before it. That is the middle of the longest run that they agree on, since each may
    garble the word that its edge cuts. With no such run, the times decide."""
    head = sum(word.end < second.start - _TIMING_ERROR for word in first.words)
    late = first.words[head:]
    early = second.words[: max(len(late), sum(word.start <= first.end + _TIMING_ERROR for word in second.words))]
    match = SequenceMatcher(None, _letters(late), _letters(early), autojunk=False).find_longest_match()
    if match.size > 1:
        return head + match.a + match.size // 2, match.b + match.size // 2
    twice_middle = second.start + first.end
    kept, dropped = (sum(word.start + word.end <= twice_middle for word in each.words) for each in (first, second))
    return kept, dropped


def _letters(words: list[TimedWord]) -> list[str]:
    return [_NOT_LETTERS.sub("", word.text.casefold()) or word.text for word in words]
