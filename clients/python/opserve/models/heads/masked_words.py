"""The head by which a masked language model scores each word of its vocabulary, at each token."""

from collections.abc import Iterator
from typing import NamedTuple

from ..._graph import Value
from ...errors import Invalid
from ..layers import ACTIVATIONS, activation
from ..transformer import Transformer

# A batch's logits for this many words stay in the cache until they are pooled.
_WORDS_A_PART = 1024


class _Layout(NamedTuple):
    dense: str
    norm: str
    decoder: str
    bias: str  # the layer that holds the decoder's, if that is tied
    activation_key: str | None  # or it is always GELU


_PREDICTIONS = "cls.predictions.decoder", "cls.predictions", "hidden_act"
_LAYOUTS = (
    _Layout("cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm", *_PREDICTIONS),
    _Layout("cls.predictions.transform.dense", "cls.predictions.transform.layer_norm", *_PREDICTIONS),
    _Layout("lm_head.dense", "lm_head.layer_norm", "lm_head.decoder", "lm_head", None),
    _Layout("lm_head.dense", "lm_head.norm", "lm_head.decoder", "lm_head", None),
    _Layout("vocab_transform", "vocab_layer_norm", "vocab_projector", "vocab_projector", "activation"),
    _Layout("head.dense", "head.norm", "decoder", "decoder", "classifier_activation"),
)


def word_logits(model: Transformer, hidden: Value) -> Iterator[Value]:
    """[batch, length, words], for a part of the vocabulary at a time."""
    layout = next((x for x in _LAYOUTS if model.has(f"{x.dense}.weight") and model.has(f"{x.norm}.weight")), None)
    if layout is None:
        raise Invalid("the checkpoint lacks the head of a masked language model, by which SPLADE scores words")
    g, config = model.graph, model.config
    act = activation(config, layout.activation_key, "gelu") if layout.activation_key else ACTIVATIONS["gelu"]
    epsilon = config.number("norm_eps", 1e-5, above=0) if layout.decoder == "decoder" else _epsilon(model)
    x = model.layer_norm(act(model.linear(hidden, layout.dense)), layout.norm, epsilon)
    is_tied = config.get("tie_word_embeddings", True) and not model.has(f"{layout.decoder}.weight")
    decoder = model.token_embeddings if is_tied else layout.decoder
    model.check_width(decoder, 0, model.vocabulary, "vocab_size")
    weight = model.weight(f"{decoder}.weight")
    bias = model.bias(layout.decoder if model.has(f"{layout.decoder}.bias") else layout.bias)
    for start in range(0, model.vocabulary, _WORDS_A_PART):
        words = slice(start, start + _WORDS_A_PART)
        logits = g.matmul(x, weight[words], transpose_b=True)
        yield logits if bias is None else logits + bias[words]


def _epsilon(model: Transformer) -> float:
    return model.config.number("layer_norm_eps", 1e-12, above=0)
