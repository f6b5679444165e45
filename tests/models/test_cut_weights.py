"""A weight with one row or one element could be repeated to fit. In every family, it is refused by its name."""

from functools import partial

import numpy as np
import pytest

import opserve
from opserve.models.checkpoint import FolderCheckpoint, Weight
from opserve.models.loader import read_model
from tests.support.images import write_clip, write_vit

pytest.importorskip("torch")

from . import decoders, test_hybrids, test_mixtures
from .references import DECODERS, save_random
from .test_families import ENCODERS
from .test_retrieval_families import OWN_SETTINGS

pytestmark = pytest.mark.model

GENERATORS = decoders.MODELS | test_hybrids.MODELS | test_mixtures.MIXTURES
CHOSEN = "gemma-3-1b", "gemma-4-e2b", "gemma-4-26b-a4b", "phi-4-mini", "lfm2.5", "qwen3.5's text model"
CHOSEN += "qwen3-30b-a3b", "granite-3.1-a400m"


def cuts_that_pass(folder):
    """Each weight that the graph reads is cut along each axis in turn, in only one of the layers that are alike."""
    whole, passed = {}, []

    def reading(name=None, axis=None):
        class Cut(FolderCheckpoint):
            def __getitem__(self, key):
                weight = whole[key] = whole.get(key) or super().__getitem__(key)
                return Weight(data := np.take(weight.data, [0], axis), data.shape) if key == name else weight

        return read_model(folder, None, Cut)

    read = reading().constants
    unlike = {"".join(char for char in name if not char.isdigit()): name for name in whole if name in read}
    for name in unlike.values():
        for axis in np.flatnonzero(np.array(whole[name].shape) > 1):
            try:
                reading(name, axis)
                passed.append((name, int(axis)))
            except opserve.Invalid as error:
                assert ".".join(name.split(".")[-2:]).removesuffix(".weight") in error.message, (name, axis)
    return passed


@pytest.mark.parametrize("family", [*ENCODERS, *DECODERS, *OWN_SETTINGS])
def test_classifiers(tmp_path, family):
    save_random(tmp_path, family, "AutoModelForSequenceClassification", **OWN_SETTINGS.get(family, {}))
    # A table of token types may have one row, and a call that looks past it fails.
    assert [cut for cut in cuts_that_pass(tmp_path) if not ("token_type" in cut[0] and cut[1] == 0)] == []


@pytest.mark.parametrize("name", CHOSEN)
def test_generators(tmp_path, monkeypatch, name):
    monkeypatch.setattr(decoders, "MODELS", GENERATORS)
    decoders.save_decoder(tmp_path, name)
    assert cuts_that_pass(tmp_path) == []


@pytest.mark.parametrize("write", [write_vit, write_clip, partial(write_clip, family="siglip")])
def test_models_of_images(tmp_path, write):
    assert cuts_that_pass(write(tmp_path)) == []
