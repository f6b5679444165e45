"""Tells one build of a package from another by its code, so that nobody has to keep a number up to date."""

import hashlib
from functools import cache
from pathlib import Path
from types import ModuleType


@cache
def build_of(package: ModuleType) -> str:
    """16 hex digits, which change with any of the package's Python files or native modules."""
    digest = hashlib.sha256()
    for folder in package.__path__:
        for file in sorted(path for path in Path(folder).rglob("*") if path.suffix in (".py", ".so")):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]
