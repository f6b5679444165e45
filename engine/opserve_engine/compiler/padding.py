"""The `padding_mask` option."""

from collections.abc import Sequence

from ..ir import Value
from ..ops.elementwise import convert, only
from ..ops.layout import view_as


def skip_padding(results: Sequence[Value], mask: Value) -> list[Value]:
    def zeroed(value: Value) -> Value:
        return only(view_as(convert(mask, "bool"), mask.shape + (1,) * (value.rank - 2)), value)

    return [zeroed(value) if value.shape[:2] == mask.shape else value for value in results]
