"""Turns a decoder's graph into one step of generation: new tokens of many sequences, packed, over a paged KV cache."""

from collections.abc import Container, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from opserve.errors import Invalid

from ..core.ir import Node, Primitive, Value, schedule
from ..core.messages import quoted
from ..core.origin import Origin, on_behalf_of
from ..core.sizes import Atom, Dim, Size, Undecided, fixed, mentions
from ..core.tensors import DTYPES
from ..ops.attention import ATTENTION
from ..ops.indexing import gather
from ..ops.layout import swap, view_as
from ..ops.quantization import DEQUANTIZE_BLOCKS
from ..ops.recurrent import CAUSAL_CONV, DELTA_RULE, RECURRENT, token_inputs
from .cache_layout import CHUNKS, PAGE_TOKENS, PAGES, CacheLayout, LayerKind, Need, Place
from .channels_last import keep_channels_last
from .data_sizes import DataDependentSize
from .graph import Graph
from .key_biases import with_biased_keys
from .matching import operands
from .pipeline import Compiler
from .rewrite import Uses, rewrite
from .rows import Unproved, prove_rows_independent
from .simplify import simplify
from .trace import Tracer

# The values that a decoder's graph must name.
IDS, MASK, POSITIONS, HIDDEN, LOGITS = "input_ids", "attention_mask", "position_ids", "last_hidden_state", "logits"
# A graph may name these too. A sequence of more tokens than the constant SHORT_CONTEXT is LONG, and may be computed
# differently from its first token on, as with LongRoPE. A step is fed LONG for each token.
SHORT_CONTEXT, LONG = "short_context", "is_long"
# An encoder-decoder has this input too: a sequence's source, of fixed sizes, which tokens read only by attending to it.
SOURCE = "input_features"
# What a step is fed besides ids, positions and caches. SAMPLED has the tokens whose logits are wanted, and
# SAMPLED_CHUNKS is CHUNKS for those tokens alone.
SAMPLED, SAMPLED_CHUNKS = "sampled tokens", "sampled chunks"
# Each feed's first size has the feed's name, but the PAGES of all kinds are equally long.
LENGTHS = {name: Atom(name) for name in (IDS, CHUNKS, PAGES, SAMPLED, SAMPLED_CHUNKS)}

# (q [T, H, D], k [T, Hk, D], v [T, Hk, Dv], cache [pages, bytes], chunks, pages) -> [T, H, Dv]
# Writes k and v to the cache, which is state, and then each token attends to its sequence up to itself, or to the last
# `left` tokens before it. Its keys and values have `nbytes` of each page, from `offset` on, for numbers of `held_as`.
# Its work depends on the chunks' positions, which binding does not see. It reads no page that lies before its window.
# With a `source` of more than 0 it is given no k and v, and every token attends to so many that WRITE_SOURCE has left.
PAGED_ATTENTION = Primitive("paged_attention")
# (no q, k, v, cache, chunks, pages) -> []. With the same attrs, it writes the keys and values of one whole source.
WRITE_SOURCE = Primitive("write_source", flops=lambda node: node.inputs[1].count + node.inputs[2].count)
# As their plain forms, with tokens on axis 0 and no first state. Five more inputs come last: the caches of states and
# of notes, the chunks, and those caches' block tables. `places` has the node's (offset, nbytes) in a page of each. A
# chunk reads the two pages that it goes on from, and writes those that are listed for its own tokens.
PAGED_CONV = Primitive(CAUSAL_CONV.name, flops=CAUSAL_CONV.flops)
PAGED_DELTA_RULE = Primitive(DELTA_RULE.name, flops=DELTA_RULE.flops)


class Reach(NamedTuple):
    """Of one layer's attention."""

    pair_flops: int  # for one query and key
    left: int  # how far back it looks, or -1
    source: int  # how many keys it has, if they are the source's

    def flops(self, start: int, end: int) -> int:
        mean_keys = (start + end + 1) // 2
        keys = self.source or (mean_keys if self.left < 0 else min(mean_keys, self.left + 1))
        return self.pair_flops * (end - start) * keys


@dataclass(frozen=True)
class StepGraph:
    logits: Value  # [sampled tokens, vocabulary]
    kinds: tuple[LayerKind, ...]
    layers: list[Reach]
    short_context: int | None
    source: Value | None  # the input, for a batch of 1
    encoded: list[Value]  # computing these fills a source's page


