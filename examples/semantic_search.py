"""Semantic search with MiniLM: python examples/semantic_search.py [URL]"""

import sys

import opserve

DOCUMENTS = [
    "Knead the dough and let it rise overnight.",
    "The central bank raised interest rates again.",
    "A flat tyre can be patched in ten minutes.",
    "Jupiter has more than ninety moons.",
    "Puppies need a walk several times a day.",
]
QUESTIONS = ["How do I make bread?", "My bicycle has a puncture", "Why is my mortgage dearer?"]

with opserve.Client(*sys.argv[1:]) as client:
    client.register("search", opserve.from_pretrained("hf://sentence-transformers/all-MiniLM-L6-v2"))
    cosines = client.embed("search", QUESTIONS) @ client.embed("search", DOCUMENTS).T

for question, row in zip(QUESTIONS, cosines, strict=True):
    print(f"{question} -> {DOCUMENTS[row.argmax()]} ({row.max():.2f})")
