"""Arithmetic on named sizes, which lets a graph compile once for every batch and length.

A `Size` is a polynomial over atoms that are never negative. A question that only real sizes can settle (`same`,
`at_most`) gets its usual answer and is noted as an assumption. A call that breaks one is compiled again with plain
numbers, which gives either the right plan or an error that shows the real shapes.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeAlias

from .origin import Origin, current_origin

# Size arithmetic in real models stays far below these; past them, compiling for plain numbers is cheaper.
MAX_TERMS, MAX_DEGREE, MAX_TEXT = 32, 16, 2000


class Undecided(Exception):
    """Only real sizes can settle this. Tracing adds a message that names the node."""


@dataclass(frozen=True, order=True, slots=True)
class Atom:
    """A size name, a number read from a tensor, or `function(*args)` where polynomials do not reach."""

    text: str
    kind: str = "name"
    # A name may look like any expression, so a call is told apart by a spelling in which the names are quoted.
    spelling: str = ""
    function: Callable[[int, int], int] | None = field(default=None, compare=False)
    args: tuple[Dim, ...] = field(default=(), compare=False)
    names: frozenset[Atom] = field(default=frozenset(), compare=False)  # those in `args`, at any depth


Terms: TypeAlias = dict[tuple[Atom, ...], int]


class Size:
    """A sum of products of atoms. `==` compares spellings: use `same` to ask about values."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    @staticmethod
    def of(atom: Atom) -> Size:
        return Size({(atom,): 1})

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __add__(self, other: Dim) -> Dim:
        if other == 0:
            return self
        terms = dict(self.terms)
        for atoms, factor in _terms(other).items():
            terms[atoms] = terms.get(atoms, 0) + factor
        return _dim(terms)

    def __mul__(self, other: Dim) -> Dim:
        if other == 1:
            return self
        terms: Terms = {}
        for left, a in self.terms.items():
            for right, b in _terms(other).items():
                atoms = tuple(sorted(left + right)) if right else left
                terms[atoms] = terms.get(atoms, 0) + a * b
        return _dim(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_quotient(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_quotient(other, self)

    def __bool__(self) -> bool:
        raise Undecided

    def __repr__(self) -> str:
        return _spelt(self, lambda atom: atom.text)


Dim: TypeAlias = int | Size
Shape: TypeAlias = tuple[Dim, ...]


def _terms(dim: Dim) -> Terms:
    return dim.terms if isinstance(dim, Size) else {(): dim}


def _dim(terms: Terms) -> Dim:
    terms = {atoms: factor for atoms, factor in terms.items() if factor}
    if not any(terms):
        return terms.get((), 0)
    if len(terms) > MAX_TERMS or any(len(atoms) > MAX_DEGREE or abs(factor) >> 96 for atoms, factor in terms.items()):
        raise Undecided
    return Size(terms)


def _spelt(dim: Dim, spell: Callable[[Atom], str]) -> str:
    parts: list[str] = []
    for atoms, factor in sorted(_terms(dim).items(), key=lambda term: (not term[0], term[0])):
        sign, factor = ((" - " if factor < 0 else " + "), abs(factor)) if parts else ("", factor)
        parts.append(sign + "*".join([*([] if factor == 1 and atoms else [str(factor)]), *map(spell, atoms)]))
    return "".join(parts)


def _call(name: str, function: Callable[[int, int], int], a: Dim, b: Dim) -> Size:
    inner = [atom for dim in (a, b) for atoms in _terms(dim) for atom in atoms]
    if sum(len(atom.text) + 1 for atom in inner) > MAX_TEXT:
        raise Undecided
    names = frozenset(found for atom in inner for found in atom.names or [atom])
    exact = (_spelt(dim, lambda atom: atom.spelling or f"{atom.kind}{atom.text!r}") for dim in (a, b))
    size = Size.of(Atom(f"{name}({a}, {b})", "call", f"{name}({', '.join(exact)})", function, (a, b), names))
    # Atoms are taken never to be negative. Each call must show that, even if nothing else evaluates this one.
    if not (any if function is max else all)(map(never_negative, (a, b))):
        _assumptions.get().add(size)
    return size


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """`a / b`, if the spellings show that it is whole."""
    if a == b:
        return 1
    if b == 0 or len(_terms(b)) > 1:
        return None
    [(divisor, by)] = _terms(b).items()
    terms: Terms = {}
    for atoms, factor in _terms(a).items():
        rest = Counter(atoms)
        rest.subtract(divisor)
        if factor % by or min(rest.values(), default=0) < 0:
            return None
        terms[tuple(rest.elements())] = factor // by
    return _dim(terms)


def _floor_quotient(a: Dim, b: Dim) -> Dim:
    if isinstance(b, Size):
        at_most(1, b)
    exact = exact_quotient(a, b)
    return _call("floor_div", int.__floordiv__, a, b) if exact is None else exact


def mentions(item: object, name: Dim) -> bool:
    """Whether a size, or any in nested tuples and lists, depends on a size that is just a name."""
    if isinstance(item, tuple | list):
        return any(mentions(part, name) for part in item)
    if not (isinstance(item, Size) and isinstance(name, Size)):
        return False
    [(wanted,)] = name.terms
    return any(atom == wanted or wanted in atom.names for atoms in item.terms for atom in atoms)


def never_negative(dim: Dim) -> bool:
    return all(factor >= 0 for factor in _terms(dim).values())


def larger(a: Dim, b: Dim) -> Dim:
    return a if never_negative(a - b) else b if never_negative(b - a) else _call("max", max, a, b)


def smaller(a: Dim, b: Dim) -> Dim:
    return b if never_negative(a - b) else a if never_negative(b - a) else _call("min", min, a, b)


def upper_bound(slack: Size) -> tuple[str, int] | None:
    """The name and the limit, if `slack` is zero or more just while one named size stays within a positive limit."""
    room = slack.terms.get((), 0)
    match [(*atoms, factor) for atoms, factor in slack.terms.items() if atoms]:
        case [(Atom(text=name, kind="name"), int(factor))] if room >= -factor > 0:
            return name, room // -factor
    return None


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def fixed(dim: Dim) -> int:
    """`dim` where only a plain number will do, such as for an axis."""
    if isinstance(dim, Size):
        raise Undecided
    return dim


def spelled(shape: Iterable[Dim]) -> list[int | str]:
    """For callers: a size that is not a number is its name, or a formula of names."""
    return [dim if isinstance(dim, int) else str(dim) for dim in shape]


def show(shape: Iterable[Dim]) -> str:
    return str(list(shape))


@dataclass
class Assumptions:
    """What compiling on names has taken for granted."""

    slacks: dict[Size, Origin] = field(default_factory=dict)  # sizes taken to be zero or more, and for which node
    # Nodes whose answer for the usual sizes could make a graph look wrong that is right for some others.
    guessed: set[Origin] = field(default_factory=set)

    def add(self, slack: Size) -> None:
        self.slacks.setdefault(slack, current_origin())


_assumptions: ContextVar[Assumptions] = ContextVar("assumptions")


@contextmanager
def assuming() -> Iterator[Assumptions]:
    """Collects the assumptions of the code inside."""
    token = _assumptions.set(Assumptions())
    try:
        yield _assumptions.get()
    finally:
        _assumptions.reset(token)


def assumed() -> frozenset[Size]:
    """The sizes that `assuming` has collected so far."""
    return frozenset(_assumptions.get().slacks)


def guessed() -> Set[Origin]:
    assumptions = _assumptions.get(None)
    return assumptions.guessed if assumptions else frozenset()


def note_guess(*dims: Dim) -> None:
    """The current node has settled something for the usual values of `dims`, if any of them is named."""
    if any(isinstance(dim, Size) for dim in dims):
        _assumptions.get().guessed.add(current_origin())


def at_most(a: Dim, b: Dim) -> bool:
    slack = b - a
    if isinstance(slack, int):
        if slack < 0:
            note_guess(a, b)  # n − 2 is not n, but may be 1 and broadcast to it
        return slack >= 0
    if not never_negative(slack):
        _assumptions.get().add(slack)
    return True


def same(a: Dim, b: Dim) -> bool:
    return a == b or (at_most(a, b) and at_most(b, a))


def same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


class Sizes(dict[Atom, int]):
    """The real value of each atom in one call."""

    def __missing__(self, atom: Atom) -> int:
        if atom.function is None:  # the name belongs to an input that the call left out
            raise Undecided
        a, b = map(self.evaluate, atom.args)
        if (b == 0 and atom.function is int.__floordiv__) or (value := atom.function(a, b)) < 0:
            raise Undecided
        self[atom] = value
        return value

    def evaluate(self, dim: Dim) -> int:
        """Raises `Undecided` if an atom turns out negative, which nothing compiled on names allows for."""
        if isinstance(dim, int):
            return dim
        total = 0
        for atoms, factor in dim.terms.items():
            for atom in atoms:
                factor *= self[atom]
            total += factor
        return total

    def meet(self, slack: Size) -> bool:
        """Whether they meet the assumption that `slack` is zero or more."""
        try:
            return self.evaluate(slack) >= 0
        except Undecided:
            return False


def typical(dim: Dim) -> int:
    """A guess at `dim`, for choices that change only speed or memory."""
    return sum(factor << 6 * len(atoms) for atoms, factor in _terms(dim).items())
