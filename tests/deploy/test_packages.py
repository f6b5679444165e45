"""The two distributions ship the same SDK, and the server's is built as it should be."""

import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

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


@pytest.mark.parametrize(
    "versions",
    [{"tokenizers": "0.22.2", "huggingface_hub": "0.36.0"}, {"tokenizers": "0.23.2"}],
    ids=["transformers 4.57", "SGLang 1.0"],
)
def test_it_takes_the_versions_that_its_neighbours_need(versions):
    ranges = {requirement.name: requirement.specifier for requirement in map(Requirement, CLIENT["dependencies"])}
    assert [name for name, version in versions.items() if version not in ranges[name]] == []


@pytest.mark.skipif(sys.platform != "linux", reason="looks for a section of an ELF file")
def test_the_installed_extension_keeps_its_symbols():
    has_symbols = b"\0.symtab\0" in Path(_native.__file__).read_bytes()
    assert has_symbols
