"""The two distributions ship the same SDK."""

import tomllib

import opserve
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
