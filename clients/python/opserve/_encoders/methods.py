"""The client's methods for encoders. A `model` is a graph's name, `name:3` for a version, or its Hub id."""

import base64
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias, TypedDict, Unpack

import numpy as np

from .. import wire
from .._op_calls import Options
from .._transport import ApiRequest, D, Driven, Flow, path, remote
from ..text import encodable
from ..wire import Array
from .images import Image, is_image, with_images_read

Pair: TypeAlias = tuple[str, str] | Mapping[str, str]


class TextOptions(Options, total=False):
    truncate: bool


class Rank(TypedDict):
    index: int
    relevance_score: float


class SparseVector(TypedDict):
    indices: Array
    values: Array


class Encoding(Driven[D]):
    def _post_text(self, route: str, **fields: Any) -> Flow[dict[str, Any]]:
        return (yield from self._driver.send(ApiRequest.call(path(route), encodable(fields)))).document

    @remote
    def embed(
        self,
        model: str,
        texts: str | Image | Iterable[str | Image],
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        **options: Unpack[TextOptions],
    ) -> Flow[Any]:
        """A float32 array with a row for each text or image. A sparse model gives a list of `SparseVector`s instead,
        and one with a vector for each token a list of arrays. One string or image gives one result."""
        fields = {"dimensions": dimensions, "prompt_name": prompt_name, "encoding_format": "base64", **options}
        items = yield from with_images_read(_listed(texts))
        data = (yield from self._post_text("embeddings", model=model, input=items, **fields))["data"]
        if data and not isinstance(data[0]["embedding"], str):
            found = [_from_tensors(entry["embedding"]) for entry in data]
            return found[0] if _is_one(texts) else found
        values = bytearray().join(base64.b64decode(entry["embedding"]) for entry in data)
        vectors = np.frombuffer(values, "<f4")
        return vectors if _is_one(texts) else vectors.reshape(len(data), -1 if data else 0)

    @remote
    def rerank(
        self,
        model: str,
        query: str,
        documents: Iterable[str],
        *,
        instruction: str | None = None,
        top_n: int | None = None,
        raw_scores: bool = False,
        max_tokens_per_doc: int | None = None,
        **options: Unpack[TextOptions],
    ) -> Flow[list[Rank]]:
        """The index and score of each document, the most relevant first."""
        fields = {"top_n": top_n, "raw_scores": raw_scores, "max_tokens_per_doc": max_tokens_per_doc, **options}
        reply = yield from self._post_text(
            "rerank", model=model, query=query, documents=_listed(documents), instruction=instruction, **fields
        )
        return list(reply["results"])

    @remote
    def classify(
        self,
        model: str,
        texts: str | Image | Iterable[str | Pair | Image],
        *,
        top_k: int | None = None,
        candidate_labels: Iterable[str] | None = None,
        hypothesis_template: str | None = None,
        **options: Unpack[TextOptions],
    ) -> Flow[list[Any]]:
        """For each text, pair or image, a list of its labels, best first, or of its entities. One string or image
        gives one list."""
        items = [
            dict(zip(("text", "text_pair"), item, strict=True)) if isinstance(item, tuple | list) else item
            for item in (yield from with_images_read(_listed(texts)))
        ]
        labels = None if candidate_labels is None else _listed(candidate_labels)
        fields = {"top_k": top_k, "candidate_labels": labels, "hypothesis_template": hypothesis_template, **options}
        data = (yield from self._post_text("classify", model=model, input=items, **fields))["data"]
        found = [entry.get("labels", entry.get("entities")) for entry in data]
        return found[0] if _is_one(texts) else found

    @remote
    def tokenize(self, model: str, texts: str | Iterable[str], *, add_special_tokens: bool = True) -> Flow[list[Any]]:
        """For each text, a list of the ids of all its tokens. One string gives one list."""
        reply = yield from self._post_text(
            "tokenize", model=model, input=_listed(texts), add_special_tokens=add_special_tokens
        )
        found = [entry["ids"] for entry in reply["data"]]
        return found[0] if isinstance(texts, str) else found


def _from_tensors(embedding: dict[str, Any]) -> SparseVector | Array:
    def array(form: Any) -> Array:
        return np.array(wire.tensor(form, "embedding"))  # a copy, which may be written to

    if "indices" in embedding:
        return SparseVector(indices=array(embedding["indices"]), values=array(embedding["values"]))
    return array(embedding)


def _is_one(given: object) -> bool:
    return isinstance(given, str) or is_image(given)


def _listed(given: Any) -> list[Any]:
    return [given] if _is_one(given) else list(given)
