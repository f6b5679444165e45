"""A mixture of experts: a router chooses a few feed-forwards for each token, and weighs their results."""

from typing import TYPE_CHECKING, Any, NamedTuple

from .._graph import Value
from ..errors import Invalid
from .layers import Activation, Layers

if TYPE_CHECKING:
    from .gguf import GgufModel


class Routing(NamedTuple):
    shares: Value  # [batch, length, experts for each token], like the next
    chosen: Value
    experts: int  # how many there are


def route(layers: Layers, x: Value, router: str, used: int, normalized: bool = True) -> Routing:
    """The shares are a softmax of the router's scores: over the chosen experts if `normalized`, or else over all."""
    if used > (count := layers.rows(f"{router}.weight")):
        raise Invalid(f"the config gives each token {used} experts, but {router} has only {count} to choose from")
    g, scores = layers.graph, layers.product(x, router)
    best, chosen = g.top_k(scores if normalized else g.softmax(scores), k=used)
    return Routing(g.softmax(best) if normalized else best, chosen, count)


def mixture(layers: Layers, x: Value, routing: Routing, activate: Activation, gate_up: str, down: str) -> Value:
    """Of gated feed-forwards. `gate_up` and `down` are their stacked weights, as transformers names them."""
    g = layers.graph

    def product(rows: Value, name: str) -> Value:
        return g.expert_matmul(rows, _stack(layers, name, routing.experts), routing.chosen, transpose_b=True)

    rows = g.unsqueeze(x, axes=[2])
    if layers.has(gate_up) or layers.has(f"{gate_up}.lora_A"):
        gate, up = g.split(product(rows, gate_up), axis=-1, num_outputs=2)
    else:
        gate, up = (product(rows, gate_up.replace("gate_up", part)) for part in ("gate", "up"))
    return g.squeeze(g.unsqueeze(routing.shares, axes=[2]) @ product(activate(gate) * up, down), axes=[2])


def experts_from_gguf(file: "GgufModel", layer: str) -> dict[str, Any]:
    """Their settings. It also gives their stacks the names that they have under `layer` in a checkpoint."""
    parts = "gate_up", "gate", "up", "down"
    file.tensors.rename({f"{layer}.{part}_proj": f"blk.{{}}.ffn_{part}_exps.weight" for part in parts})
    file.harmless += ["expert_feed_forward_length", "expert_shared_feed_forward_length"]  # the tensors show these
    return {
        "num_experts": file.metadata.size("expert_count"),
        "num_experts_per_tok": file.metadata.size("expert_used_count"),
    }


def _stack(layers: Layers, name: str, count: int) -> Value:
    """[count, outputs, inputs]. A checkpoint may hold `experts.up_proj` apart, as `experts.0.up_proj.weight` and on."""
    if layers.has(name):
        if len(shape := layers.shape(name)) != 3 or shape[0] != count:
            raise Invalid(f"{name} is {list(shape)}, but its router calls for a stack of {count} matrices")
        return layers.weight(name)
    layer, _, part = name.rpartition(".")
    parts = ["gate_proj", "up_proj"] if part == "gate_up_proj" else [part]
    names = [f"{layer}.{index}.{own}.weight" for index in range(count) for own in parts]
    shape = count, len(parts) * layers.rows(names[0]), *layers.shape(names[0])[1:]
    return layers.adapted(layers.graph.reshape(layers.joined(names), list(shape)), name, shape)