def step_graph(compiler: Compiler) -> StepGraph:
    """Raises `Invalid` unless the graph's tokens meet only in attention and in recurrent ops."""
    try:
        source = _source(compiler.graph)
        logits, hidden, sampled, inputs = _trace(compiler, source)
        nodes = schedule([hidden])
        encoder = _of_source_alone(nodes, source, inputs.values())
        attentions = [node for node in nodes if node.primitive is ATTENTION and node.out not in encoder]
        recurrences = [node for node in nodes if node.primitive in RECURRENT and node.out not in encoder]
        if not attentions and not recurrences:
            raise Unproved("it has no attention")
        paged = _Pager(attentions, recurrences, inputs[MASK], encoder, compiler)
        logits, hidden, sampled = rewrite([logits, hidden, sampled], paged.attention, paged.recurrence)
        if source and any(source in node.inputs for node in schedule([logits])):
            raise Unproved(f"its tokens read {quoted(SOURCE)} other than by attending to it")
        _prove_tokens_independent(logits, hidden, sampled, inputs)
    except (Unproved, Undecided) as reason:
        raise Invalid(f"the graph cannot generate: {str(reason) or 'it needs real sizes'}") from None
    results = rewrite([logits], replaced=_sampled_early(sampled))
    logits, *encoded = simplify(compiler.folder.fold(simplify([*results, *paged.writes]), small_only=True))
    layers = [Reach(_pair_flops(node), node.attrs["left"], paged.source_keys(node)) for node in attentions]
    encoded = simplify(keep_channels_last(encoded))
    return StepGraph(logits, paged.layout.kinds, layers, _short_context(compiler), source if encoded else None, encoded)


def _source(graph: Graph) -> Value | None:
    if (spec := graph.inputs.get(SOURCE)) is None:
        return None
    sizes = [size for size in spec.shape[1:] if isinstance(size, int)]
    if len(sizes) != len(spec.shape) - 1:
        raise Unproved(f"{quoted(SOURCE)} must have fixed sizes after its batch")
    return Value(spec.dtype, (1, *sizes), name=SOURCE)


def _of_source_alone(nodes: Sequence[Node], source: Value | None, by_token: Iterable[Value]) -> set[Value]:
    """The encoder's values."""

    def made_from(roots: Iterable[Value]) -> set[Value]:
        found = set(roots)
        for node in nodes:
            if not found.isdisjoint(node.inputs):
                found.update(node.outputs)
        return found

    return made_from([source]) - made_from(by_token) if source else set()


def _short_context(compiler: Compiler) -> int | None:
    if (limit := compiler.constants.get(SHORT_CONTEXT)) is None:
        return None
    if limit.array.shape or limit.array.dtype != "int64":
        raise Invalid(f"the graph cannot generate: {quoted(SHORT_CONTEXT)} must be one int64")
    return int(limit.array)


def caches_of(node: Node) -> Sequence[Value]:
    """The inputs that outlive a run."""
    if node.primitive in (PAGED_ATTENTION, WRITE_SOURCE):
        return node.inputs[3:4]
    return node.inputs[-5:-3] if node.primitive in (PAGED_CONV, PAGED_DELTA_RULE) else ()


def _length(name: str) -> Size:
    return Size.of(Atom(name))


