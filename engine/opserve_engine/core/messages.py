"""The wording that the messages of errors share."""

import difflib
from bisect import bisect
from collections.abc import Iterable

_MOST_COMPARED, _NEIGHBOURS = 256, 8


def quoted(name: object) -> str:
    """A caller's text, cut short enough for a message."""
    text = str(name)
    return f'"{text}"' if len(text) <= 200 else f'"{text[:200]}..."'


def described(given: object) -> str:
    """A caller's value in JSON's words, as a message ends with it: "..., but is a list"."""
    match given:
        case None:
            return "null"
        case bool():
            return str(given).lower()
        case dict():
            return "an object"
        case list() | tuple():
            return "a list" if given else "an empty list"
        case bytes() | bytearray() | memoryview():
            return "binary data"
    return f"{given!r:.80}"


def similar(name: object, known: Iterable[str]) -> list[str]:
    """A few known names that are close to `name`, the closest first."""
    text, words = str(name)[:100], [word for word in known if len(word) <= 200]
    if len(words) > _MOST_COMPARED:  # Comparing is slow, and a misspelt name still starts or ends as it should.
        backwards = _neighbours(text[::-1], [word[::-1] for word in words])
        words = [*{*_neighbours(text, words), *(word[::-1] for word in backwards)}]
    return difflib.get_close_matches(text, words, n=5, cutoff=0.5)


def _neighbours(text: str, words: list[str]) -> list[str]:
    words = sorted(words)
    place = bisect(words, text)
    return words[max(0, place - _NEIGHBOURS) : place + _NEIGHBOURS]


def nearest(name: object, known: Iterable[str]) -> str:
    """A sentence that suggests the known name closest to `name`, if any is close."""
    matches = similar(name, known)
    return f" Did you mean {quoted(matches[0])}?" if matches else ""


def path(*parts: str | int | None) -> str:
    """`path("nodes", 3, "op")` is `nodes[3].op`."""
    steps = (f"[{part}]" if isinstance(part, int) else f".{part[:200]}" for part in parts if part not in (None, ""))
    return "".join(steps).removeprefix(".")
