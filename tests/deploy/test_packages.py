"""The two distributions ship the same SDK, and the server's is built as it should be."""

import sys
import tomllib
from pathlib import Path

import pytest

import opserve
from opserve_engine import _native
from tests.deploy.support import ROOT

SERVER, CLIENT = (
    tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"] for folder in (".", "clients/python")
)


def test_the_version_is_the_same_everywhere():
    assert SERVER["version"] == CLIENT["version"] == opserve.__version__


def test_the_server_requires_all_that_the_sdk_does():
    assert SERVER["requires-python"] == CLIENT["requires-python"]
    assert set(CLIENT["dependencies"]) <= set(SERVER["dependencies"])
    assert CLIENT["optional-dependencies"].items() <= SERVER["optional-dependencies"].items()


@pytest.mark.skipif(sys.platform != "linux", reason="looks for a section of an ELF file")
def test_the_installed_extension_keeps_its_symbols():
    has_symbols = b"\0.symtab\0" in Path(_native.__file__).read_bytes()
    assert has_symbols