def _trace(compiler: Compiler, source: Value | None) -> tuple[Value, Value, Value, dict[str, Value]]:
    """The logits, the hidden states and those of them that are sampled, and the inputs: all with tokens on axis 0."""
    graph, tokens = compiler.graph, _length(IDS)
    names = set(graph.names())
    if missing := [name for name in (POSITIONS, HIDDEN, LOGITS) if name not in names]:
        raise Unproved(f"it has no value named {quoted(missing[0])}")
    if IDS not in graph.inputs or [type(size) for size in graph.inputs[IDS].shape] != [str, str]:
        raise Unproved(f"it needs an input {quoted(IDS)} with two named sizes")
    inputs = {name: Value("int64", (tokens,), name=name) for name in (IDS, POSITIONS, MASK)}
    if SHORT_CONTEXT in compiler.constants:
        inputs[LONG] = Value("bool", (tokens,), name=LONG)
    sizes: dict[str, Dim] = dict(zip(map(str, graph.inputs[IDS].shape), (1, tokens), strict=True))
    fed = {name: view_as(x, (1, tokens)) for name, x in inputs.items()} | ({SOURCE: source} if source else {})
    tracer = Tracer(fed, sizes, compiler.constants, _no_data)

    _run_for(HIDDEN, graph, tracer)
    if tracer.values[HIDDEN].shape[:2] != (1, tokens):
        raise Unproved(f"{quoted(HIDDEN)} must have the sizes of {quoted(IDS)} first")
    hidden = view_as(tracer.values[HIDDEN], tracer.values[HIDDEN].shape[1:])
    sampled = gather(hidden, Value("int64", (_length(SAMPLED),), name=SAMPLED))
    tracer.values[HIDDEN] = view_as(sampled, (1, *sampled.shape))
    _run_for(LOGITS, graph, tracer)
    logits = tracer.values[LOGITS]
    if logits.shape[:-1] != (1, _length(SAMPLED)) or logits.dtype != "float32":
        raise Unproved(f"{quoted(LOGITS)} must be float32, and made from {quoted(HIDDEN)} token by token")
    return view_as(logits, (logits.shape[1], fixed(logits.shape[2]))), hidden, sampled, inputs


def _run_for(name: str, graph: Graph, tracer: Tracer) -> None:
    """Traces what a value needs, back to the values that the tracer has already."""
    unknown = [node for node in graph.nodes if tracer.values.keys().isdisjoint(node.outputs or ())]
    nodes, read = replace(graph, nodes=unknown).needed_for([name])
    if others := sorted((read & graph.inputs.keys()) - tracer.values.keys()):
        raise Unproved(f"it reads the input {quoted(others[0])}")
    tracer.run(nodes)


def _no_data(size: DataDependentSize) -> list[Dim]:
    raise Unproved(f"a shape depends on the values of {quoted(size.name)}")


def _pair_flops(attention: Node) -> int:
    q, _, v = attention.inputs[:3]
    return fixed(q.shape[1] * 2 * (q.shape[3] + v.shape[3]))


def _cache_dtypes(attentions: Sequence[Node], compiler: Compiler) -> dict[Origin, str]:
    results = [node.out for node in attentions]
    rounds = any(node.primitive is DEQUANTIZE_BLOCKS and not node.attrs["exact"] for node in schedule(results))
    precision = compiler.precision or ("int8" if rounds else None)
    if precision not in ("int16", "int8", "int4"):
        return {node.origin: "float32" for node in attentions}
    exact = with_biased_keys(results, precision, compiler.folder)
    return {node.origin: "float32" if node.origin in exact else "float16" for node in attentions}


def _windows(attentions: Sequence[Node], compiler: Compiler) -> dict[int, int | None]:
    """What a layer keeps, by how far back it looks.

    Any kind's cache may grow to the whole budget. A device that allocates caches whole would take that several times
    over, so there all layers are of one kind, and keep what the one that looks furthest does.
    """
    lefts = sorted({node.attrs["left"] for node in attentions})
    if compiler.backend.max_state_bytes is None:
        return {left: None if left < 0 else left for left in lefts}
    return dict.fromkeys(lefts, None if -1 in lefts else max(lefts, default=0))


