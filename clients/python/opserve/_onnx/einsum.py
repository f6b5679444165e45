"""The converter for Einsum, which becomes transposes, sums and matrix products."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from .._graph import Graph, Value
from .converter import Site, converts
from .tensors import Unsupported


class Term(NamedTuple):
    value: Value
    labels: list[str]  # one for each axis

    def axes(self, labels: list[str]) -> list[int]:
        return [self.labels.index(label) for label in labels]


@converts("Einsum")
def _einsum(at: Site, *inputs: Value, equation: str) -> Value:
    g = at.graph
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [Term(x, _labels(text, at.rank(x))) for x, text in zip(inputs, left.split(","), strict=True)]
    if any(len(set(term.labels)) < len(term.labels) for term in terms):
        raise Unsupported("a diagonal")
    if len(terms) > 1 and "float" not in at.dtype(inputs[0]):
        raise Unsupported("integer products")
    counts = Counter(label for term in terms for label in term.labels)
    if not arrow:
        right = "..." + "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    wanted = _labels(right, len(right.replace("...", "")) + sum(not label.isalpha() for label in counts))
    result, *rest = terms
    for index, term in enumerate(rest, 1):
        result = _product(g, result, term, wanted + [label for later in rest[index:] for label in later.labels])
    result = _summed(g, result, wanted)
    return g.transpose(result.value, perm=result.axes(wanted))


def _labels(text: str, rank: int | None) -> list[str]:
    """The axes of an ellipsis are numbered from its end, as broadcasting pairs them."""
    before, dots, after = text.partition("...")
    if not dots:
        return list(text)
    if rank is None:
        raise Unsupported("an ellipsis on a value of unknown rank")
    return [*before, *map(str, range(len(before + after) - rank, 0)), *after]


def _summed(g: Graph, term: Term, kept: list[str]) -> Term:
    gone = [label for label in term.labels if label not in kept]
    if not gone:
        return term
    left = [label for label in term.labels if label in kept]
    return Term(g.reduce_sum(term.value, axes=term.axes(gone), keepdims=False), left)


def _product(g: Graph, a: Term, b: Term, kept: list[str]) -> Term:
    a, b = _summed(g, a, kept + b.labels), _summed(g, b, kept + a.labels)
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]

    def sizes(term: Term, labels: list[str]) -> Value:
        return g.gather(g.shape(term.value), np.array(term.axes(labels), np.int64))

    def reshaped(x: Value, *parts: Value) -> Value:
        return g.reshape(x, g.concat(list(parts), axis=0), allowzero=True)

    def matrices(term: Term, first: list[str], second: list[str]) -> Value:
        moved = g.transpose(term.value, perm=term.axes(batch + first + second))
        return reshaped(moved, sizes(term, batch), *(g.reduce_prod(sizes(term, group)) for group in (first, second)))

    product = matrices(a, rows, inner) @ matrices(b, inner, columns)
    return Term(reshaped(product, g.shape(product, end=-2), sizes(a, rows), sizes(b, columns)), batch + rows + columns)
