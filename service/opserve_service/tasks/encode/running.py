"""The steps that the encoders' tasks share: read the texts, run their windows, and join each text's results."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import TypeAlias, TypeVar

from opserve.context import checked
from opserve.errors import Invalid
from opserve.wire import Array

from ...scheduler import RequestContext, Steps
from ..images import FORM, Image
from ..model import TextModel
from .batches import run_rows
from .reading import Reader, Window

S = TypeVar("S")
T = TypeVar("T")
Join: TypeAlias = Callable[[list[Window], list[Array]], T]
"""From a text's windows and their outputs to its result. It is called for the texts in their order."""

_LIGHT_OBJECTS = 512  # under a millisecond to make
_BYTES_AN_OBJECT = 512


def sort_inputs(model: TextModel, inputs: Sequence[str | Image]) -> tuple[list[int], list[str], list[Image]]:
    """The places of the texts, the texts and the images. The model must take each kind that is there."""
    places = [index for index, item in enumerate(inputs) if isinstance(item, str)]
    images = [item for item in inputs if isinstance(item, Image)]
    if images and not model.text.image:
        raise Invalid(f'{images[0].where} is an image, but "{model.name}" takes only text', images[0].where)
    if places and not model.own_tokenizer:
        where, advice = f"input[{places[0]}]", f"Send {FORM}, or give the SDK a pathlib.Path or a Pillow image"
        raise Invalid(f'{where} is a text, but "{model.name}" takes only images. {advice}', where)
    texts = [item for item in inputs if isinstance(item, str)]
    for place, text in zip(places, texts, strict=True) if model.text.image else ():
        if text.startswith("data:image/"):
            raise Invalid(f"input[{place}] would be read as a text. Send an image as {FORM}", f"input[{place}]")
    return places, texts, images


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

    def joined(own: list[Window]) -> T:
        return join(own, list(islice(outputs, len(own))))

    return await for_each(context, windows, joined, objects, is_slow or objects + len(rows) > _LIGHT_OBJECTS)


async def for_each(
    context: RequestContext, items: Sequence[S], make: Callable[[S], T], objects: int, is_slow: bool = False
) -> list[T]:
    """What is made of each, on a thread unless that is quick. `objects` are as `run_windows` takes them."""

    def make_all() -> list[T]:
        return list(map(make, checked(items)))

    if objects <= _LIGHT_OBJECTS and not is_slow:
        return make_all()
    context.reserve(_BYTES_AN_OBJECT * objects)
    return await context.offload(make_all)
