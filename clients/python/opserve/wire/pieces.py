"""What the two formats share to read a large body a piece at a time.

The libraries' parsers hold the GIL and make a Python object of every number. Given one piece at a time, they let
other threads run, and each run of numbers becomes an array before the next is parsed.
"""

import gc
import secrets
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TypeAlias

from ..context import checked, checkpoint, current_context
from ..errors import TooLarge, Unreadable
from .numbers import BadTensor, LongList, to_array
from .values import Array

Buffer: TypeAlias = bytes | bytearray | memoryview

PIECE = 1 << 17  # About a millisecond of parsing.
MAX_NESTING = 32
MAX_VALUES = 1 << 23  # Outside long lists of numbers. A graph of 50,000 nodes has about an eighth of it.
STEP_COST = 32  # What a value counts for when a reader has to step over it in Python.
_OBJECT_BYTES = 64  # About a short string and its place in a list. A list or a dict takes twice that.

# Stands in for a large array while the rest of a document is written. It is never sent, so no document holds it.
MARK = secrets.token_hex(15)


def too_deep(nesting: int) -> Unreadable:
    return Unreadable(f"the body is nested more than {nesting} levels deep")


def check_nesting(value: Any, nesting: int) -> Any:
    level = [value]
    for _ in range(nesting + 1):
        level = gc.get_referents(*level)  # The items of every list and dict, in one C call.
        if not level:
            return value
    raise too_deep(nesting)


class PieceReader:
    """A position in a body, and the count of Python objects that the body has cost so far."""

    limit = MAX_VALUES

    def __init__(self, body: Buffer, nesting: int) -> None:
        self.body = memoryview(body)
        self.at = 0
        self.nesting = nesting
        self._values = 0

    def count(self, values: int, objects: int | None = None) -> None:
        """Unless told of `objects`, it takes the values to have been stepped over."""
        checkpoint()
        current_context().reserve(_OBJECT_BYTES * (values // STEP_COST if objects is None else objects))
        self._values += values
        if self._values > self.limit:
            raise TooLarge("the body has too many separate values; send large tensors as binary data or base64")

    def keep(self, items: Any, depth: int) -> Any:
        """Account for parsed items that lie `depth` levels down."""
        level = gc.get_referents(items)
        while level:
            if depth > self.nesting:
                raise too_deep(self.nesting)
            kinds = list(map(type, level))
            containers = kinds.count(list) + kinds.count(dict)
            self.count(len(level) + 3 * containers, len(level) + containers)
            level, depth = gc.get_referents(*level), depth + 1
        return items

    def gather(self, runs: Iterable[tuple[list[Any], bool]], start: int, depth: int) -> list[Any] | LongList:
        """Join the runs of a list that began at `start`. Each comes with whether it was parsed as one piece."""
        kept: list[Array | list[Any]] = []
        long = False
        for run, parsed in checked(runs):
            if parsed and self.at - start > PIECE // 2:
                with suppress(BadTensor):  # Left as a list, it fails again where the tensor's name is known.
                    kept.append(to_array(run))
                    long = True
                    continue
            kept.append(self.keep(run, depth) if parsed else run)
            long = long or type(run[0]) is LongList
        return LongList(kept) if long else [item for run in checked(kept) for item in run]
