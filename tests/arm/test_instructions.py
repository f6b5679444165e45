"""Emulation cannot time a kernel, so this reads the instructions of the tiles that use Arm's dot product."""

import re
import subprocess
from collections import Counter

import pytest

from opserve_engine import Engine, _native

pytestmark = pytest.mark.skipif("dotprod" not in _native.instruction_sets(), reason="needs Arm's dot product")


@pytest.fixture(scope="module")
def inner_loops():
    """Of each tile of four rows, by its type: from its first dot product to its last."""
    command = ["aarch64-linux-gnu-objdump", "--disassemble", "--demangle", "--no-show-raw-insn", _native.__file__]
    loops = {}
    for function in subprocess.run(command, capture_output=True, text=True, check=True).stdout.split("\n\n"):
        tile = re.search(r"multiply_tile<opserve::dotprod::(\w+<true.*?>), 4>", function.partition("\n")[0])
        if tile:
            lines = re.findall(r":\t(.*)", function)
            dots = [at for at, line in enumerate(lines) if line.startswith("sdot")]
            loops[tile[1]] = lines[dots[0] : dots[-1] + 1]
    return loops


def test_it_is_chosen_with_no_option():
    assert Engine().isa == "dotprod"


def test_no_tile_spills_and_each_takes_activations_by_lane(inner_loops):
    assert len(inner_loops) == 7  # int8, int4, and five kinds of codes in blocks
    for tile, lines in inner_loops.items():
        assert [line for line in lines if re.search(r"\b[qv]\d+.*\[sp", line)] == [], tile
        assert all(line.endswith("]") for line in lines if line.startswith("sdot")), tile


def test_dot_products_are_most_of_the_arithmetic(inner_loops):
    for tile, lines in inner_loops.items():
        counts = Counter(line.split()[0] for line in lines if re.match(r"\w+\tv\d", line))
        assert counts["sdot"] / counts.total() > (0.85 if tile == "Int8Tile<true, false>" else 0.5), (tile, counts)
