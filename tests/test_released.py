"""A program written against a release keeps working: nothing public goes, or changes incompatibly.

tests/released/__init__.py says how to add a release.
"""

import json
from pathlib import Path

import pytest

from tests.released import in_process, served
from tests.released.compare import breaks

FOLDER = Path(__file__).parent / "released"


def test_every_releases_surface_stands(server):
    surface = in_process.surface() | served.surface(server.http)
    releases = {file.stem: json.loads(file.read_text()) for file in FOLDER.glob("*.json")}
    faults = [f"since {version}, {fault}" for version, old in releases.items() for fault in breaks(old, surface)]
    assert releases and not faults, "\n".join(faults)


@pytest.mark.parametrize(
    ("before", "after", "fault"),
    [
        ("a b=1", "a b=1 c=2 * d=3", None),
        ("a * b", "a b=1", None),
        ("a /", "renamed", None),
        ("* a b", "* b a", None),
        ("a b", "a", "no longer takes b"),
        ("a", "renamed=1", "no longer takes a"),
        ("a **kwargs", "a", "no longer takes **kwargs"),
        ("a b=1", "a c=2 b=1", "takes b in another way"),
        ("a b", "a * b", "takes b in another way"),
        ("a", "a /", "takes a in another way"),
        ("a=1", "a=2", "has another default for a: 2, not 1"),
        ("a=1", "a", "has another default for a: None, not 1"),
        ("a", "a * b", "now requires b"),
    ],
)
def test_which_changes_of_parameters_are_breaks(before, after, fault):
    found = breaks({"f": {"takes": before.split()}}, {"f": {"takes": after.split()}})
    assert list(found) == ([f"f {fault}"] if fault else [])


def test_a_removal_is_a_break_and_an_addition_is_not():
    fewer, more = {"a": {"has": ["x"]}}, {"a": {"has": ["x", "y"]}, "b": {}}
    assert list(breaks(fewer, more)) == []
    assert list(breaks(more, fewer)) == ["a no longer has y", "b is gone"]
