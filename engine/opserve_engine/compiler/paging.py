"""Turns a decoder's graph into one step of generation: new tokens of many sequences, packed, over a paged KV cache."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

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
from .data_sizes import DataDependentSize
from .graph import Graph
from .key_biases import with_biased_keys
from .pipeline import Compiler
from .rewrite import Uses, rewrite
from .rows import Unproved, prove_rows_independent
from .simplify import simplify
from .trace import Tracer

PAGE_TOKENS = 16

# The values that a decoder's graph must name.
IDS, MASK, POSITIONS, HIDDEN, LOGITS = "input_ids", "attention_mask", "position_ids", "last_hidden_state", "logits"
# What a step is fed besides ids and positions. A row of CHUNKS has a chunk's first token in the step, its count of
# tokens, its first position, and where its block table starts in PAGES. SAMPLED has the tokens whose logits are wanted.
# Each kind of layer has a CACHE and PAGES of its own.
CACHE, CHUNKS, PAGES, SAMPLED = "kv cache", "chunks", "block tables", "sampled tokens"
# Each feed's first size has the feed's name, but the PAGES of all kinds are equally long.
LENGTHS = {name: Atom(name) for name in (IDS, CHUNKS, PAGES, SAMPLED)}

# (q [T, H, D], k [T, Hk, D], v [T, Hk, Dv], cache [pages, bytes], chunks, pages) -> [T, H, Dv]
# Writes k and v to the cache, which is state, and then each token attends to its sequence up to itself, or to the last
# `left` tokens before it. The node has `nbytes` of each page to itself, from `offset` on, for numbers of `held_as`. Its
# work depends on the chunks' positions, which binding does not see. It reads no page that lies before its window.
PAGED_ATTENTION = Primitive("paged_attention")


@dataclass(frozen=True)
class LayerKind:
    """The layers that keep the same keys, and so share a cache and a block table."""

    window: int | None  # how many tokens they keep before the next one, if not all
    page_bytes: int
    cache_feed: str
    pages_feed: str

    def first_page(self, position: int) -> int:
        """Of those that the tokens from `position` on need."""
        return 0 if self.window is None else max(0, position - self.window) // PAGE_TOKENS


@dataclass(frozen=True)
class StepGraph:
    logits: Value  # [sampled tokens, vocabulary]
    kinds: tuple[LayerKind, ...]
    # For each layer's attention: its operations for one query and key, and how far back it looks, or -1.
    layers: list[tuple[int, int]]


def step_graph(compiler: Compiler) -> StepGraph:
    """Raises `Invalid` unless attention is the only way in which the graph's tokens meet."""
    try:
        logits, hidden, sampled, inputs = _trace(compiler)
        attentions = [node for node in schedule([hidden]) if node.primitive is ATTENTION]
        if not attentions:
            raise Unproved("it has no attention")
        paged = _Pager(attentions, inputs, compiler)
        logits, hidden, sampled = rewrite([logits, hidden, sampled], paged.rule)
        _prove_tokens_independent(logits, hidden, sampled, inputs)
    except (Unproved, Undecided) as reason:
        raise Invalid(f"the graph cannot generate: {str(reason) or 'it needs real sizes'}") from None
    results = rewrite([logits], replaced=_sampled_early(sampled))
    [logits] = simplify(compiler.folder.fold(simplify(results), small_only=True))
    return StepGraph(
        logits, tuple(paged.kinds.values()), [(_pair_flops(node), node.attrs["left"]) for node in attentions]
    )


def _length(name: str) -> Size:
    return Size.of(Atom(name))


def _trace(compiler: Compiler) -> tuple[Value, Value, Value, dict[str, Value]]:
    """The logits, the hidden states and those of them that are sampled, and the inputs: all with tokens on axis 0."""
    graph, tokens = compiler.graph, _length(IDS)
    names = set(graph.names())
    if missing := [name for name in (POSITIONS, HIDDEN, LOGITS) if name not in names]:
        raise Unproved(f"it has no value named {quoted(missing[0])}")
    if IDS not in graph.inputs or [type(size) for size in graph.inputs[IDS].shape] != [str, str]:
        raise Unproved(f"it needs an input {quoted(IDS)} with two named sizes")
    inputs = {name: Value("int64", (tokens,), name=name) for name in (IDS, POSITIONS, MASK)}
    sizes: dict[str, Dim] = dict(zip(map(str, graph.inputs[IDS].shape), (1, tokens), strict=True))
    tracer = Tracer({name: view_as(x, (1, tokens)) for name, x in inputs.items()}, sizes, compiler.constants, _no_data)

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
    return dict.fromkeys(lefts, None if lefts[0] < 0 else lefts[-1])


