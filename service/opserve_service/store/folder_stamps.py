"""Tells that a model's files are as they were, without reading them."""

import hashlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from opserve.errors import Invalid
from opserve.models.adapters import local_base

from .indexes import SETTLED_SECONDS


def stamp_of_source(source: str) -> str | None:
    """Changes with any file in the folder, or in that of an adapter's base.

    None if it cannot tell, as for files that have only just been written.
    """
    try:
        base = local_base(Path(source))
        files = {path: os.stat(path) for path in sorted([*_files(source), *(_files(str(base)) if base else ())])}
    except (OSError, Invalid):
        return None
    # Unlike the time of a file's contents, the time of its status cannot be set back, as `cp -p` and images do.
    if any(time.time() - status.st_ctime < SETTLED_SECONDS for status in files.values()):
        return None
    stamps = [(path, x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for path, x in files.items()]
    return hashlib.sha256(ascii(stamps).encode()).hexdigest()[:32]


def _files(path: str) -> Iterator[str]:
    """Links are followed, as the reader follows them. A circle of them ends in an OSError."""
    if not os.path.isdir(path):
        yield path
        return
    for name in os.listdir(path):
        if not name.startswith("."):
            yield from _files(os.path.join(path, name))
