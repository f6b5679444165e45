"""The rows of the recurrent ops, and what those mean, token by token."""

import numpy as np
from numpy import inf, nan

from .case import Drawn, Given, case
from .references import reference


@reference
def causal_conv(x, filters, bias=0, mask=None, activation="none"):
    x = x if mask is None else np.where(mask[..., None], x, 0)
    out = np.zeros_like(x) + bias
    for at in range(x.shape[1]):
        for back in range(min(filters.shape[1], at + 1)):
            out[:, at] += filters[:, -1 - back] * x[:, at - back]
    return out / (1 + np.exp(-out)) if activation == "swish" else out


@reference
def gated_delta_rule(q, k, v, decay, beta, state=0, mask=None, scale=None, normalize=False, with_state=False):
    if normalize:
        q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    q, k = (x.repeat(v.shape[2] // x.shape[2], 2) for x in (q, k))
    q = q * (max(q.shape[3], 1) ** -0.5 if scale is None else scale)
    out, state = np.zeros_like(v), np.zeros((len(v), v.shape[2], k.shape[3], v.shape[3])) + state
    for row, at in np.argwhere(np.ones(v.shape[:2]) if mask is None else mask):
        state[row] *= np.exp(decay[row, at])[:, None, None]
        error = v[row, at] - np.einsum("hk,hkv->hv", k[row, at], state[row])
        state[row] += np.einsum("h,hk,hv->hkv", beta[row, at], k[row, at], error)
        out[row, at] = np.einsum("hk,hkv->hv", q[row, at], state[row])
    return (out, state) if with_state else out


def delta_rule(batch, length, key_heads, heads, depth, value_depth, **more):
    """Keys are short and nothing grows, as in a model."""
    keys = Drawn(batch, length, key_heads, depth, low=-(max(depth, 1) ** -0.5), high=max(depth, 1) ** -0.5)
    operands = {
        "q": Drawn(*keys.shape),
        "k": keys,
        "v": Drawn(batch, length, heads, value_depth),
        "decay": Drawn(batch, length, heads, low=-0.3, high=0),
        "beta": Drawn(batch, length, heads, low=0, high=1),
    }
    return case("gated_delta_rule", **operands | more)


def recurrent_rows():
    mask = np.array([[0, 0, 1, 1, 0, 1, 1], [1, 1, 1, 1, 1, 0, 0]])
    yield case("causal_conv", x=Drawn(2, 70, 19), filters=Drawn(19, 4), activation="swish")
    yield case("causal_conv", x=Drawn(2, 7, 3), filters=Drawn(3, 3), bias=Drawn(3), mask=mask)
    yield case("causal_conv", x=Drawn(1, 12, 5), filters=Drawn(5, 9), bias=Drawn(5), activation="swish")
    yield case("causal_conv", x=Drawn(1, 2, 1030), filters=Drawn(1030, 1))
    yield case("causal_conv", x=Drawn(2, 3, 4), filters=Drawn(4, 0), bias=Drawn(4))
    yield case("causal_conv", x=Drawn(2, 0, 4), filters=Drawn(4, 2))
    yield case("causal_conv", x=Given([[[1], [nan], [2], [3], [inf]]]), filters=Given([[1, -1]]))

    yield delta_rule(1, 35, 1, 1, 21, 83, normalize=True)
    yield delta_rule(2, 7, 2, 2, 3, 5, state=Drawn(2, 2, 3, 5), mask=mask, scale=0.7, with_state=True)
    yield delta_rule(1, 16, 2, 4, 8, 16, with_state=True)
    yield delta_rule(1, 0, 1, 1, 2, 3, state=Drawn(1, 1, 2, 3), with_state=True)
    yield delta_rule(1, 2, 1, 1, 0, 3)
    yield delta_rule(1, 4, 1, 1, 4, 4, decay=Given([[[-1], [-inf], [0], [-200]]]))
    yield delta_rule(1, 3, 1, 1, 2, 2, v=Given([[[[1, 2]], [[3, 4]], [[nan, 5]]]]))