def _attention_need(attention: Node, held_as: str, window: int | None, source_keys: int) -> Need:
    _, k, v = attention.inputs[:3]
    nbytes = fixed(PAGE_TOKENS * k.shape[1] * (k.shape[3] + v.shape[3])) * DTYPES[held_as].itemsize
    return Need("source", -(-source_keys // PAGE_TOKENS) * nbytes) if source_keys else Need("keys", nbytes, window)


def _recurrence_needs(node: Node) -> list[Need]:
    """The notes on a token are a convolution's input, or each head's key, change and decay. All are float32."""
    if node.primitive is CAUSAL_CONV:
        rows, a_token = node.inputs[1].shape
        state = max(fixed(rows) - 2, 1) * a_token
    else:
        (heads, value_depth), depth = node.out.shape[2:], node.inputs[0].shape[3]
        width = (value_depth + 15) // 16 * 16  # whole vectors
        state, a_token = heads * depth * width, heads * (depth + width + 1)
    return [Need("states", 4 * fixed(state)), Need("notes", 4 * PAGE_TOKENS * fixed(a_token))]


def _contents(value: Value) -> Hashable:
    """Equal for the same view of the same value, however often the graph spells it out."""
    views = []
    while value.node and value.node.primitive.view:
        views.append((value.node.primitive, value.shape, *value.node.attrs.items()))
        value = value.node.inputs[0]
    return value, *views


class _Pager:
    """The rules that replace each node in which tokens meet. They must see the nodes in the order given here."""

    def __init__(
        self,
        attentions: Sequence[Node],
        recurrences: Sequence[Node],
        mask: Value,
        encoder: Container[Value],
        compiler: Compiler,
    ) -> None:
        self._mask, self._encoder, self.layout = mask, encoder, CacheLayout()
        self._writes: dict[Place, Value] = {}
        held_as = _cache_dtypes(attentions, compiler)
        windows = _windows([node for node in attentions if not self.source_keys(node)], compiler)
        shared: dict[Hashable, tuple[str, Place]] = {}  # layers that attend to the same keys keep them once
        attention_places = []
        for node in attentions:
            window, dtype = windows.get(node.attrs["left"]), held_as[node.origin]
            if (key := (*map(_contents, node.inputs[1:3]), window)) not in shared:
                shared[key] = dtype, self.layout.add(_attention_need(node, dtype, window, self.source_keys(node)))
            attention_places.append(shared[key])
        self._attention_places = iter(attention_places)
        self._recurrence_places = iter([list(map(self.layout.add, _recurrence_needs(node))) for node in recurrences])
        self._chunks = _chunks(CHUNKS)

    @property
    def writes(self) -> list[Value]:
        """Of the source's keys and values, once the rules have run."""
        return list(self._writes.values())

    def source_keys(self, attention: Node) -> int:
        """0 unless it attends to the source."""
        k, v = attention.inputs[1:3]
        return fixed(k.shape[2]) if k in self._encoder and v in self._encoder else 0

    def attention(self, node: Node, uses: Uses) -> Value | None:
        if node.primitive is not ATTENTION or node.out in self._encoder:
            return None
        if not (found := next(self._attention_places, None)):
            return None
        (q, k, v, mask, key_mask, *others), attrs, (held_as, place) = node.inputs, node.attrs, found
        if source := self.source_keys(node):
            if any(write.node and write.node.attrs["source"] != source for write in self.writes):
                raise Unproved(f"{node.origin} must attend to as many keys of {quoted(SOURCE)} as the other layers")
            if mask or key_mask or any(others) or (attrs["left"], attrs["right"]) != (-1, -1):
                raise Unproved(f"{node.origin} must attend to all of {quoted(SOURCE)}, with no bias")
        elif mask or any(others) or (key_mask and not self._is_mask(key_mask)) or attrs["right"] != 0:
            raise Unproved(f"{node.origin} must be causal, with no mask but {quoted(MASK)} and no bias")
        lengths = (q, _length(IDS)), (k, source or _length(IDS)), (v, source or _length(IDS))
        if any(x.dtype == "float64" or x.shape[::2] != (1, length) for x, length in lengths):
            raise Unproved(f"{node.origin} must attend among the tokens, in float32 or less")
        q, k, v = (view_as(swap(x, 1, 2), (x.shape[2], x.shape[1], x.shape[3])) for x in (q, k, v))
        cache, pages = self.layout.feeds[place.kind]
        paging = [cache, self._chunks, pages]
        attrs = {name: attrs[name] for name in ("scale", "softcap", "left")}
        attrs |= {"offset": place.offset, "nbytes": place.nbytes, "held_as": held_as}
        attrs |= {"source": source, "key_heads": k.shape[1]}
        if source:
            self._writes[place] = WRITE_SOURCE([None, k, v, *paging], "float32", (0,), **attrs)
        given = [q, None, None] if source else [q, k, v]
        out = PAGED_ATTENTION([*given, *paging], q.dtype, (*q.shape[:2], v.shape[2]), **attrs)
        return swap(view_as(out, (1, *out.shape)), 1, 2)

    def recurrence(self, node: Node, uses: Uses) -> Value | None:
        if node.primitive not in RECURRENT or node.out in self._encoder:
            return None
        if not (places := next(self._recurrence_places, None)):
            return None
        is_conv = node.primitive is CAUSAL_CONV
        if node.out.dtype != "float32" or node.out.shape[:2] != (1, _length(IDS)) or 0 in node.out.shape:
            raise Unproved(f"{node.origin} must run along the tokens, in float32 or less")
        if not is_conv and (node.inputs[-1] or uses[node.outputs[-1]]):
            raise Unproved(f"{node.origin} must neither take nor give a state")
        by_token = [view_as(self._unmasked(x), x.shape[1:]) for x in token_inputs(node)]
        caches, tables = zip(*(self.layout.feeds[place.kind] for place in places), strict=True)
        out = (PAGED_CONV if is_conv else PAGED_DELTA_RULE)(
            [*by_token, node.inputs[-1], *caches, self._chunks, *tables],
            "float32",
            node.out.shape[1:],
            **node.attrs,
            places=tuple((place.offset, place.nbytes) for place in places),
        )
        return view_as(out, node.out.shape)

    def _unmasked(self, value: Value) -> Value:
        """A step has no padding."""
        choice = operands(value, "where")
        return choice[1] if choice and self._is_mask(choice[0]) and choice[1].shape == value.shape else value

    def _is_mask(self, value: Value) -> bool:
        while value.node and (value.node.primitive.view or value.node.primitive.name == "cast"):
            value = value.node.inputs[0]
        return value is self._mask


def _chunks(name: str) -> Value:
    return Value("int64", (_length(name), 4), name=name)


def _prove_tokens_independent(logits: Value, hidden: Value, sampled: Value, inputs: dict[str, Value]) -> None:
    """Cuts the graph at each paged node and where tokens are sampled. Every piece must work token by token."""
    nodes, tokens = schedule([logits]), _length(IDS)
    if any(x is inputs[MASK] for node in nodes for x in node.inputs):
        raise Unproved(f"only {quoted(POSITIONS)}, attention and recurrent ops may read {quoted(MASK)}")
    paged = [node for node in nodes if caches_of(node)]
    cuts = {node.out: Value(node.out.dtype, node.out.shape) for node in paged}
    by_token = [x for node in paged for x in node.inputs if x and x.shape[0] == tokens]
    prove_rows_independent([*inputs.values(), *cuts.values()], rewrite([hidden, *by_token], replaced=cuts), tokens)
    cut = Value(sampled.dtype, sampled.shape)
    prove_rows_independent([cut], rewrite([logits], replaced={sampled: cut}), _length(SAMPLED))


def _last_writer(nodes: Sequence[Node]) -> Node:
    """The paged node after which every token is in the caches: later ones attend to keys that it, or a node that it
    needs, has written."""
    paged = [node for node in nodes if caches_of(node)]
    writers: dict[Hashable, Node] = {}
    for node in paged:
        writers.setdefault((node.inputs[3], node.attrs["offset"]) if node.primitive is PAGED_ATTENTION else node, node)
    *earlier, last = writers.values()
    return last if set(earlier) <= set(schedule([last.out])) else paged[-1]


def _sampled_early(sampled: Value) -> dict[Value, Value]:
    """A replacement for the sampled hidden states, in which no other token is computed once all are in the caches."""
    assert sampled.node
    (hidden, picks), tokens = sampled.node.inputs, _length(IDS)
    nodes, sampled_chunks = schedule([hidden]), _chunks(SAMPLED_CHUNKS)
    last = _last_writer(nodes)
    narrowed = {last.out: gather(last.out, picks)}
    for node in nodes:
        if narrowed.keys().isdisjoint(node.inputs):
            continue
        if any(dim != tokens and mentions(dim, tokens) for x in (*node.inputs, *node.outputs) if x for dim in x.shape):
            return {}  # a reshape has merged the tokens with another axis
        with on_behalf_of(node.origin):
            inputs = [
                narrowed.get(x) or (gather(x, picks, axis=x.shape.index(tokens)) if x and tokens in x.shape else x)
                for x in node.inputs
            ]
            if node.primitive is PAGED_ATTENTION:
                inputs[4] = sampled_chunks
            types = [(x.dtype, [picks.count if dim == tokens else dim for dim in x.shape]) for x in node.outputs]
            narrowed.update(zip(node.outputs, node.primitive.emit(inputs, types, **node.attrs), strict=True))
    return {sampled: narrowed[hidden]}
