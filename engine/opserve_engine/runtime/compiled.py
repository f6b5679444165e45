"""A graph that compiles once, on named sizes, and binds cheaply to the shapes of each call."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from opserve.context import checkpoint, reserving
from opserve.errors import Invalid, TooLarge

from ..compiler.data_sizes import DataDependentSize
from ..compiler.graph import check_names
from ..compiler.padding import refusal
from ..compiler.pipeline import SEED, Compiler
from ..compiler.variant import Fetches, Variant
from ..core.cache import Cache
from ..core.messages import path, quoted
from ..core.origin import Origin
from ..core.sizes import Atom, Dim, Shape, Size, Sizes, Undecided, assuming, spelled
from ..core.tensors import Spec, Tensor, dtype_of
from .blame import excesses, with_excess
from .call import Binding, Call
from .feeds import SizesDiffer, check_inputs, gather_feeds

# Each computed value that decides a shape is a run of its own before the call's.
MAX_COMPUTED_SIZES = 24
# Binding new sizes to this many stages and assumptions takes about as long as handing the work to a thread.
QUICK_STAGES = 400
Feeds = Mapping[str, Tensor]


class NotQuick(Exception):
    """A binding that was to be quick would have to compile, or compute a value that a shape depends on."""


@dataclass(frozen=True)
class _General:
    """A variant for every call that meets its assumptions. None if only real sizes can decide the graph."""

    variant: Variant | None
    assumptions: Mapping[Size, Origin] = field(default_factory=dict)
    data_sizes: tuple[DataDependentSize, ...] = ()
    obstacle: str = ""  # why there is no variant
    error: tuple[str, str | None] | None = None


class CompiledGraph:
    def __init__(self, compiler: Compiler) -> None:
        self.compiler, self.parsed = compiler, compiler.graph
        self._size_names = {
            size: Size.of(Atom(size))
            for spec in self.parsed.inputs.values()
            for size in spec.shape
            if isinstance(size, str)
        }
        self._general: Cache[_General] = Cache(8 + MAX_COMPUTED_SIZES)
        self._needed: Cache[set[str]] = Cache(8 + MAX_COMPUTED_SIZES)
        # By fetches and shapes: a binding, or the data-dependent sizes to add to the key. Weighed in 1 KB stages.
        self._bindings: Cache[Binding | tuple[DataDependentSize, ...]] = Cache(16384)
        self.inputs = {name: spec.model_dump() for name, spec in self.parsed.inputs.items()}
        self.outputs: dict[str, dict[str, Any]] = {name: {"dtype": None, "shape": None} for name in self.parsed.outputs}
        self.ignores_padding = False  # whether a caller may pad rows to one length without changing their results

    def verify(self, replaced: Feeds) -> None:
        """Checks every node as far as named sizes allow, and finds the types of the outputs."""
        with suppress(Undecided), assuming():
            tracer = self.compiler.trace(None, self._declared(replaced), self._size_names, DataDependentSize.symbols)
            for name in self.outputs:
                value = tracer.value(name)
                self.outputs[name] = {"dtype": value.dtype, "shape": spelled(value.shape)}
            if mask := self.compiler.padding_mask:
                shape_of_mask = tracer.value(mask).shape
                by_position = {name for name, value in tracer.values.items() if value.shape[:2] == shape_of_mask}
                self.compiler = replace(self.compiler, by_position=by_position)

    def prepare(self) -> None:
        """Compiles for the usual call, so that the first one is as fast as the rest."""
        general = self._compile_general(Fetches(), {})
        if general.error:
            raise Invalid(*general.error)
        if self.compiler.padding_mask and not general.variant:
            raise refusal(f"its shapes cannot be worked out from the names of its sizes, as {general.obstacle}")
        self.ignores_padding = bool(general.variant and general.variant.ignores_padding)

    def weights(self) -> dict[str, int]:
        """The bytes of each array that its plans hold, by a key that is equal where graphs share one."""
        return {key: size for variant in self._variants() for key, size in variant.weights.items()}

    def _variants(self) -> set[Variant]:
        cached = [*self._general.values(), *self._bindings.values()]
        return {item.variant for item in cached if isinstance(item, _General | Binding) and item.variant}

    def _bound_weights(self) -> None:
        """Each choice of outputs or sizes may fold constants of its own, and callers can make any number of them."""
        largest = max((variant.weight_bytes for variant in self._variants()), default=0)
        if sum(self.weights().values()) > largest + max(2 * largest, self.compiler.limits.memory_bytes):
            self._general.clear()
            self._bindings.clear()

    def feeds(self, inputs: Mapping[str, Any], constants: Mapping[str, Any] | None, seed: Any) -> dict[str, Tensor]:
        return gather_feeds(self.parsed, self.compiler.constants, inputs, constants, seed)

    def bind(self, fetches: Fetches, feeds: Feeds, quick: bool = False, read: _Reader | None = None) -> Call:
        key: Hashable = (fetches, *[(name, tensor.dtype, tensor.shape) for name, tensor in feeds.items()])
        found = self._bindings.get(key)
        if isinstance(found, Binding):
            return Call(self, found, feeds, True)
        read = read or _Reader(self, feeds, quick)
        found = found and self._bindings.get((key, *map(read.pair, found)))
        if isinstance(found, Binding):
            return Call(self, found, feeds, True)
        if quick and not self._binds_quickly(fetches, feeds):
            raise NotQuick
        if not quick:
            self._bound_weights()
        binding = self._bind_anew(fetches, feeds, read, quick)
        if data_sizes := binding.data_sizes:
            self._bindings.put(key, data_sizes)
            key = (key, *map(read.pair, data_sizes))
        # A binding of its own keeps a whole program alive, which weighs more than a table of sizes.
        weight = (32 + len(binding.variant.program.stages)) * (1 if binding.sizes else 4)
        self._bindings.put(key, binding, weight)
        return Call(self, binding, feeds, False)

    def bind_general(self, fetches: Fetches, feeds: Feeds) -> Call | None:
        """None if the sizes break an assumption, so that what was proved on their names does not hold for them."""
        call = self.bind(fetches, feeds)
        return call if call.binding.variant.batching else None

    def _binds_quickly(self, fetches: Fetches, feeds: Feeds) -> bool:
        general = self._general.get(self._general_key(fetches, feeds))
        if not (general and general.variant):
            return False
        return len(general.variant.program.stages) + len(general.assumptions) <= QUICK_STAGES

    def _general_key(self, fetches: Fetches, feeds: Feeds) -> Hashable:
        return fetches, *((name, dtype_of(x), x.shape) for name, x in feeds.items() if name not in self.parsed.inputs)

    def _bind_anew(self, fetches: Fetches, feeds: Feeds, read: _Reader, quick: bool) -> Binding:
        try:
            named = check_inputs(self.parsed, feeds, self._inputs_read(fetches))
        except SizesDiffer as clash:
            return self._bind_loosely(fetches, feeds, read, quick, Invalid(clash.message, clash.where))
        broken: list[tuple[Size, Origin]] = []
        obstacle = "the graph's inputs have no named size"
        if self._size_names:
            general = self._compile_general(fetches, feeds)
            sizes = Sizes({Atom(name): size for name, size in named.items()})
            for data_size in general.data_sizes:
                sizes.update(zip(data_size.atoms(), read(data_size), strict=True))
            for slack, node in general.assumptions.items():
                checkpoint()
                broken += [] if sizes.meet(slack) else [(slack, node)]
            if general.variant and not broken and min(sizes.values(), default=0) >= 0:
                with suppress(Undecided):
                    return Binding(general.variant, sizes, general.variant.program.bind(sizes), general.data_sizes)
            unusual = f"its sizes are not those that {broken[0][1] if broken else 'the graph'} was compiled for"
            obstacle = general.obstacle or unusual
        if quick:
            raise NotQuick
        too_large = tuple(excesses(broken))
        try:
            variant, data_sizes = self._compile_exact(fetches, feeds, named, read, obstacle)
        except Invalid as error:
            raise with_excess(error, self.parsed, feeds, too_large) or error from None
        return Binding(variant, Sizes(), variant.program.bind(Sizes()), data_sizes, too_large)

    def _bind_loosely(self, fetches: Fetches, feeds: Feeds, read: _Reader, quick: bool, clash: Invalid) -> Binding:
        """ONNX's exporters reuse a name for sizes that are unrelated, so such a call is tried on its real sizes."""
        if self.parsed.loose_sizes and not self.compiler.padding_mask:
            if quick:
                raise NotQuick
            with suppress(Invalid):
                variant, data_sizes = self._compile_exact(fetches, feeds, {}, read, clash.message)
                return Binding(variant, Sizes(), variant.program.bind(Sizes()), data_sizes)
        raise clash from None

    def _compile_exact(
        self, fetches: Fetches, feeds: Feeds, named: Mapping[str, int], read: _Reader, obstacle: str
    ) -> tuple[Variant, tuple[DataDependentSize, ...]]:
        data_sizes: dict[DataDependentSize, tuple[int, ...]] = {}
        types = {name: (dtype_of(tensor), tuple(tensor.shape)) for name, tensor in feeds.items()}
        tracer = self.compiler.trace(fetches, types, named, lambda size: data_sizes.setdefault(size, read(size)))
        return self.compiler.compile(fetches, tracer, obstacle), tuple(data_sizes)

    def _compile_general(self, fetches: Fetches, feeds: Feeds) -> _General:
        key = self._general_key(fetches, feeds)
        if general := self._general.get(key):
            return general
        data_sizes: dict[DataDependentSize, list[Dim]] = {}

        def symbols(size: DataDependentSize) -> list[Dim]:
            return data_sizes[size] if size in data_sizes else data_sizes.setdefault(size, size.symbols())

        try:
            with assuming() as assumptions:
                tracer = self.compiler.trace(fetches, self._declared(feeds), self._size_names, symbols)
                general = _General(self.compiler.compile(fetches, tracer), assumptions.slacks, tuple(data_sizes))
        except Undecided as error:
            general = _General(None, assumptions.slacks, obstacle=str(error) or "compiling it needs real sizes")
        except Invalid as error:  # it may rest on an assumption, so each call's real sizes get to decide
            general = _General(None, obstacle=error.message, error=(error.message, error.where))
        return self._general.put(key, general)

    def _declared(self, feeds: Feeds) -> dict[str, tuple[str, Shape]]:
        """The inputs with their named sizes, and the other feeds as they are."""
        types: dict[str, tuple[str, Shape]] = {name: (dtype_of(x), tuple(x.shape)) for name, x in feeds.items()}
        for name, spec in self.parsed.inputs.items():
            types[name] = (
                spec.dtype,
                tuple(self._size_names[size] if isinstance(size, str) else size for size in spec.shape),
            )
        return types

    def _inputs_read(self, fetches: Fetches) -> set[str]:
        if (names := self._needed.get(fetches)) is None:
            self._check(fetches)
            names = self.parsed.needed_for(self.compiler.roots(fetches))[1] & self.parsed.inputs.keys()
            self._needed.put(fetches, names)
        return names

    def _check(self, fetches: Fetches) -> None:
        graph, limits = self.parsed, self.compiler.limits
        if fetches.outputs:
            check_names(fetches.outputs, graph.names(), "outputs", limits)
        if fetches.of:
            try:
                check_names([fetches.of], graph.names(), "grad.of", limits)
            except Invalid as error:
                raise Invalid(error.message, "grad.of") from None
            check_names(fetches.wrt, [*graph.inputs, *graph.constants], "grad.wrt", limits, "input or constant")
        elif fetches.outputs == ():
            raise Invalid("outputs must name at least one value", "outputs")


