"""From a checked graph and what a call asks of it, to a backend's program."""

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass

from opserve.errors import Invalid, TooLarge

from ..core.ir import Value, checked_shape, scalar
from ..core.limits import Limits
from ..core.messages import path, quoted
from ..core.sizes import Dim, Shape, Size, mentions
from ..core.tensors import Stored, Untyped
from ..ops.gradients import as_seed, differentiate, require_floating
from ..ops.record import Operand, flat
from .backend import Backend
from .calibration import Calibration
from .channels_last import keep_channels_last
from .data_sizes import DataDependentSize
from .first_token import narrow_to_first_token
from .fold import ConstantFolder
from .graph import Graph
from .packing import Packer
from .padding import Proof, zero_at_padding
from .patterns import recognize
from .rows import Unproved, fix_order_of_sums, prove_rows_independent
from .simplify import simplify
from .trace import Tracer
from .variant import Batching, Fetches, Variant

# The feed that holds a gradient's seed. No value of a graph has this name.
SEED = ""


@dataclass(frozen=True)
class Compiler:
    graph: Graph
    constants: Mapping[str, Stored | Untyped]
    backend: Backend
    folder: ConstantFolder
    limits: Limits
    precision: str | None = None
    padding_mask: str | None = None
    batch: bool = False
    by_position: Container[str] = ()  # the values whose shapes start as the padding mask's does
    calibration: Calibration | None = None

    def outputs(self, fetches: Fetches) -> list[str]:
        return self.graph.outputs if fetches.outputs is None else list(fetches.outputs)

    def roots(self, fetches: Fetches) -> list[str]:
        """The named values that the fetches depend on directly."""
        return [*self.outputs(fetches), *filter(None, [fetches.of, self.padding_mask]), *fetches.wrt]

    def trace(
        self,
        fetches: Fetches | None,
        feeds: Mapping[str, tuple[str, Shape]],
        size_names: Mapping[str, Dim],
        read_size: Callable[[DataDependentSize], Iterable[Dim]],
    ) -> Tracer:
        """Traces the nodes that `fetches` need, or without any all of them."""
        values = {name: Value(dtype, checked_shape(shape), name=name) for name, (dtype, shape) in feeds.items()}
        tracer = Tracer(values, size_names, self.constants, read_size, fetches.wrt if fetches else (), self.folder)
        tracer.run(self.graph.needed_for(self.roots(fetches))[0] if fetches else self.graph.nodes)
        return tracer

    def compile(self, fetches: Fetches, tracer: Tracer, obstacle: str | None = None) -> Variant:
        """`obstacle` says why the graph was traced on real sizes, where nothing can be proved, and not on names."""
        is_single_op = not self.graph.outputs
        named: Mapping[str, Operand] = (
            tracer.results if is_single_op else {name: tracer.value(name) for name in self.outputs(fetches)}
        )
        results = flat(named.values())
        if len(results) > self.limits.outputs:
            raise TooLarge(f"the call has {len(results):,} outputs, and the limit is {self.limits.outputs:,}")
        count = len(results)
        if fetches.of:
            results.append(tracer.value(fetches.of))
        if not is_single_op:
            results = simplify(self.folder.fold(simplify(results), small_only=True))
            results = recognize(results, skips_padding=bool(self.padding_mask))
        if self.padding_mask:
            results = narrow_to_first_token(results, tracer.value(self.padding_mask))
        obstacle = _beyond_options(fetches, self.graph) or obstacle
        notes: list[str] = []
        proof, batching = None, None
        if self.padding_mask:
            try:
                if obstacle:
                    raise Unproved(obstacle)
                proof = Proof(results, tracer.value(self.padding_mask))
            except Unproved as reason:
                apart = ", and only calls of equal length share a batch" if self.batch and not obstacle else ""
                notes.append(f"Padding is not skipped{apart}: {reason}.")
        length = proof.padding.length if proof else None
        if self.batch:
            try:
                batching = self._batching(fetches, tracer, results, length, obstacle)
            except Unproved as reason:
                notes.append(f"The call is not batched: {reason}.")
        free_lengths: list[Dim] = []
        if proof and self.backend.skips_padding(results):
            packer = Packer(proof, tracer.read_size)
            results, free_lengths = packer.pack(results), [proof.padding.length, packer.count]
        elif proof:
            results, free_lengths = proof.seal(results), [proof.padding.length]
            notes.append(f"Padding is not skipped: {self.backend.device} has no kernel for this graph's attention.")
        if batching:
            results = fix_order_of_sums(results, length)
        if self.padding_mask:
            mask = tracer.value(self.padding_mask)
            names = [*named, *filter(None, [fetches.of])]
            results = [
                zero_at_padding(x, mask) if name in self.by_position else x
                for name, x in zip(names, results, strict=True)
            ]
        if fetches.of:
            results += self._gradients(fetches, tracer, results.pop())
        results = simplify(keep_channels_last(results))
        grads: dict[str, int | slice] = {name: count + index for index, name in enumerate(fetches.wrt)}
        program = self.backend.compile(results, self.precision, free_lengths, self.calibration)
        precision = self.backend.precision(self.precision)
        if self.precision not in (None, precision):
            notes.append(f"{self.precision} is allowed, but {self.backend.device} runs the products in {precision}.")
        notes += self.calibration.notes if self.calibration else []
        return Variant(program, results, _places(named), grads or None, precision, notes, batching, proof is not None)

    def _batching(
        self, fetches: Fetches, tracer: Tracer, results: list[Value], length: Dim | None, obstacle: str | None
    ) -> Batching:
        """Raises `Unproved` unless calls may share a run, padded along `length` if there is one."""
        if obstacle:
            raise Unproved(obstacle)
        inputs = {name: tracer.values[name] for name in self.graph.inputs}
        batch = next((dim for value in inputs.values() for dim in value.shape), None)
        if not isinstance(batch, Size) or any(
            x.shape[:1] != (batch,) or mentions(x.shape[1:], batch) for x in inputs.values()
        ):
            raise Unproved("every input must have one named size on axis 0, and on no other axis")
        if replaced := [name for name in tracer.fed if name not in inputs]:
            raise Unproved(f"the call replaces the constant {quoted(replaced[0])}")
        if tracer.sized_by_data:
            raise Unproved(f"{tracer.sized_by_data} has a size that depends on the call's data")
        prove_rows_independent(inputs.values(), results, batch)

        def padded_axes(values: Iterable[tuple[str, Value]]) -> dict[str, tuple[int, ...]]:
            return {name: tuple(axis for axis, dim in enumerate(x.shape) if dim == length) for name, x in values}

        outputs = zip(self.outputs(fetches), results, strict=True)
        return Batching(fetches, padded_axes(inputs.items()), padded_axes(outputs))

    def _gradients(self, fetches: Fetches, tracer: Tracer, result: Value) -> list[Value]:
        require_floating(quoted(fetches.of), result, "grad.of")
        wrt = [tracer.value(name) for name in fetches.wrt]
        for index, (name, value) in enumerate(zip(fetches.wrt, wrt, strict=True)):
            require_floating(quoted(name), value, path("grad.wrt", index))
        try:
            seed = as_seed("seed", tracer.values.get(SEED) or scalar(1, result.dtype), result)
        except Invalid as error:
            raise Invalid(error.message, "grad.seed") from None
        return differentiate([(result, seed)], wrt)


def _beyond_options(fetches: Fetches, graph: Graph) -> str | None:
    """`batch` and `padding_mask` speak of the declared outputs alone."""
    if fetches.of:
        return "the call asks for gradients"
    if not set(fetches.outputs or ()) <= set(graph.outputs):
        return "the call asks for values that are not among the graph's outputs"
    return None


def _places(named: Mapping[str, Operand]) -> dict[str, int | slice]:
    places: dict[str, int | slice] = {}
    start = 0
    for name, operand in named.items():
        places[name] = slice(start, start + len(operand)) if isinstance(operand, list) else start
        start += len(flat([operand]))
    return places
