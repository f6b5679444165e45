"""Retrieval models of published shapes with random weights: the server, beside peers that run in process.

    python -m benchmarks.retrieval [MODEL...]

All have MiniLM's tokenizer, and read the same paragraphs. The peers run in float32, on batches sorted by length.
"""

import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import sentence_transformers as st
import torch
import transformers
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.multi_vector_encoder.modules import MultiVectorMask

import opserve

from .libraries import onnx_session
from .report import figure, print_listing
from .servers import KEY, opserve_server
from .text import MODEL, paragraphs

QUERY = "How are exceptions raised and handled?"
TEXTS, PEERS_BATCH, ROUNDS = 16, 4, 2
PRECISIONS, PEERS = ("float32", "int8"), ("sentence-transformers", "ONNX Runtime")


@dataclass(frozen=True)
class Shape:
    kind: str  # sentence-transformers' class
    head: str  # and transformers'
    model_type: str
    settings: dict[str, Any]


def _sizes(layers: int, width: int, heads: int, inner: int, **more: Any) -> dict[str, Any]:
    keys = "num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size"
    return dict(zip(keys, (layers, width, heads, inner), strict=True)) | more


_RELATIVE = {"relative_attention": True, "position_buckets": 256, "pos_att_type": "p2c|c2p", "share_att_key": True}
_DEBERTA = _sizes(12, 384, 6, 1536, position_biased_input=False, norm_rel_ebd="layer_norm", num_labels=1, **_RELATIVE)
_GEMMA = _sizes(24, 768, 3, 1152, num_key_value_heads=1, sliding_window=512, use_bidirectional_attention=True)
_QWEN = _sizes(7, 1024, 16, 3072, num_key_value_heads=8, head_dim=128, tie_word_embeddings=True)
SHAPES = {
    "nomic-embed": Shape("SentenceTransformer", "AutoModel", "nomic_bert", {}),
    "gte-base": Shape("SentenceTransformer", "AutoModel", "gte", {}),
    "EmbeddingGemma": Shape("SentenceTransformer", "AutoModel", "gemma3_text", _GEMMA),
    "DeBERTa-v3-xsmall": Shape("CrossEncoder", "AutoModelForSequenceClassification", "deberta-v2", _DEBERTA),
    "Qwen3-Reranker-quarter": Shape("CrossEncoder", "AutoModelForCausalLM", "qwen3", _QWEN),  # 7 of 0.6B's 28 layers
    "SPLADE-DistilBERT": Shape("SparseEncoder", "AutoModelForMaskedLM", "distilbert", {}),
    "ColBERT-small": Shape("MultiVectorEncoder", "AutoModel", "bert", _sizes(12, 384, 12, 1536)),
}


def _made(shape: Shape, folder: Path) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, model_input_names=["input_ids", "attention_mask"])
    config = transformers.AutoConfig.for_model(shape.model_type, vocab_size=len(tokenizer), **shape.settings)
    torch.manual_seed(0)
    body = getattr(transformers, shape.head).from_config(config)
    if shape.kind == "SparseEncoder":  # so that, as after training, about a hundred words have a weight
        torch.nn.init.constant_(body.get_output_embeddings().bias, -2)
    body.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if shape.kind != "MultiVectorEncoder":
        return getattr(st, shape.kind)(str(folder), device="cpu")
    by_token: dict[str, Any] = {"module_input_name": "token_embeddings"}
    after = Dense(config.hidden_size, 96, False, None, **by_token), MultiVectorMask(), Normalize(**by_token)
    return st.MultiVectorEncoder(modules=[Transformer(str(folder)), *after], device="cpu")


def _exported(model: Any, inputs: list[Any], path: Path, threads: int) -> Callable[[], Any]:
    output = {"CrossEncoder": "scores", "MultiVectorEncoder": "token_embeddings"}.get(type(model).__name__)
    names = ["input_ids", "attention_mask"]
    example = model.preprocess(inputs[:2])

    class Whole(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *given: Any) -> Any:
            return self.model({**example, **dict(zip(names, given, strict=True))})[output or "sentence_embedding"]

    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        axes = {name: {0: "batch", 1: "length"} for name in names}
        given = tuple(example[name] for name in names)
        torch.onnx.export(Whole().eval(), given, path, input_names=names, dynamic_axes=axes, dynamo=False)
    session = onnx_session(str(path), threads)

    def run() -> list[Any]:
        batches = (model.preprocess(inputs[at : at + PEERS_BATCH]) for at in range(0, len(inputs), PEERS_BATCH))
        return [session.run(None, {name: batch[name].numpy() for name in names})[0] for batch in batches]

    return run


@contextmanager
def ways(shape: Shape, threads: int) -> Iterator[dict[str, Callable[[], Any]]]:
    """Each has run once."""
    texts = sorted(paragraphs()[:TEXTS], key=len, reverse=True)
    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory() as root, opserve_server(threads) as server:
        model, client = _made(shape, Path(root, "body")), opserve.Client(server.url, api_key=KEY)
        model.save(f"{root}/model", create_model_card=False)
        is_reranker, found = shape.kind == "CrossEncoder", dict[str, Callable[[], Any]]()
        for precision in PRECISIONS:
            client.register(precision, opserve.from_pretrained(f"{root}/model"), precision=precision)
            call = partial(client.rerank, precision, QUERY) if is_reranker else partial(client.embed, precision)
            found[precision] = partial(call, texts)
        inputs = [(QUERY, text) for text in texts] if is_reranker else list[Any](texts)
        found[PEERS[0]] = partial(model.predict if is_reranker else model.encode, inputs, batch_size=PEERS_BATCH)
        found[PEERS[1]] = _exported(model, inputs, Path(root, "model.onnx"), threads)
        for way in found.values():
            way()
        yield found


def timed(name: str, found: dict[str, Callable[[], Any]]) -> list[str]:
    best = dict.fromkeys(found, np.inf)
    for _ in range(ROUNDS):
        for key, way in found.items():
            time.sleep(0.2)  # until the last one's threads stop spinning
            start = time.perf_counter()
            way()
            best[key] = min(best[key], time.perf_counter() - start)
    ratios = (f"{min(map(best.__getitem__, PEERS)) / best[precision]:.2f}×" for precision in PRECISIONS)
    return [name, *(figure(1000 * seconds) for seconds in best.values()), *ratios]


def main(names: list[str]) -> None:
    def lines() -> Iterator[list[str]]:
        for name in names or SHAPES:
            with ways(SHAPES[name], os.cpu_count() or 1) as found:
                yield timed(name, found)

    columns = ["Model", *PRECISIONS, *PEERS, *(f"{precision} against the best peer" for precision in PRECISIONS)]
    print_listing(f"Retrieval: milliseconds for {TEXTS} paragraphs", columns, lines())


if __name__ == "__main__":
    main(sys.argv[1:])
