"""A model's files, in a folder."""

import json
from pathlib import Path, PurePosixPath
from typing import Any

from ..errors import Invalid
from .settings import Settings


class Folder:
    hub_id: str | None = None
    revision: str | None = None

    def __init__(self, root: Path) -> None:
        self.root = root
        self.presumed_absent: set[str] = set()  # what the Hub's cache does not know of, under HF_HUB_OFFLINE

    def __contains__(self, name: str) -> bool:
        return self._has(_inside(name))

    def require_absent(self, name: str) -> None:
        """For a file that such a model usually has, and without which it would give other results."""
        if _inside(name) in self.presumed_absent:
            raise Invalid(f"it is not known whether the model has {name}")

    def path(self, name: str) -> Path:
        if name not in self:
            raise Invalid(f"the model has no {name}")
        return self._fetch(_inside(name))

    def text(self, name: str) -> str:
        try:
            return self.path(name).read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise Invalid(f"{name} cannot be read: {error}") from None

    def json(self, name: str) -> Any:
        try:
            return json.loads(self.path(name).read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise Invalid(f"{name} cannot be read as JSON: {error}") from None

    def settings(self, name: str) -> Settings:
        """Empty if there is no such file."""
        return Settings(self.json(name) if name in self else {}, self.title(name))

    def title(self, name: str) -> str:
        """What an error calls a file."""
        return name

    def _has(self, name: str) -> bool:
        return (self.root / name).is_file()

    def _fetch(self, name: str) -> Path:
        return self.root / name


def _inside(name: str) -> str:
    """Some files give the names of others, which must not lead out of the folder."""
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts:
        raise Invalid(f"the model refers to {name}, which is outside its folder")
    return str(path)
