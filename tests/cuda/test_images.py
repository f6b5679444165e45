"""The towers of image models on the device, against the CPU."""

from functools import partial

import numpy as np
import pytest

import opserve
from tests.support.images import SIDE, picture, write_clip, write_vit


@pytest.mark.parametrize("write", [write_vit, write_clip, partial(write_clip, family="siglip")])
def test_images_get_what_the_cpu_gives(engine, cpu, tmp_path, write):
    graph = opserve.from_pretrained(write(tmp_path))
    form, name = {key: value for key, value in graph.to_dict().items() if key != "text"}, graph.text.image_output
    inputs = {"pixels": np.stack([picture(seed, (SIDE, SIDE)) for seed in range(2)])}
    mask = "attention_mask" if write is write_clip else None
    inputs |= {mask: np.ones((2, 1), np.int64)} if mask else {}
    ours, theirs = (
        x.run(x.compile(form, batch=True, padding_mask=mask), inputs, outputs=[name]) for x in (engine, cpu)
    )
    np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-4, atol=1e-4)
