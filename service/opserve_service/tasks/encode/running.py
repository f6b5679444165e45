"""The steps that the encoders' tasks share: read the texts, run their windows, and join each text's results."""

from collections.abc import Callable
from itertools import islice
from typing import TypeAlias, TypeVar

from opserve.context import checked
from opserve.wire import Array

from ...scheduler import RequestContext, Steps
from ..model import TextModel
from .batches import run_rows
from .reading import Reader, Window

T = TypeVar("T")
Join: TypeAlias = Callable[[list[Window], list[Array]], T]
"""From a text's windows and their outputs to its result. It is called for the texts in their order."""

_LIGHT_OBJECTS = 512  # under a millisecond to make
_BYTES_AN_OBJECT = 512


async def read(context: RequestContext, reader: Reader, reading: Steps[T]) -> T:
    with context.timings.preparing():
        found = await context.offload_steps(reading, may_block=reader.has_template)
    context.timings.input_tokens = reader.tokens
    return found


async def run_windows(
    context: RequestContext,
    model: TextModel,
    windows: list[list[Window]],
    device: str | None,
    join: Join[T],
    objects: int = 0,
    *,
    output: str | None = None,
    keep: Callable[[Array], Array] | None = None,
    is_slow: bool = False,
) -> list[T]:
    """Each text's result. In all they take the memory of so many `objects`, and as long to make unless it `is_slow`.

    `output` and `keep` are as `run_rows` takes them.
    """
    rows = [window.row for each in windows for window in each]
    outputs = iter(await run_rows(context, model, rows, device, output, keep))

    def join_all() -> list[T]:
        return [join(each, list(islice(outputs, len(each)))) for each in checked(windows)]

    if objects + len(rows) <= _LIGHT_OBJECTS and not is_slow:
        return join_all()
    context.reserve(_BYTES_AN_OBJECT * objects)
    return await context.offload(join_all)
