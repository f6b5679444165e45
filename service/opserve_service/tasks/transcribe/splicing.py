"""Makes one text of the words of two windows that follow each other."""

import re
from difflib import SequenceMatcher

from .transcript import TimedWord, Transcript
from .windows import SECOND

_NOT_LETTERS = re.compile(r"\W+")
_TIMING_ERROR = 3 * SECOND // 2  # of a word whose time is only estimated from its place in a phrase


def splice(first: Transcript, second: Transcript) -> None:
    """Leaves what both have heard in only one, and no word of the first after one of the second."""
    if second.start < first.end:
        kept, dropped = _meeting(first, second)
        rest = second.words[dropped:]
        # A phrase that the meeting cuts stays one phrase.
        ending = [word for word in rest if kept and dropped and word.phrase == second.words[dropped - 1].phrase]
        for word in ending:
            word.phrase = first.words[kept - 1].phrase
        first.words[kept:], second.words[:] = ending, rest[len(ending) :]
        second.start = first.end
    words = first.words + second.words[:1]
    for word, following in zip(words[-2::-1], words[::-1], strict=False):
        word.start, word.end = min(word.start, following.start), min(word.end, following.start)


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
