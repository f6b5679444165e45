"""Tiny models that give sparse vectors, or a vector for each token."""

import numpy as np
import safetensors.numpy

from .models import change, word_piece, write_bert, write_files

VOCABULARY = word_piece().get_vocab_size()


def _write_body(folder, architecture, **more):
    """BERT, with these further weights and no modules."""
    weights = safetensors.numpy.load_file(write_bert(folder, "rerank") / "model.safetensors")
    random = np.random.default_rng(0)
    weights |= {name: (random.normal(mean, 0.3, shape)).astype(np.float32) for name, (mean, *shape) in more.items()}
    return change(write_files(folder, {"model.safetensors": weights}), "config.json", architectures=[architecture])


def write_splade(folder, strategy="max", **more):
    head = {
        "cls.predictions.transform.dense.weight": (0, 32, 32),
        "cls.predictions.transform.LayerNorm.weight": (0, 32),
        "cls.predictions.bias": (-3, VOCABULARY),
    }
    kinds = {"": "MLMTransformer", "1_SpladePooling": "SpladePooling"}
    files = {
        "modules.json": [{"path": path, "type": f"sentence_transformers.{kind}"} for path, kind in kinds.items()],
        "1_SpladePooling/config.json": {"pooling_strategy": strategy},
    }
    return write_files(_write_body(folder, "BertForMaskedLM", **head | more), files)


def write_colbert(folder):
    metadata = {"query_token_id": "query", "doc_token_id": "passage", "query_maxlen": 13, "doc_maxlen": 53}
    return write_files(
        _write_body(folder, "HF_ColBERT", **{"linear.weight": (0, 8, 32)}), {"artifact.metadata": metadata}
    )
