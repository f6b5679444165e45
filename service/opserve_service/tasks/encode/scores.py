"""From a model's logits to scores, labels and entities."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opserve.text import Scores, TextConfig
from opserve.wire import Array

_OUTSIDE = "O"


def scores_of(logits: Array, kind: Scores) -> Array:
    """Along the last axis. In float64, where confident scores stay apart."""
    x = logits.astype(np.float64)
    if kind == "sigmoid":
        x = np.exp(-np.logaddexp(0, -x))
    elif kind == "softmax":
        x = np.exp(x - x.max(-1, keepdims=True))
        x /= x.sum(-1, keepdims=True)
    return x


def best_first(logits: Array, count: int | None) -> list[int]:
    return list(np.argsort(-logits, kind="stable")[:count].tolist())


def labels_of(logits: Array, labels: Sequence[str], kind: Scores, top_k: int | None) -> list[dict[str, Any]]:
    scores = scores_of(logits, kind).tolist()
    return [{"label": labels[index], "score": scores[index]} for index in best_first(logits, top_k)]


def entities_of(logits: Array, config: TextConfig, text: str, offsets: Array) -> list[dict[str, Any]]:
    """As transformers' "simple" strategy: a token joins the one before it if their tags agree, unless it is a B-."""
    scores, (starts, ends) = scores_of(logits, config.scores), offsets.tolist()
    best_scores = scores.max(-1).tolist()
    groups: list[tuple[str, list[int]]] = []
    for token, best in enumerate(scores.argmax(-1).tolist()):
        label = config.labels[best]
        tag = label[2:] if label.startswith(("B-", "I-")) else label
        if label.startswith("B-") or not groups or groups[-1][0] != tag:
            groups.append((tag, []))
        groups[-1][1].append(token)
    entities = []
    for _, tokens in groups:
        label = config.labels[scores[tokens[0]].argmax()].split("-", 1)[-1]
        start, end, score = starts[tokens[0]], ends[tokens[-1]], sum(best_scores[i] for i in tokens) / len(tokens)
        if label != _OUTSIDE:
            entities.append({"label": label, "text": text[start:end], "start": start, "end": end, "score": score})
    return entities
