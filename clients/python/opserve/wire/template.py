"""A msgpack body with holes where its inputs' data lies. Another body that fits it needs no parsing."""

from operator import itemgetter
from typing import Any, Self

import numpy as np

from .msgpack_body import outline
from .values import DTYPES, Array

_MOST_TEXT = 2048  # Bytes around the holes.


class Template:
    def __init__(self, body: memoryview, tensors: dict[str, Any]) -> None:
        holes = sorted((tensor["data"].start, tensor["data"].stop) for tensor in tensors.values())
        edges = [0, *(edge for hole in holes for edge in hole), None]
        self._cut = itemgetter(*map(slice, edges[::2], edges[1::2]))
        self._text = tuple(map(bytes, self._cut(body)))
        self._places = [(name, tuple(x["shape"]), DTYPES[x["dtype"]], x["data"].start) for name, x in tensors.items()]
        self._flags = [name for name, tensor in tensors.items() if tensor["dtype"] == "bool"]

    @classmethod
    def of(cls, body: memoryview) -> Self | None:
        """For a body whose `inputs` have been read without fault. None unless they, and only they, are binary."""
        document, bins = outline(body)
        inputs = document.get("inputs") if bins else None
        if not inputs or len(inputs) != bins:
            return None
        if not all(type(tensor) is dict and type(tensor.get("data")) is slice for tensor in inputs.values()):
            return None
        text = len(body) - sum(tensor["data"].stop - tensor["data"].start for tensor in inputs.values())
        return cls(body, inputs) if text <= _MOST_TEXT else None

    def read(self, body: memoryview) -> dict[str, Array] | None:
        """The inputs as views of the body, if it fits."""
        if self._cut(body) != self._text:
            return None
        arrays = {name: np.ndarray(shape, dtype, body, start) for name, shape, dtype, start in self._places}
        for name in self._flags:
            if arrays[name].view(np.uint8).max(initial=0) > 1:
                return None
        return arrays
