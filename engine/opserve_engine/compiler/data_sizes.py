"""Sizes that a call's data decides, and not its shapes."""

from typing import Literal, NamedTuple

import numpy as np

from ..core.sizes import Atom, Dim, Size
from ..core.tensors import Array


class DataDependentSize(NamedTuple):
    """Numbers that shapes depend on, read from a named value when a call is bound."""

    name: str
    # The first `length` elements; the largest; how many tokens a mask keeps, with each row's first `length`; or how
    # many if each row is kept whole up to its last token.
    kind: Literal["elements", "largest", "tokens", "prefixes"]
    length: int = 1
    optional: bool = False  # zero will do when there is no data

    def atoms(self) -> list[Atom]:
        if self.kind == "elements":
            return [Atom(f"{self.name}[{index}]", self.kind) for index in range(self.length)]
        return [Atom(f"{'max' if self.kind == 'largest' else self.kind}({self.name})", self.kind)]

    def symbols(self) -> list[Dim]:
        return [Size.of(atom) for atom in self.atoms()]

    def read(self, array: Array) -> tuple[int, ...]:
        if self.kind == "tokens":
            return (array[:, : self.length].size + int(np.count_nonzero(array[:, self.length :])),)
        if self.kind == "prefixes":
            rest = np.logical_or.accumulate(array[:, self.length :][:, ::-1] != 0, axis=1)
            return (array[:, : self.length].size + int(np.count_nonzero(rest)),)
        return (int(array.max(initial=0)),) if self.kind == "largest" else tuple(array.ravel().tolist())