def _page_bytes(attention: Node, held_as: str) -> int:
    _, k, v = attention.inputs[:3]
    return fixed(PAGE_TOKENS * k.shape[1] * (k.shape[3] + v.shape[3])) * DTYPES[held_as].itemsize


class _Pager:
    def __init__(self, attentions: Sequence[Node], inputs: dict[str, Value], compiler: Compiler) -> None:
        self._mask = inputs[MASK]
        self._held_as, self._windows = _cache_dtypes(attentions, compiler), _windows(attentions, compiler)
        page_bytes = Counter[int | None]()
        for node in attentions:
            page_bytes[self._windows[node.attrs["left"]]] += _page_bytes(node, self._held_as[node.origin])
        self.kinds = {
            window: LayerKind(window, nbytes, f"{CACHE} {index}", f"{PAGES} {index}")
            for index, (window, nbytes) in enumerate(page_bytes.items())
        }
        chunks = Value("int64", (_length(CHUNKS), 4), name=CHUNKS)
        self._feeds = {
            window: (
                Value("uint8", (_length(kind.cache_feed), kind.page_bytes), name=kind.cache_feed),
                chunks,
                Value("int64", (_length(PAGES),), name=kind.pages_feed),
            )
            for window, kind in self.kinds.items()
        }
        self._offsets = Counter[int | None]()

    def rule(self, node: Node, uses: Uses) -> Value | None:
        if node.primitive is not ATTENTION:
            return None
        (q, k, v, mask, key_mask, *others), attrs = node.inputs, node.attrs
        if mask or any(others) or (key_mask and not self._is_mask(key_mask)) or attrs["right"] != 0:
            raise Unproved(f"{node.origin} must be causal, with no mask but {quoted(MASK)} and no bias")
        if any(x.dtype == "float64" or x.shape[::2] != (1, _length(IDS)) for x in (q, k, v)):
            raise Unproved(f"{node.origin} must attend among the tokens, in float32 or less")
        by_token = [view_as(swap(x, 1, 2), (x.shape[2], x.shape[1], x.shape[3])) for x in (q, k, v)]
        nbytes, window = _page_bytes(node, self._held_as[node.origin]), self._windows[attrs["left"]]
        out = PAGED_ATTENTION(
            [*by_token, *self._feeds[window]],
            q.dtype,
            (*by_token[0].shape[:2], v.shape[3]),
            **{name: attrs[name] for name in ("scale", "softcap", "left")},
            offset=self._offsets[window],
            nbytes=nbytes,
            held_as=self._held_as[node.origin],
        )
        self._offsets[window] += nbytes
        return swap(view_as(out, (1, *out.shape)), 1, 2)

    def _is_mask(self, value: Value) -> bool:
        while value.node and (value.node.primitive.view or value.node.primitive.name == "cast"):
            value = value.node.inputs[0]
        return value is self._mask


def _prove_tokens_independent(logits: Value, hidden: Value, sampled: Value, inputs: dict[str, Value]) -> None:
    """Cuts the graph at each attention and where tokens are sampled. Every piece must work token by token."""
    nodes = schedule([logits])
    if any(x is inputs[MASK] for node in nodes for x in node.inputs):
        raise Unproved(f"only {quoted(POSITIONS)} and attention may read {quoted(MASK)}")
    attentions = [node for node in nodes if node.primitive is PAGED_ATTENTION]
    cuts = {node.out: Value(node.out.dtype, node.out.shape) for node in attentions}
    body = rewrite([hidden, *(x for node in attentions for x in node.inputs[:3])], replaced=cuts)
    prove_rows_independent([*inputs.values(), *cuts.values()], body, _length(IDS))
    cut = Value(sampled.dtype, sampled.shape)
    prove_rows_independent([cut], rewrite([logits], replaced={sampled: cut}), _length(SAMPLED))


def _sampled_early(sampled: Value) -> dict[Value, Value]:
    """A replacement for the sampled hidden states, in which no other token is computed after the last attention."""
    assert sampled.node
    (hidden, picks), tokens = sampled.node.inputs, _length(IDS)
    nodes = schedule([hidden])
    last = [node for node in nodes if node.primitive is PAGED_ATTENTION][-1]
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
            types = [(x.dtype, [picks.count if dim == tokens else dim for dim in x.shape]) for x in node.outputs]
            narrowed.update(zip(node.outputs, node.primitive.emit(inputs, types, **node.attrs), strict=True))
    return {sampled: narrowed[hidden]}
