"""A graph that compiles once, on named sizes, and binds cheaply to the shapes of each call."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from .cache import Cache
from .call import Binding, Call, Variant
from .compiler.graph import check_names
from .compiler.padding import refusal
from .compiler.pipeline import SEED, Compiler, Request
from .compiler.trace import Measure
from .errors import Invalid, TooLarge, path, quoted
from .feeds import check_inputs, gather_feeds
from .sizes import Atom, Dim, Shape, Size, Sizes, Undecided, assuming
from .tensors import Spec, Tensor, dtype_of

# Each computed value that decides a shape is a run of its own before the call's.
MAX_COMPUTED_SIZES = 24
# Binding new sizes to a program of up to this many stages takes about as long as handing it to a thread.
QUICK_STAGES = 400
Feeds = Mapping[str, Tensor]


class NotCached(Exception):
    """Binding would have to compile or compute."""


@dataclass(frozen=True)
class _General:
    """A variant for every call that meets its assumptions. None if only real sizes can decide the graph."""

    variant: Variant | None = None
    assumptions: frozenset[Size] = frozenset()
    measures: tuple[Measure, ...] = ()
    error: tuple[str, str | None] | None = None


class CompiledGraph:
    def __init__(self, compiler: Compiler) -> None:
        self._compiler, self._graph = compiler, compiler.graph
        self._size_names = {
            size: Size.of(Atom(size))
            for spec in self._graph.inputs.values()
            for size in spec.shape
            if isinstance(size, str)
        }
        self._general: Cache[_General] = Cache(8 + MAX_COMPUTED_SIZES)
        self._needed: Cache[set[str]] = Cache(8 + MAX_COMPUTED_SIZES)
        # By request and shapes: a binding, or the measures to add to the key. Weighed in stages, about 1 KB each.
        self._bindings: Cache[Binding | tuple[Measure, ...]] = Cache(16384)
        self.inputs = {name: spec.model_dump() for name, spec in self._graph.inputs.items()}
        self.outputs: dict[str, dict[str, Any]] = {name: {"dtype": None, "shape": None} for name in self._graph.outputs}
        self.constants = list(self._graph.constants)

    def verify(self, replaced: Feeds) -> None:
        """Checks every node as far as named sizes allow, and finds the types of the outputs."""
        with suppress(Undecided), assuming():
            tracer = self._compiler.trace(None, self._declared(replaced), self._size_names, Measure.symbols)
            for name in self.outputs:
                value = tracer.value(name)
                shape = [dim if isinstance(dim, int) else str(dim) for dim in value.shape]
                self.outputs[name] = {"dtype": value.dtype, "shape": shape}
            if mask := self._compiler.padding_mask:
                shape_of_mask = tracer.value(mask).shape
                by_position = {name for name, value in tracer.values.items() if value.shape[:2] == shape_of_mask}
                self._compiler = replace(self._compiler, by_position=by_position)

    def prepare(self) -> bool:
        """Compiles for the usual call, so that the first one is as fast as the rest. Whether names sufficed."""
        general = self._compile_general(Request(), {})
        if general.error:
            raise Invalid(*general.error)
        if self._compiler.padding_mask and not general.variant:
            raise refusal("its shapes cannot be worked out from the names of its sizes")
        return general.variant is not None

    def feeds(self, inputs: Mapping[str, Any], constants: Mapping[str, Any] | None, seed: Any) -> dict[str, Tensor]:
        return gather_feeds(self._graph, self._compiler.constants, inputs, constants, seed)

    def bind(
        self,
        request: Request,
        feeds: Feeds,
        cached_only: bool = False,
        read: _Reader | None = None,
        or_quick: bool = False,
    ) -> Call:
        key: Hashable = (request, *[(name, tensor.dtype, tensor.shape) for name, tensor in feeds.items()])
        found = self._bindings.get(key)
        if isinstance(found, Binding):
            return Call(found, feeds, True)
        read = read or _Reader(self, feeds, cached_only)
        found = found and self._bindings.get((key, *map(read.pair, found)))
        if isinstance(found, Binding):
            return Call(found, feeds, True)
        if cached_only and not (or_quick and self._binds_quickly(request, feeds)):
            raise NotCached
        binding = self._bind_anew(request, feeds, read, cached_only)
        if measures := binding.measures:
            self._bindings.put(key, measures)
            key = (key, *map(read.pair, measures))
        # A binding of its own keeps a whole program alive, which weighs more than a table of sizes.
        weight = (32 + len(binding.variant.program.stages)) * (1 if binding.sizes else 4)
        self._bindings.put(key, binding, weight)
        return Call(binding, feeds, False)

    def _binds_quickly(self, request: Request, feeds: Feeds) -> bool:
        general = self._general.get(self._general_key(request, feeds))
        return bool(general and general.variant and len(general.variant.program.stages) <= QUICK_STAGES)

    def _general_key(self, request: Request, feeds: Feeds) -> Hashable:
        return request, *((name, dtype_of(x), x.shape) for name, x in feeds.items() if name not in self._graph.inputs)

    def _bind_anew(self, request: Request, feeds: Feeds, read: _Reader, cached_only: bool) -> Binding:
        named = check_inputs(self._graph, feeds, self._inputs_read(request))
        if self._size_names:
            general = self._compile_general(request, feeds)
            sizes = Sizes({Atom(name): size for name, size in named.items()})
            with suppress(Undecided):
                for measure in general.measures:
                    sizes.update(zip(measure.atoms(), read(measure), strict=True))
                usual = min(sizes.values(), default=0) >= 0 and all(sizes.evaluate(s) >= 0 for s in general.assumptions)
                if general.variant and usual:
                    return Binding(general.variant, sizes, general.variant.program.bind(sizes), general.measures)
        if cached_only:
            raise NotCached
        measures: dict[Measure, tuple[int, ...]] = {}
        types = {name: (dtype_of(tensor), tuple(tensor.shape)) for name, tensor in feeds.items()}
        tracer = self._compiler.trace(
            request, types, named, lambda measure: measures.setdefault(measure, read(measure))
        )
        variant = self._compiler.compile(request, tracer)
        return Binding(variant, Sizes(), variant.program.bind(Sizes()), tuple(measures))

    def _compile_general(self, request: Request, feeds: Feeds) -> _General:
        key = self._general_key(request, feeds)
        if general := self._general.get(key):
            return general
        measures: dict[Measure, list[Dim]] = {}
        try:
            with assuming() as assumptions:
                tracer = self._compiler.trace(
                    request, self._declared(feeds), self._size_names, lambda m: measures.setdefault(m, m.symbols())
                )
                general = _General(
                    self._compiler.compile(request, tracer, on_names=True), frozenset(assumptions), tuple(measures)
                )
        except Undecided:
            general = _General()
        except Invalid as error:  # it may rest on an assumption, so each call's real sizes get to decide
            general = _General(error=(error.message, error.where))
        return self._general.put(key, general)

    def _declared(self, feeds: Feeds) -> dict[str, tuple[str, Shape]]:
        """The inputs with their named sizes, and the other feeds as they are."""
        types: dict[str, tuple[str, Shape]] = {name: (dtype_of(x), tuple(x.shape)) for name, x in feeds.items()}
        for name, spec in self._graph.inputs.items():
            types[name] = (
                spec.dtype,
                tuple(self._size_names[size] if isinstance(size, str) else size for size in spec.shape),
            )
        return types

    def _inputs_read(self, request: Request) -> set[str]:
        if (names := self._needed.get(request)) is None:
            self._check(request)
            names = self._graph.needed_for(self._compiler.roots(request))[1] & self._graph.inputs.keys()
            self._needed.put(request, names)
        return names

    def _check(self, request: Request) -> None:
        graph, limits = self._graph, self._compiler.limits
        if request.outputs:
            check_names(request.outputs, graph.names(), "outputs", limits)
        if request.of:
            try:
                check_names([request.of], graph.names(), "grad.of", limits)
            except Invalid as error:
                raise Invalid(error.message, "grad.of") from None
            check_names(request.wrt, [*graph.inputs, *graph.constants], "grad.wrt", limits, "input or constant")
        elif request.outputs == ():
            raise Invalid("outputs must name at least one value", "outputs")


class _Reader:
    """Reads from one call's data the numbers that its shapes depend on, each once."""

    def __init__(self, graph: CompiledGraph, feeds: Feeds, cached_only: bool) -> None:
        self._graph, self._cached_only = graph, cached_only
        self._feeds = {name: tensor for name, tensor in feeds.items() if name != SEED}
        self._numbers: dict[Measure, tuple[int, ...]] = {}
        self._computed = 0

    def __call__(self, measure: Measure) -> tuple[int, ...]:
        if measure not in self._numbers:
            self._numbers[measure] = self._read(measure)
        return self._numbers[measure]

    def pair(self, measure: Measure) -> tuple[Measure, tuple[int, ...]]:
        return measure, self(measure)

    def _read(self, measure: Measure) -> tuple[int, ...]:
        tensor = self._feeds.get(measure.name)
        if isinstance(tensor, Spec) and measure.kind == "tokens":
            return (math.prod(tensor.shape),)
        if isinstance(tensor, Spec) or (tensor is None and any(isinstance(x, Spec) for x in self._feeds.values())):
            if measure.optional:
                return (0,)
            message = f"a shape depends on the values of {quoted(measure.name)}, so its data must be given"
            raise Invalid(message, path("inputs", measure.name))
        if tensor is None:
            if self._cached_only:
                raise NotCached
            self._computed += 1
            if self._computed > MAX_COMPUTED_SIZES:
                raise TooLarge(f"shapes may depend on the data of at most {MAX_COMPUTED_SIZES} computed values")
            tensor = self._graph.bind(Request((measure.name,)), self._feeds, read=self).run()[measure.name]
        return measure.read(tensor)
