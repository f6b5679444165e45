"""A call that is bound and ready to run, and its result."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from opserve.context import checkpoint, current_context
from opserve.errors import Invalid

from .._native import Cancel
from ..backends.base import Plan, Program
from ..compiler.data_sizes import DataDependentSize
from ..core.ir import Value, schedule
from ..core.messages import quoted
from ..core.sizes import Sizes
from ..core.tensors import Spec
from .blame import Excess, with_excess, with_sources

if TYPE_CHECKING:
    from ..compiler.pipeline import Fetches
    from .compiled import CompiledGraph


@dataclass(eq=False, slots=True)
class Result(Mapping[str, Any]):
    """A mapping of outputs: an array each, or a list of arrays for an op that returns a list."""

    outputs: dict[str, Any]
    grads: dict[str, Any] | None = None
    profile: list[dict[str, Any]] | None = None

    def __getitem__(self, name: str) -> Any:
        return self.outputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.outputs)

    def __len__(self) -> int:
        return len(self.outputs)


@dataclass(frozen=True)
class Batching:
    """Stands for a proof that calls may be batched along axis 0. Each input and output has the axes that are padded."""

    fetches: Fetches
    inputs: dict[str, tuple[int, ...]]
    outputs: dict[str, tuple[int, ...]]


def weights_of(program: Program) -> dict[str, int]:
    """The bytes of each constant that the program reads, in the form in which it is held, by its key."""
    read = [value for stage in program.stages for value in stage.node.inputs if value]
    read += [value for node in schedule(read) for value in node.inputs if value]
    return {value.key: value.known.nbytes for value in read if value.key and value.known is not None}


@dataclass(frozen=True, eq=False)
class Variant:
    """A graph compiled for one choice of outputs, gradients and replaced constants."""

    program: Program
    results: list[Value]
    outputs: dict[str, int | slice]  # places among the results
    grads: dict[str, int | slice] | None
    precision: str
    notes: list[str]
    batching: Batching | None

    @cached_property
    def weights(self) -> dict[str, int]:
        return weights_of(self.program)

    @cached_property
    def weight_bytes(self) -> int:
        return sum(self.weights.values())


@dataclass(frozen=True)
class Binding:
    variant: Variant
    sizes: Sizes
    plan: Plan
    data_sizes: tuple[DataDependentSize, ...]  # what was read from the call's data to decide its shapes
    excesses: tuple[Excess, ...] = ()  # which are no error themselves, but may explain one


class Call:
    """Nothing has been allocated yet, so the caller can still refuse it by its cost."""

    __slots__ = ("binding", "cached", "feeds", "flops", "graph", "peak_bytes")

    def __init__(self, graph: CompiledGraph, binding: Binding, feeds: Mapping[str, Any], cached: bool) -> None:
        self.graph, self.binding, self.feeds, self.cached = graph, binding, feeds, cached
        self.flops, self.peak_bytes = binding.plan.flops, binding.plan.peak_bytes

    @property
    def steps(self) -> int:
        return len(self.binding.variant.program.stages)

    @property
    def weight_bytes(self) -> int:
        return self.binding.variant.weight_bytes

    def run(self, cancel: Cancel | None = None, profile: bool = False) -> Result:
        if Spec in map(type, self.feeds.values()):
            name = next(name for name, tensor in self.feeds.items() if type(tensor) is Spec)
            raise Invalid(f"input {quoted(name)} has no data, so the call can only be explained", f"inputs.{name}")
        variant = self.binding.variant
        seconds: list[float] | None = [] if profile else None
        try:
            arrays = self.binding.plan.run(self.feeds, cancel or current_context().cancel, seconds)
        except Invalid as error:
            about = error, self.graph.parsed, self.feeds
            raise with_excess(*about, self.binding.excesses) or with_sources(*about) from None
        return Result(
            {name: arrays[place] for name, place in variant.outputs.items()},
            None if variant.grads is None else {name: arrays[place] for name, place in variant.grads.items()},
            None
            if seconds is None
            else [
                {"op": stage.op, "node": stage.node.origin.label, "ms": 1000 * time}
                for stage, time in zip(variant.program.stages, seconds, strict=True)
            ],
        )

    def explain(self) -> dict[str, Any]:
        variant, evaluate = self.binding.variant, self.binding.sizes.evaluate
        stages = variant.program.stages
        # A reader sees a result through views and under other names, so each is named where it is made.
        made = {value: value.name for stage in stages for value in stage.outputs}
        names = {value: name or f"%{index}" for index, (value, name) in enumerate(made.items())}

        def name_of(value: Value) -> str:
            checkpoint()
            views = []
            while value not in names and value.node and value.node.primitive.view:
                views.append(value)
                value = value.node.inputs[0]
            name = names.get(value) or value.name or "constant"
            names.update(dict.fromkeys(views, name))
            return name

        def typed(value: Any) -> Any:
            if isinstance(value, list):
                return [typed(item) for item in value]
            return {"dtype": value.dtype, "shape": [evaluate(dim) for dim in value.shape]}

        def described(places: Mapping[str, int | slice]) -> dict[str, Any]:
            return {name: typed(variant.results[place]) for name, place in places.items()}

        steps = [
            {
                "op": stage.op,
                "node": stage.node.origin.label,
                "inputs": [name_of(value) for value in stage.node.inputs if value],
                "outputs": [{"name": names[value], **typed(value)} for value in stage.outputs],
                "flops": evaluate(stage.node.primitive.flops(stage.node)),
                "bytes": sum(evaluate(value.nbytes) for value in stage.outputs),
                **({"precision": stage.precision} if stage.precision else {}),
            }
            for stage in stages
        ]
        grads = {"grads": described(variant.grads)} if variant.grads else {}
        totals = {"flops": self.flops, "peak_bytes": self.peak_bytes, "precision": variant.precision}
        return {"outputs": described(variant.outputs), **grads, "steps": steps, **totals, "notes": variant.notes}