class _Reader:
    """Reads from one call's data the numbers that its shapes depend on, each once."""

    def __init__(self, graph: CompiledGraph, feeds: Feeds, quick: bool) -> None:
        self._graph, self._quick = graph, quick
        self._feeds = {name: tensor for name, tensor in feeds.items() if name != SEED}
        self._numbers: dict[DataDependentSize, tuple[int, ...]] = {}
        self._computed = 0

    def __call__(self, data_size: DataDependentSize) -> tuple[int, ...]:
        if data_size not in self._numbers:
            self._numbers[data_size] = self._read(data_size)
        return self._numbers[data_size]

    def pair(self, data_size: DataDependentSize) -> tuple[DataDependentSize, tuple[int, ...]]:
        return data_size, self(data_size)

    def _read(self, data_size: DataDependentSize) -> tuple[int, ...]:
        tensor = self._feeds.get(data_size.name)
        if isinstance(tensor, Spec) and data_size.kind in ("tokens", "prefixes"):
            return (math.prod(tensor.shape),)
        if isinstance(tensor, Spec) or (tensor is None and any(isinstance(x, Spec) for x in self._feeds.values())):
            if data_size.optional:
                return (0,)
            message = f"a shape depends on the values of {quoted(data_size.name)}, so its data must be given"
            raise Invalid(message, path("inputs", data_size.name))
        if tensor is None:
            if self._quick:
                raise NotQuick
            self._computed += 1
            if self._computed > MAX_COMPUTED_SIZES:
                raise TooLarge(f"shapes may depend on the data of at most {MAX_COMPUTED_SIZES} computed values")
            call = self._graph.bind(Fetches((data_size.name,)), self._feeds, read=self)
            with reserving(call.peak_bytes, call.flops):
                tensor = call.run()[data_size.name]
        return data_size.read(tensor)
