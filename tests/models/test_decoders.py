"""Gemma, Phi-3, Granite and SmolLM3 against transformers, on small random models."""

import pytest

torch = pytest.importorskip("torch")

from .decoders import MODELS, save_decoder  # noqa: E402
from .test_families import assert_same_logits  # noqa: E402

pytestmark = pytest.mark.model


@pytest.mark.parametrize("published_layout", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_logits(tmp_path, name, published_layout):
    assert_same_logits(tmp_path, save_decoder(tmp_path, name, published_layout), "generate")
