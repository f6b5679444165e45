"""The examples that download a model."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.model


def lines_of(example, server):
    path = Path(__file__).parents[2] / "examples" / example
    return subprocess.check_output([sys.executable, path, server.url], text=True).splitlines()


def test_semantic_search(server):
    for line, word in zip(lines_of("semantic_search.py", server), ["dough", "tyre", "bank"], strict=True):
        assert word in line


def test_fine_tuning_releases_a_better_version(server):
    assert lines_of("fine_tune.py", server)[-1].endswith("in version 2: 100%")
