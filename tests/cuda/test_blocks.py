"""Weights that come quantized in blocks."""

import pytest

from tests.engine.graphs import normal
from tests.engine.table.blocks import dequantized, random_blocks
from tests.engine.test_block_products import assert_decodes, assert_near, multiplier

pytestmark = pytest.mark.usefixtures("memory")


@pytest.mark.parametrize(("precision", "tolerance"), [(None, 3e-7), ("int8", 2e-3)])
def test_a_product_has_the_dequantized_weights(engine, precision, tolerance):
    stored, x = random_blocks("q5_k", 40, 512), normal(5, 512)
    assert_near(multiplier(engine, stored, "q5_k", precision)(x), x, dequantized(stored, "q5_k"), tolerance)


def test_a_decoder_looks_up_and_multiplies_a_tied_table(engine):
    assert_decodes(engine, None, 2e-3)
