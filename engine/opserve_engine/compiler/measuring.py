"""Runs a graph and its gradient on a sample, to learn what int4 needs of each matrix of weights.

Rounding adds noise in proportion to each weight. To second order, what that costs is the noise in a product's result,
squared, times the gradient there, squared. So the sample says how to weigh each input channel before the rotation mixes
them, and which matrices would lose most in 4 bits.

A stack of experts is measured as one matrix. What the sample says of its input then serves the experts that it never
reaches too, and a token's rounded row serves all that it chooses.
"""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opserve.context import current_context
from opserve.mapped import reading
from opserve.progress import counted

from ..core.ir import SMALL, Node, Value, constant, scalar, schedule
from ..core.sizes import Dim, Sizes, fixed
from ..core.tensors import FLOATS, Array, dtype_of
from ..ops.elementwise import ELEMENTWISE, add, convert, div, mul, sub, times
from ..ops.experts import EXPERT_MATMUL
from ..ops.gradients import differentiate
from ..ops.layout import concat, narrow, swap, view_as
from ..ops.norms import softmax
from ..ops.products import MATMUL, as_rows
from ..ops.reductions import reduce, sum_to
from .calibration import SMALLEST_SIDE, Calibration, Recipe, identity
from .data_sizes import DataDependentSize
from .experts import parts_of, routers, side_by_side
from .fold import constant_results
from .patterns import recognize
from .pipeline import Compiler
from .rewrite import rewrite
from .simplify import simplify
from .variant import Fetches

Sample = Sequence[Mapping[str, Array]]
"""The inputs of a few calls, all of the same shapes."""

_NOISE = 0.008  # the squared error of int4's weights, relative to their squares
_LINES_SAMPLED = 128  # of a matrix's rows or columns, to tell the sizes of the others
_EXPERTS_SAMPLED = 16
_FLOOR = 0.1  # of a channel's weight, against the median: a short sample does not wake every channel
# A matrix stays in int8 if it would lose this many times its share, or while the model would lose more than a limit:
# the mean KL divergence of a next token, or for other outputs that of the labels, or one less their cosine.
_OUTSIZED_LOSS = 3
_MOST_TOKEN_LOSS, _MOST_OTHER_LOSS = 0.06, 0.01


class _Energies(NamedTuple):
    """For each input channel of a product, summed over the sample's rows."""

    activations: Array
    """Their squares."""
    felt: Array
    """Their squares, each times how much the output feels noise in its row of the product."""
    weights: Array
    """Their mean square."""


def calibrate(compiler: Compiler, sample: Sample) -> Calibration:
    """The result is kept beside the packed weights, so that a restart does not measure again."""
    output = _output(compiler, sample[0])
    products = _products(output)
    depths = [fixed(product.inputs[1].shape[-2]) for product in products]
    names = [identity(side_by_side(b) if (b := product.inputs[1]).rank == 3 else b) for product in products]
    given = [x.tobytes() for call in sample for x in call.values()]
    key = hashlib.sha256(repr((names, len(schedule([output])), given)).encode()).hexdigest()

    def measure() -> Array:
        factors, losses = _weigh(products, _measure(compiler, output, products, sample))
        return np.concatenate([*factors, losses], dtype=np.float32)

    if not products:
        return Calibration({}, [])
    measured = compiler.folder.remembered(key, Value("float32", (sum(depths) + len(products),)), measure)
    *factors, losses = np.split(measured, np.cumsum(depths))
    sizes = np.array([fixed(product.inputs[1].count) for product in products])
    is_next_token = output.name == "logits" and output.rank == 3 and fixed(output.shape[-1]) >= SMALLEST_SIDE
    read = np.array([fixed(_read_for_a_token(product)) for product in products])
    kept = _kept_in_int8(losses, sizes, read, _MOST_TOKEN_LOSS if is_next_token else _MOST_OTHER_LOSS)

    pairs: dict[Value, tuple[Value, Value]] = {}  # products of one input share its rounded rows
    recipes = {}
    for index, (product, name) in enumerate(zip(products, names, strict=True)):
        own = constant(factors[index], f"{key}:{index}"), constant(1 / factors[index], f"{key}:{index}:inverse")
        recipes[name] = Recipe(*pairs.setdefault(product.inputs[0], own), takes_int4=not kept[index])
    share = f"{kept.sum()} of {len(kept)} matrices, with {sizes[kept].sum() / sizes.sum():.0%} of the weights"
    return Calibration(recipes, [f"{share}, stay in int8, as they would lose too much in int4."] * bool(kept.any()))


