"""Files that are slow to make, kept in the user's cache folder. Delete that folder to have them made again."""

import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from platformdirs import user_cache_path

FOLDER = user_cache_path("opserve-benchmarks")


def prepared(name: str, write: Callable[[Path], object]) -> Path:
    """The file or folder of this name. It appears only once it is whole."""
    path = FOLDER / name
    if not path.exists():
        print(f"Preparing {path}", file=sys.stderr)
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as scratch:
            write(partial := Path(scratch, path.name))
            partial.replace(path)
    return path
