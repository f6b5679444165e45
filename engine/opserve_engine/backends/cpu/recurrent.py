"""Lowers the recurrent primitives. One kernel runs each, on whole sequences and in a step of generation."""

from ...compiler.paging import PAGED_CONV, PAGED_DELTA_RULE, caches_of
from ...core.ir import Node, Value
from ...core.sizes import Shape, product
from ...ops.recurrent import CAUSAL_CONV, DELTA_RULE
from .registry import lowers
from .steps import Steps
from .views import View


class _Call:
    """What the two kernels' operands have in common."""

    def __init__(self, steps: Steps, node: Node) -> None:
        self._steps = steps
        caches = caches_of(node)
        self._leading = 1 if caches else 2  # the axes that run over tokens
        self.sizes = (1, node.out.shape[0]) if caches else node.out.shape[:2]
        self.tables = [steps.dense(table) for table in node.inputs[-3:]] if caches else []
        self.caches: list[View | None] = [None, None]
        for index, cache in enumerate(caches):
            offset, nbytes = node.attrs["places"][index]
            own = self.caches[index] = steps.view(cache).sliced((cache.shape[0], nbytes), (0, offset), (1, 1))
            own.buffer.is_state = True

    def _by_token(self, value: Value) -> Shape:
        return product(value.shape[: self._leading]), *value.shape[self._leading :]

    def input(self, value: Value) -> View:
        view, shape = self._steps.view(value), self._by_token(value)
        return view.reshaped(shape) or self._steps.dense(view, shape)

    def features(self, value: Value) -> View:
        return self._steps.with_adjacent_columns(self.input(value))

    def output(self, value: Value) -> View | None:
        return self._steps.allocate(value, self._by_token(value)) if self._steps.used(value) else None


@lowers(CAUSAL_CONV, PAGED_CONV)
def _causal_conv(steps: Steps, node: Node) -> None:
    call, (x, taps) = _Call(steps, node), node.inputs[:2]
    inputs = [call.features(x), steps.dense(taps), *call.tables]
    steps.call("causal_conv", [call.output(node.out), *call.caches], inputs, *call.sizes, node.attrs["swish"])


@lowers(DELTA_RULE, PAGED_DELTA_RULE)
def _delta_rule(steps: Steps, node: Node) -> None:
    call, state = _Call(steps, node), node.inputs[6]
    inputs = [*map(call.features, node.inputs[:3]), *map(call.input, node.inputs[3:6]), state and steps.dense(state)]
    outputs = [call.output(node.out), None, None]
    if node.primitive is DELTA_RULE:
        _, recalled, last_state = node.outputs
        outputs[1:] = call.output(recalled), steps.allocate(last_state) if steps.used(last_state) else None
    steps.call("delta_rule", [*outputs, *call.caches], [*inputs, *call.tables], *call.sizes)
