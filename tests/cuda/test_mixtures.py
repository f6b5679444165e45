"""A mixture of experts on the device, against the CPU's float32."""

from contextlib import nullcontext

import numpy as np
import pytest

from opserve_engine import Engine
from opserve_engine.generation import Chunk
from tests.generation.test_mixtures import decoder_of, folder, stacks  # noqa: F401 (fixtures)

from .watch import watching


@pytest.mark.parametrize(("precision", "error"), [(None, 1e-4), ("int8", 0.03)])
def test_a_mixture_generates_and_its_experts_stay_halves(engine, folder, precision, error):  # noqa: F811
    """The prompt has more choices than there are experts, and the next token fewer."""
    ours, theirs = decoder_of(folder, precision, engine), decoder_of(folder, None, Engine(threads=1))
    caches = ours.cache(3), theirs.cache(3)
    for chunk in Chunk(range(5, 45), 0, range(3), 40), Chunk([7], 40, range(3)):
        step, expected = ours.bind(caches[0], [chunk]), theirs.step(caches[1], [chunk])
        with nullcontext() if precision else watching(step.peak_bytes):  # with no GPU, bfloat16 is widened
            errors = np.linalg.norm(step.run() - expected, axis=1) / np.linalg.norm(expected, axis=1)
        assert np.quantile(errors, 0.8 if precision else 1) < error  # rounding sends a few tokens to another expert
    assert sum(ours.weights().values()) < 1.1 * (folder / "model.safetensors").stat().st_size
