"""Keeps compiled the graphs that come with calls, so that sending one again costs little."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from ..compiler.graph import Graph, parse_graph
from ..core.cache import Cache
from ..core.ir import SMALL, small_key
from ..core.limits import Limits
from ..core.tensors import Spec, Stored, Tensor, Untyped, dtype_of
from .compiled import CompiledGraph, NotQuick
from .feeds import as_constant

_MOST_GRAPHS = 64
_BYTES_A_CHARACTER = 100  # roughly what a compiled graph takes for each character of its text


class SentGraph(NamedTuple):
    key: Hashable
    compiled: CompiledGraph
    nbytes: int  # what it holds before any constant is folded


class SentGraphs:
    """They are weighed in bytes, and together hold no more than one call may."""

    def __init__(
        self, limits: Limits, compile: Callable[[Graph, Mapping[str, Stored | Untyped]], CompiledGraph]
    ) -> None:
        self._limits, self._compile = limits, compile
        self._cache: Cache[SentGraph] = Cache(limits.memory_bytes)

    def find(self, graph: Mapping[str, Any], quick: bool) -> tuple[SentGraph, dict[str, Tensor]]:
        """The graph, and its large inline constants. Those are fed like inputs: hashing them to recognise the graph
        would cost more than packing them saves."""
        given = graph.get("constants", {}) if isinstance(graph, Mapping) else None
        if not isinstance(given, Mapping):
            parse_graph(graph, self._limits)  # raises
            given = {}
        own: dict[str, Stored | Untyped] = {}
        inline: dict[str, Tensor] = {}
        for name, item in given.items():
            tensor = as_constant(name, item)
            if isinstance(tensor, Stored | Untyped):
                own[name] = tensor
            elif tensor.size <= SMALL:
                own[name] = Stored(small_key(tensor), tensor)
            else:
                inline[name] = tensor
        specs = {name: Spec(dtype_of(x), x.shape) for name, x in inline.items()}
        structure = repr([item for item in graph.items() if item[0] != "constants"])
        key: Hashable = (structure, *specs.items(), *[(name, x.key) for name, x in own.items()])
        if sent := self._cache.get(key):
            return sent, inline
        if quick:
            raise NotQuick
        # The cache must neither keep a request's memory alive nor see it change.
        own = {name: _detached(x) for name, x in own.items()}
        compiled = self._compile(parse_graph({**graph, "constants": own | specs}, self._limits), own)
        compiled.verify(specs)
        nbytes = _BYTES_A_CHARACTER * len(structure) + sum(
            x.array.nbytes for x in own.values() if isinstance(x, Untyped)
        )
        return self.keep(SentGraph(key, compiled, nbytes)), inline

    def keep(self, sent: SentGraph) -> SentGraph:
        """Weighs it anew, with the constants that it has folded so far."""
        nbytes = sent.nbytes + sum(sent.compiled.weights().values())
        return self._cache.put(sent.key, sent, max(nbytes, self._limits.memory_bytes // _MOST_GRAPHS))


def _detached(constant: Stored | Untyped) -> Stored | Untyped:
    if isinstance(constant, Untyped):
        return Untyped(constant.array.copy())
    return Stored(constant.key, constant.array.copy()) if constant.array.size <= SMALL else constant
