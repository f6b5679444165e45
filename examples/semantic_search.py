"""Semantic search as one registered graph: MiniLM, mean pooling, and the best matches in a stored matrix.

pip install -c constraints.txt onnx huggingface_hub tokenizers
python examples/semantic_search.py [URL]
"""

import sys

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import opserve

MODEL = "Xenova/all-MiniLM-L6-v2"
DOCUMENTS = [
    "Knead the dough and let it rise overnight.",
    "The central bank raised interest rates again.",
    "A flat tyre can be patched in ten minutes.",
    "Jupiter has more than ninety moons.",
    "Puppies need a walk several times a day.",
]
QUESTIONS = ["How do I make bread?", "My bicycle has a puncture", "Why is my mortgage dearer?"]

tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
tokenizer.enable_padding()


def tokens(texts: list[str]) -> dict[str, list[list[int]]]:
    rows = tokenizer.encode_batch(texts)
    return {
        "input_ids": [row.ids for row in rows],
        "attention_mask": [row.attention_mask for row in rows],
        "token_type_ids": [row.type_ids for row in rows],
    }


g = opserve.Graph()
hidden = g.include(opserve.from_onnx(hf_hub_download(MODEL, "onnx/model.onnx")))["last_hidden_state"]
real = g.unsqueeze(g.cast(g["attention_mask"], to="float32"), [-1])
mean = g.reduce_sum(hidden * real, [1], keepdims=False) / g.reduce_sum(real, [1], keepdims=False)
embedding = g.output("embedding", g.lp_normalization(mean))

with opserve.Client(*sys.argv[1:]) as client:
    matrix = client.run(g, tokens(DOCUMENTS))["embedding"]
    scores, indices = g.top_k(embedding @ g.constant("documents", matrix.T), k=2)
    g.output("scores", scores)
    g.output("indices", indices)
    search = client.register("search", g, batch=True)

    found = search.run(tokens(QUESTIONS))
    for question, best, score in zip(QUESTIONS, found["indices"][:, 0], found["scores"][:, 0], strict=True):
        print(f"{question} -> {DOCUMENTS[best]} ({score:.2f})")