def _output(compiler: Compiler, inputs: Mapping[str, Array]) -> Value:
    """The graph's first, as the compiler makes it for these shapes."""

    def read(size: DataDependentSize) -> tuple[int, ...]:
        return size.read(inputs[size.name])

    specs = compiler.graph.inputs
    named = {name: size for key, x in inputs.items() for name, size in zip(specs[key].shape, x.shape, strict=True)}
    sizes = {name: size for name, size in named.items() if isinstance(name, str)}
    tracer = compiler.trace(Fetches(), {key: (dtype_of(x), x.shape) for key, x in inputs.items()}, sizes, read)
    name = compiler.graph.outputs[0]
    [output] = recognize(simplify(compiler.folder.fold(simplify([tracer.value(name)]), small_only=True)), False)
    output.name = name
    return output


def _products(output: Value) -> list[Node]:
    """Those with weights, but for routers, and for weights that their author has quantized."""
    nodes = schedule([output])
    constants, exact = constant_results(nodes)[0], routers(nodes)

    def has_weights(product: Node) -> bool:
        a, b = product.inputs[:2]
        if b not in constants or a in constants or product.origin in exact or b.count == 0:
            return False
        matrix = side_by_side(b) if product.primitive is EXPERT_MATMUL else b
        if matrix.rank != 2 or min(map(fixed, matrix.shape)) < SMALLEST_SIDE:
            return False
        return all(x.dtype in FLOATS for node in schedule([b]) for x in node.inputs if x)

    return [node for node in nodes if node.primitive in (MATMUL, EXPERT_MATMUL) and has_weights(node)]


def _measure(compiler: Compiler, output: Value, products: list[Node], sample: Sample) -> list[_Energies]:
    signs = Value("float32", output.shape, name="\0signs")
    seed = convert(_seed(output, signs), output.dtype)
    grads = differentiate([(output, seed)], [product.out for product in products])
    # Last first, so that each layer's activations are let go as the gradient passes it.
    results = [x for product, grad in reversed([*zip(products, grads, strict=True)]) for x in _energies(product, grad)]

    # As feeds, the weights are read where they lie, and no copy of them is packed. Quantized ones stay constants,
    # or each would be widened for the run and kept for its gradient.
    large = {x for node in schedule(results) for x in node.inputs if x and x.key and fixed(x.count) > SMALL}
    read = {x for x in large if x.dtype != "uint8"}
    feeds = {f"\0{x.key}": np.ascontiguousarray(x.known) for x in read}
    results = rewrite(results, replaced={x: Value(x.dtype, x.shape, name=f"\0{x.key}") for x in read})
    plan = compiler.backend.compile(simplify(results), None, []).bind(Sizes())

    totals, random = [np.zeros(fixed(x.count)) for x in results], np.random.default_rng(0)
    with reading(*feeds.values()):
        for inputs in counted("measuring", sample):
            drawn = random.integers(0, 2, tuple(map(fixed, output.shape)), np.int8).astype(np.float32) * 2 - 1
            found = plan.run({**feeds, **inputs, "\0signs": drawn}, current_context().cancel, None)
            totals = [total + part.reshape(-1) / len(sample) for total, part in zip(totals, found, strict=True)]
    return [_Energies(*totals[at : at + 3]) for at in reversed(range(0, len(totals), 3))]


