"""The engine: graphs in, arrays out."""

import os
import uuid
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from opserve.context import Context, current_context
from opserve.errors import Invalid

from ._native import pooled_bytes
from .backends.cpu import CpuBackend
from .backends.cuda import open_gpu
from .compiler.backend import PRECISIONS
from .compiler.fold import WeightCache
from .compiler.graph import GradSpec, Graph, InputSpec, find_op, parse_graph, parse_node
from .compiler.measuring import Sample, calibrate
from .compiler.pipeline import Compiler
from .compiler.size_names import with_shared_sizes
from .compiler.variant import Fetches
from .core.cache import Cache
from .core.limits import Limits, usable_cpus
from .core.messages import nearest, quoted
from .core.origin import Origin
from .core.tensors import MAX_RANK, Stored, Tensor, Untyped, dtype_of
from .core.validation import validate
from .runtime.call import Binding, Call, Result
from .runtime.compiled import CompiledGraph, NotQuick
from .runtime.feeds import as_constant, check_inputs, op_feeds
from .runtime.sent_graphs import SentGraphs

_WHOLE = Fetches()


class Engine:
    """Runs ops and graphs on one device. Any number of threads may share it."""

    def __init__(
        self,
        device: str = "cpu",
        threads: int | None = None,
        *,
        isa: str | None = None,
        limits: Limits | None = None,
        weight_cache: WeightCache | None = None,
    ) -> None:
        if threads is not None and not 1 <= threads <= 1024:
            raise Invalid(f"threads must be from 1 to 1024, but is {threads}", "threads")
        self.threads, self.limits = threads or usable_cpus(), limits or Limits()
        cpu = CpuBackend(self.threads, isa or os.environ.get("OPSERVE_ISA"), self.limits)
        cpu.folder.cache = weight_cache
        self._backend = cpu if device == "cpu" else open_gpu(device, cpu.folder, self.limits)
        self.device, self.isa = self._backend.device, cpu.isa
        self.max_cache_bytes = self._backend.max_state_bytes  # for one model's KV cache, or None on the CPU
        self._compiled = partial(_compiled, backend=self._backend, folder=cpu.folder, limits=self.limits)
        # An op is compiled for its real shapes, so it has just one binding, unless its data decides a shape.
        self._ops: Cache[tuple[CompiledGraph, Binding | None]] = Cache(1024)
        self._graphs = SentGraphs(self.limits, self._compiled)

    def run_op(self, op: str, inputs: Mapping[str, Any], attrs: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The op's outputs by name."""
        return self.bind_op(op, inputs, attrs).run().outputs

    def run(
        self,
        graph: Mapping[str, Any] | CompiledGraph,
        inputs: Mapping[str, Any],
        *,
        outputs: list[str] | None = None,
        constants: Mapping[str, Any] | None = None,
        grad: Mapping[str, Any] | None = None,
    ) -> Result:
        """Runs a graph. `outputs` picks any named values, and `constants` replaces constants for this call."""
        return self.bind(graph, inputs, outputs=outputs, constants=constants, grad=grad).run()

    def bind_op(
        self, op: str, inputs: Mapping[str, Any], attrs: Mapping[str, Any] | None = None, *, quick: bool = False
    ) -> Call:
        """Like `bind`, for one op."""
        names, feeds = op_feeds(find_op(op), inputs, self.limits.outputs)
        key = (op, repr(attrs), *names, *[(feed, x.dtype, x.shape) for feed, x in feeds.items()])
        if known := self._ops.get(key):
            compiled, binding = known
            return Call(compiled, binding, feeds, True) if binding else compiled.bind(_WHOLE, feeds, quick)
        if quick:
            raise NotQuick
        node = parse_node(find_op(op), names, attrs or {}, None, Origin(op))
        compiled = self._compiled(Graph({feed: _declared(feed, x) for feed, x in feeds.items()}, {}, [node], []), {})
        call = compiled.bind(_WHOLE, feeds)
        self._ops.put(key, (compiled, None if call.binding.data_sizes else call.binding), 1 + call.steps // 8)
        return call

    def bind(
        self,
        graph: Mapping[str, Any] | CompiledGraph,
        inputs: Mapping[str, Any],
        *,
        outputs: list[str] | None = None,
        constants: Mapping[str, Any] | None = None,
        grad: Mapping[str, Any] | None = None,
        quick: bool = False,
    ) -> Call:
        """Checks and plans a call without running it. With `quick`, it raises `NotQuick` rather than take more than
        the fraction of a millisecond that new sizes cost a small graph that is compiled."""
        sent = None
        if not isinstance(graph, CompiledGraph):
            sent, inline = self._graphs.find(graph, quick)
            graph, constants = sent.compiled, {**inline, **(constants or {})}
        if outputs is not None and not (isinstance(outputs, list | tuple) and all(isinstance(x, str) for x in outputs)):
            raise Invalid("outputs must be a list of names", "outputs")
        fetches, seed = _WHOLE if outputs is None else Fetches(tuple(outputs)), None
        if grad is not None:
            spec = validate(GradSpec, grad, "grad")
            fetches, seed = Fetches(fetches.outputs, spec.of, tuple(spec.wrt)), spec.seed
        feeds = graph.feeds(inputs, constants, seed)
        try:
            return graph.bind(fetches, feeds, quick)
        finally:
            if sent and not quick:  # binding may have folded constants, even if it then failed
                self._graphs.keep(sent)

    def compile(
        self,
        graph: Mapping[str, Any],
        *,
        precision: str | None = None,
        padding_mask: str | None = None,
        batch: bool = False,
        sample: Sample = (),
    ) -> CompiledGraph:
        """Verifies a graph that will be called often, and folds and packs its constants, which must not change.
        With `batch`, it also tries to prove that calls may share a run: see `batching.batchable`. int4 measures the
        graph's activations on `sample`: the inputs of a few typical calls, all of the same shapes."""
        if precision not in (None, *PRECISIONS):
            known = f"{', '.join(map(quoted, PRECISIONS[:-1]))} or {quoted(PRECISIONS[-1])}"
            raise Invalid(f"precision must be {known}, but is {quoted(precision)}", "options.precision")
        if precision == "int4" and not sample:
            reason = "int4 measures a model's activations on text, and this graph has no tokenizer"
            raise Invalid(f"{reason}; use int8, which measures nothing", "options.precision")
        parsed = parse_graph(graph, self.limits)
        if padding_mask is not None and padding_mask not in parsed.inputs:
            message = f"the graph has no input {quoted(padding_mask)}.{nearest(padding_mask, parsed.inputs)}"
            raise Invalid(message, "options.padding_mask")
        constants = {name: as_constant(name, given) for name, given in parsed.constants.items()}
        own = {
            name: x if isinstance(x, Stored | Untyped) else Stored(uuid.uuid4().hex, x) for name, x in constants.items()
        }
        compiled = self._compiled(parsed, own, precision=precision, padding_mask=padding_mask, batch=batch)
        with Context(current_context().cancel):  # weights have a budget of their own, so nothing is reserved
            compiled.verify({})
            if self._backend.precision(precision) == "int4":
                sample = [{name: x for name, x in inputs.items() if name in parsed.inputs} for inputs in sample]
                for inputs in sample:
                    check_inputs(parsed, compiled.feeds(inputs, None, None), set(parsed.inputs))
                compiled.compiler = replace(compiled.compiler, calibration=calibrate(compiled.compiler, sample))
            compiled.prepare()
        return compiled

    @property
    def pooled_bytes(self) -> int:
        """The host's memory that this process keeps for later calls."""
        return pooled_bytes()


def _compiled(graph: Graph, constants: Mapping[str, Stored | Untyped], **fields: Any) -> CompiledGraph:
    """`fields` are the rest of the `Compiler`'s."""
    return CompiledGraph(with_shared_sizes(Compiler(graph, constants, **fields)))


def _declared(name: str, tensor: Tensor) -> InputSpec:
    if len(tensor.shape) > MAX_RANK:
        raise Invalid(
            f"a tensor may have at most {MAX_RANK} axes, but {name} has {len(tensor.shape)}", f"inputs.{name}"
        )
    return InputSpec.model_construct(dtype=dtype_of(tensor), shape=list(tensor.shape))
