"""What the text routes must give: the tokenizer's own truncation, and one plain call of the graph for each text."""

import random

import numpy as np
from tokenizers import Tokenizer

from tests.support.models import WORDS

ODD_TEXTS = ["", " ", "Café naïve", "東京 \U0001f600 emoji", "a\x00b\r\nc", "[SEP] the cat", "word " * 500, "x" * 3000]


def sentences(count, most_words=40, seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices([*WORDS, "xyzzy"], k=draw.randint(1, most_words))) for _ in range(count)]


def encoded(folder, *texts, side="right"):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(64, direction=side)
    return tokenizer.encode(*texts)


def run(client, name, encoding, mask=None):
    rows = {"input_ids": encoding.ids, "attention_mask": mask or encoding.attention_mask}
    inputs = {key: np.int64([row]) for key, row in (rows | {"token_type_ids": encoding.type_ids}).items()}
    [output] = client.graph(name).run(inputs).values()
    return output[0]