def _seed(output: Value, signs: Value) -> Value:
    """A random gradient. The mean square of its product with an error in the output is twice that error's loss."""
    y, last, rows = convert(output, "float32"), [output.rank - 1], fixed(output.count) // fixed(output.shape[-1])
    if output.name != "logits":
        seed = div(signs, _root(add(reduce("sum", mul(y, y), last), scalar(1e-30, "float32"))))
    elif output.shape[-1] == 1:  # where a sigmoid is steepest
        seed = times(signs, 0.5)
    else:
        noise = mul(_root(chances := softmax(y)), signs)
        seed = sub(noise, mul(chances, reduce("sum", noise, last)))
    return times(seed, rows**-0.5)


def _root(x: Value) -> Value:
    return ELEMENTWISE["sqrt"]([x], x.dtype, x.shape)


def _energies(product: Node, grad: Value) -> list[Value]:
    a, b = product.inputs[:2]
    activations = _squares(as_rows(a))
    if product.primitive is EXPERT_MATMUL:
        by_row = as_rows(sum_to(reduce("sum", _squares(grad), [grad.rank - 1]), (*a.shape[:-1], 1)))
        weights = _mean_squares(_first_experts(b), 2)
    else:
        by_column, weights = _mean_squares(b, 0), _mean_squares(b, 1)
        by_column = div(by_column, add(reduce("mean", by_column, [1]), scalar(1e-30, "float32")))
        by_row = reduce("sum", mul(_squares(as_rows(grad)), by_column), [1])
    return [reduce("sum", activations, [0]), reduce("sum", mul(activations, by_row), [0]), weights]


def _squares(x: Value) -> Value:
    return mul(x := convert(x, "float32"), x)


def _mean_squares(b: Value, axis: int) -> Value:
    """Along an axis of a matrix, or of all matrices in a stack."""
    lines = narrow(b, axis, 0, min(fixed(b.shape[axis]), _LINES_SAMPLED))
    return reduce("mean", _squares(lines), [*range(b.rank - 2), axis])


def _first_experts(stack: Value) -> Value:
    """Without joining those that lie apart."""
    (_, depth, columns), (parts, counts, transposed) = stack.shape, parts_of(stack)
    count, shape = sum(counts[:_EXPERTS_SAMPLED]), (columns, depth) if transposed else (depth, columns)
    few = view_as(concat(list(parts[:_EXPERTS_SAMPLED]), axis=0), (count, *shape))
    return narrow(swap(few) if transposed else few, 0, 0, min(fixed(count), _EXPERTS_SAMPLED))


def _weigh(products: list[Node], energies: list[_Energies]) -> tuple[list[Array], list[float]]:
    """The factors that make each product's loss least, and that loss. Products of one input share their factors."""
    sharing = defaultdict[Value, list[_Energies]](list)
    for product, own in zip(products, energies, strict=True):
        sharing[product.inputs[0]].append(own)
    factors, losses = [], []
    for product, own in zip(products, energies, strict=True):
        felt = sum(_evened(each.felt) + _evened(each.activations) for each in sharing[product.inputs[0]])
        factor = (felt / sum(_evened(each.weights) for each in sharing[product.inputs[0]])) ** 0.25
        factors.append(factor)
        losses.append(_NOISE / 2 * np.mean(own.weights * factor**2) * np.sum(own.felt / factor**2))
    return factors, losses


def _evened(energy: Array) -> Array:
    """Relative to its median, and never near zero. One that is not finite says nothing."""
    median = np.median(energy) or np.mean(energy)
    return energy / median + _FLOOR if median and np.isfinite(energy).all() else np.ones_like(energy)


def _read_for_a_token(product: Node) -> Dim:
    b: Value = product.inputs[1]
    return b.shape[-2] * b.shape[-1] * (product.out.shape[-2] if product.primitive is EXPERT_MATMUL else 1)


def _kept_in_int8(losses: Array, sizes: Array, read: Array, most_loss: float) -> Array:
    """A matrix's share of the loss is that of the weights that a token reads. By their sizes, a mixture's attention
    would always seem to lose too much."""
    kept = ~np.isfinite(losses)
    losses = np.where(kept, 0, losses)
    kept |= losses / read > _OUTSIZED_LOSS * losses.sum() / read.sum()
    for index in np.argsort(-losses / sizes, kind="stable"):
        if losses[~kept].sum() <= most_loss:
            break
        kept[index] = True
    return kept
