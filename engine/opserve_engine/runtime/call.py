"""A call that is bound and ready to run, and its result."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from opserve.context import checkpoint, current_context
from opserve.errors import Invalid

from .._native import Cancel
from ..compiler.backend import Plan
from ..compiler.data_sizes import DataDependentSize
from ..compiler.graph import Graph
from ..compiler.variant import Fetches, Variant
from ..core.ir import Value
from ..core.messages import quoted
from ..core.sizes import Sizes
from ..core.tensors import Spec, Tensor
from .blame import Excess, with_excess, with_sources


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
class Binding:
    variant: Variant
    sizes: Sizes
    plan: Plan
    data_sizes: tuple[DataDependentSize, ...]  # what was read from the call's data to decide its shapes
    excesses: tuple[Excess, ...] = ()  # which are no error themselves, but may explain one


class Bindable(Protocol):
    """What a call knows of the compiled graph that it was bound from."""

    parsed: Graph

    def bind_general(self, fetches: Fetches, feeds: Mapping[str, Tensor]) -> Call | None: ...


class Call:
    """Nothing has been allocated yet, so the caller can still refuse it by its cost."""

    __slots__ = ("binding", "cached", "feeds", "flops", "graph", "peak_bytes")

    def __init__(self, graph: Bindable, binding: Binding, feeds: Mapping[str, Any], cached: bool) -> None:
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
