"""Published tokenizers come out of a GGUF file's metadata as they went in."""

import json
import random

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from opserve.models.gguf.file import Metadata
from opserve.models.gguf.tokenizer import read_tokenizer
from tests.support.gguf_files import vocabulary_of

pytestmark = pytest.mark.model

PARTS = [*"abcXYZ019 \n\r\t'.,é東🙂½²٣\u0301\u00a0", " the", "'s", "   ", "<|im_end|>", "<|endoftext|>"]


@pytest.mark.parametrize(
    ("name", "kind"), [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("distilbert/distilgpt2", "gpt-2")]
)
def test_the_tokens_are_the_originals(name, kind):
    original = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    keys = {"tokenizer.ggml.pre": kind, "tokenizer.ggml.add_bos_token": False}
    tokenizer, _ = read_tokenizer(Metadata(vocabulary_of(json.loads(original.to_str())) | keys, "tokenizer.ggml."), "")
    rng = random.Random(0)
    for text in ("".join(rng.choices(PARTS, k=30)) for _ in range(1000)):
        assert tokenizer.encode(text).ids == original.encode(text).ids
