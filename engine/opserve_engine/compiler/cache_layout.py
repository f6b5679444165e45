"""What a decoder's layers keep from one step to the next, and where it lies in the pages of their caches."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

from ..core.ir import Value
from ..core.sizes import Atom, Size

PAGE_TOKENS = 16
# A row of CHUNKS has a chunk's first token in the step, its count of tokens, its first position, and where its block
# table starts in PAGES. Each kind of layer has a CACHE and PAGES of its own.
CACHE, CHUNKS, PAGES = "kv cache", "chunks", "block tables"
# In the block table of a kind that goes on from one page: a page that is passed over.
NOT_KEPT = -1

# A page has its tokens' keys and values, or the recurrent states after its last token, or the notes on its tokens with
# which recurrent layers go on from the states before it. Or it has all the keys and values of the sequence's source,
# which an encoder writes once; that page is the first of its block table.
Keeps: TypeAlias = Literal["keys", "states", "notes", "source"]


@dataclass(frozen=True)
class LayerKind:
    """The layers that keep the same thing for equally long, and so share a cache and a block table."""

    keeps: Keeps
    window: int | None  # of keys: for how many tokens before the next one they are kept, if not for all
    page_bytes: int
    cache_feed: str
    pages_feed: str

    @property
    def is_recurrent(self) -> bool:
        return self.keeps in ("states", "notes")

    @property
    def is_one_page(self) -> bool:
        """Whether a sequence goes on from one page alone, however long it is."""
        return self.keeps != "keys"

    def first_page(self, position: int) -> int:
        """Of those that the tokens from `position` on need. For the states that a sequence starts with it is -1."""
        if self.is_recurrent:
            return position // PAGE_TOKENS - (self.keeps == "states")
        return 0 if self.window is None else max(0, position - self.window) // PAGE_TOKENS

    def is_read_at(self, position: int) -> bool:
        """Whether anything from before `position` is in its first page."""
        return self.keeps == "source" or 0 <= self.first_page(position) * PAGE_TOKENS < position


class Need(NamedTuple):
    """What one layer keeps in a page."""

    keeps: Keeps
    nbytes: int
    window: int | None = None


class Place(NamedTuple):
    kind: int
    offset: int
    nbytes: int


class CacheLayout:
    """Every layer must be added before `kinds` or `feeds` is read."""

    def __init__(self) -> None:
        self._page_bytes = Counter[tuple[Keeps, int | None]]()

    def add(self, need: Need) -> Place:
        key = need.keeps, need.window
        offset = self._page_bytes[key]
        self._page_bytes[key] += need.nbytes
        return Place(list(self._page_bytes).index(key), offset, need.nbytes)

    @cached_property
    def kinds(self) -> tuple[LayerKind, ...]:
        return tuple(
            LayerKind(*key, nbytes, f"{CACHE} {index}", f"{PAGES} {index}")
            for index, (key, nbytes) in enumerate(self._page_bytes.items())
        )

    @cached_property
    def feeds(self) -> list[tuple[Value, Value]]:
        """Each kind's cache and block tables."""
        return [
            (
                Value("uint8", (Size.of(Atom(kind.cache_feed)), kind.page_bytes), name=kind.cache_feed),
                Value("int64", (Size.of(Atom(PAGES)),), name=kind.pages_feed),
            )
            for kind in self.kinds
        ]
