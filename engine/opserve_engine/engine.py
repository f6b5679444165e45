"""The engine: graphs in, arrays out."""

import os
import uuid
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from . import _native
from .backends.base import PRECISIONS
from .backends.cpu import CpuBackend
from .backends.cuda import open_gpu
from .cache import Cache
from .call import Binding, Call, Result
from .compiled import CompiledGraph, Effort, NotCached
from .compiler.fold import WeightCache
from .compiler.graph import GradSpec, Graph, InputSpec, find_op, parse_graph, parse_node
from .compiler.pipeline import Compiler, Fetches
from .compiler.size_names import with_shared_sizes
from .context import Context, checkpoint, current_context
from .errors import Invalid, nearest, path, quoted, validate
from .feeds import op_feeds
from .ir import SMALL, Origin, small_key
from .limits import Limits, usable_cpus
from .tensors import MAX_RANK, Spec, Stored, Tensor, Untyped, as_tensor, dtype_of

_WHOLE = Fetches()
_MOST_SENT_GRAPHS = 64
_BYTES_A_CHARACTER = 100  # roughly what a compiled graph takes for each character of its text


class _SentGraph(NamedTuple):
    """A graph that came with a call."""

    key: Hashable
    compiled: CompiledGraph
    nbytes: int  # what it holds before any constant is folded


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
        # An op is compiled for its real shapes, so it has just one binding, unless its data decides a shape.
        self._ops: Cache[tuple[CompiledGraph, Binding | None]] = Cache(1024)
        # Graphs that came with calls are weighed in bytes, and together hold no more than one call may.
        self._graphs: Cache[_SentGraph] = Cache(self.limits.memory_bytes)
        self._hits = self._misses = 0

    def run_op(self, op: str, inputs: Mapping[str, Any], attrs: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The op's outputs by name."""
        return self._bind_op(op, inputs, attrs, Effort.ANY).run().outputs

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
        return self._bind(graph, inputs, outputs, constants, grad, Effort.ANY).run()

    def bind_op(
        self, op: str, inputs: Mapping[str, Any], attrs: Mapping[str, Any] | None = None, *, cached_only: bool = False
    ) -> Call | None:
        """Like `bind`, for one op."""
        try:
            return self._bind_op(op, inputs, attrs, Effort.CACHED if cached_only else Effort.ANY)
        except NotCached:
            return None

    def bind(
        self,
        graph: Mapping[str, Any] | CompiledGraph,
        inputs: Mapping[str, Any],
        *,
        outputs: list[str] | None = None,
        constants: Mapping[str, Any] | None = None,
        grad: Mapping[str, Any] | None = None,
        cached_only: bool = False,
        or_quick: bool = False,
    ) -> Call | None:
        """Checks and plans a call without running it. With `cached_only`, gives None rather than take any time;
        `or_quick` then allows the fraction of a millisecond that new sizes cost a small graph that is compiled."""
        effort = Effort.ANY if not cached_only else Effort.QUICK if or_quick else Effort.CACHED
        try:
            return self._bind(graph, inputs, outputs, constants, grad, effort)
        except NotCached:
            return None

    def compile(
        self,
        graph: Mapping[str, Any],
        *,
        precision: str | None = None,
        padding_mask: str | None = None,
        batch: bool = False,
    ) -> CompiledGraph:
        """Verifies a graph that will be called often, and folds and packs its constants, which must not change.
        With `batch`, it also tries to prove that calls may share a run: see `batching.batchable`."""
        if precision not in (None, *PRECISIONS):
            known = f"{', '.join(map(quoted, PRECISIONS[:-1]))} or {quoted(PRECISIONS[-1])}"
            raise Invalid(f"precision must be {known}, but is {quoted(precision)}", "options.precision")
        parsed = parse_graph(graph, self.limits)
        if padding_mask is not None and padding_mask not in parsed.inputs:
            message = f"the graph has no input {quoted(padding_mask)}.{nearest(padding_mask, parsed.inputs)}"
            raise Invalid(message, "options.padding_mask")
        constants = {name: _constant(name, given) for name, given in parsed.constants.items()}
        own = {
            name: x if isinstance(x, Stored | Untyped) else Stored(uuid.uuid4().hex, x) for name, x in constants.items()
        }
        compiled = self._compiled(parsed, own, precision=precision, padding_mask=padding_mask, batch=batch)
        with Context(current_context().cancel):  # weights have a budget of their own, so nothing is reserved
            compiled.verify({})
            compiled.prepare()
        return compiled

    def stats(self) -> dict[str, int]:
        plans = len(self._ops) + len(self._graphs)
        return {
            "plan_hits": self._hits,
            "plan_misses": self._misses,
            "plans": plans,
            "pooled_bytes": _native.pooled_bytes(),
        }

    def _compiled(self, graph: Graph, constants: Mapping[str, Stored | Untyped], **options: Any) -> CompiledGraph:
        compiler = Compiler(graph, constants, self._backend, self._backend.folder, self.limits, **options)
        return CompiledGraph(with_shared_sizes(compiler))

    def _counted(self, call: Call) -> Call:
        self._hits += call.cached
        self._misses += not call.cached
        return call

    def _bind_op(self, name: str, inputs: Mapping[str, Any], attrs: Mapping[str, Any] | None, effort: Effort) -> Call:
        names, feeds = op_feeds(find_op(name), inputs, self.limits.outputs)
        key = (name, repr(attrs), *names, *[(feed, x.dtype, x.shape) for feed, x in feeds.items()])
        if known := self._ops.get(key):
            compiled, binding = known
            return self._counted(
                Call(compiled, binding, feeds, True) if binding else compiled.bind(_WHOLE, feeds, effort)
            )
        if effort is not Effort.ANY:
            raise NotCached
        node = parse_node(find_op(name), names, attrs or {}, None, Origin(name))
        compiled = self._compiled(Graph({feed: _declared(feed, x) for feed, x in feeds.items()}, {}, [node], []), {})
        call = compiled.bind(_WHOLE, feeds)
        self._ops.put(key, (compiled, None if call.binding.data_sizes else call.binding), 1 + call.steps // 8)
        return self._counted(call)

    def _bind(
        self,
        graph: Mapping[str, Any] | CompiledGraph,
        inputs: Mapping[str, Any],
        outputs: list[str] | None,
        constants: Mapping[str, Any] | None,
        grad: Mapping[str, Any] | None,
        effort: Effort,
    ) -> Call:
        sent = None
        if not isinstance(graph, CompiledGraph):
            sent, inline = self._cached_graph(graph, effort)
            graph, constants = sent.compiled, {**inline, **(constants or {})}
        if outputs is not None and not (isinstance(outputs, list | tuple) and all(isinstance(x, str) for x in outputs)):
            raise Invalid("outputs must be a list of names", "outputs")
        fetches, seed = Fetches(None if outputs is None else tuple(outputs)), None
        if grad is not None:
            spec = validate(GradSpec, grad, "grad")
            fetches, seed = Fetches(fetches.outputs, spec.of, tuple(spec.wrt)), spec.seed
        feeds = graph.feeds(inputs, constants, seed)
        try:
            return self._counted(graph.bind(fetches, feeds, effort))
        finally:
            if sent and effort is Effort.ANY:  # binding may have folded constants, even if it then failed
                self._keep(sent)

    def _keep(self, sent: _SentGraph) -> _SentGraph:
        nbytes = sent.nbytes + sum(sent.compiled.weights().values())
        return self._graphs.put(sent.key, sent, max(nbytes, self.limits.memory_bytes // _MOST_SENT_GRAPHS))

    def _cached_graph(self, graph: Mapping[str, Any], effort: Effort) -> tuple[_SentGraph, dict[str, Tensor]]:
        """The graph, and its large inline constants. Those are fed like inputs: hashing them to recognise the graph
        would cost more than packing them saves."""
        given = graph.get("constants", {}) if isinstance(graph, Mapping) else None
        if not isinstance(given, Mapping):
            parse_graph(graph, self.limits)  # raises
            given = {}
        own: dict[str, Stored | Untyped] = {}
        inline: dict[str, Tensor] = {}
        for name, item in given.items():
            tensor = _constant(name, item)
            if isinstance(tensor, Stored | Untyped):
                own[name] = tensor
            elif tensor.size <= SMALL:
                own[name] = Stored(small_key(tensor), tensor)
            else:
                inline[name] = tensor
        specs = {name: Spec(dtype_of(x), x.shape) for name, x in inline.items()}
        structure = repr([item for item in graph.items() if item[0] != "constants"])
        key: Hashable = (structure, *specs.items(), *[(name, x.key) for name, x in own.items()])
        if sent := self._graphs.get(key):
            return sent, inline
        if effort is not Effort.ANY:
            raise NotCached
        # The cache must neither keep a request's memory alive nor see it change.
        own = {name: _detached(x) for name, x in own.items()}
        compiled = self._compiled(parse_graph({**graph, "constants": own | specs}, self.limits), own)
        compiled.verify(specs)
        nbytes = _BYTES_A_CHARACTER * len(structure) + sum(
            x.array.nbytes for x in own.values() if isinstance(x, Untyped)
        )
        return self._keep(_SentGraph(key, compiled, nbytes)), inline


def _constant(name: str, given: Any) -> Stored | Untyped | np.ndarray[Any, Any]:
    checkpoint()
    where = path("constants", str(name))
    tensor = as_tensor(given, where)
    if isinstance(tensor, Spec):
        raise Invalid(f"the constant {quoted(name)} has no data", where)
    return Stored(given.key, tensor) if isinstance(given, Stored) and not isinstance(tensor, Untyped) else tensor


def _detached(constant: Stored | Untyped) -> Stored | Untyped:
    if isinstance(constant, Untyped):
        return Untyped(constant.array.copy())
    return Stored(constant.key, constant.array.copy()) if constant.array.size <= SMALL else constant


def _declared(name: str, tensor: Tensor) -> InputSpec:
    if len(tensor.shape) > MAX_RANK:
        raise Invalid(
            f"a tensor may have at most {MAX_RANK} axes, but {name} has {len(tensor.shape)}", f"inputs.{name}"
        )
    return InputSpec.model_construct(dtype=dtype_of(tensor), shape=list(tensor.shape))
