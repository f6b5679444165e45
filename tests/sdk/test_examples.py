"""The examples check their own results, and say so by their exit code."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(example, *arguments):
    done = subprocess.run([sys.executable, EXAMPLES / example, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_encoder_block(server):
    assert "float32[4, 128, 768]" in run("encoder_block.py", server.url)


@pytest.mark.model
def test_training_reverses_sequences(server, tmp_path):
    pytest.importorskip("matplotlib")
    assert "Reversed" in run("train_reverse.py", server.url, "--picture", tmp_path / "reverse.png")
    assert (tmp_path / "reverse.png").read_bytes().startswith(b"\x89PNG")
