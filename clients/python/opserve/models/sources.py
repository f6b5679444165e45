"""What names a model: a folder, a GGUF file, or either of them on the Hugging Face Hub."""

import os
import re
from contextlib import suppress
from pathlib import Path

from ..errors import Invalid, NotFound
from .folder import Folder

_HUB_SOURCE = re.compile(r"hf://(?P<id>[^@]+?)/?(@(?P<revision>.+))?")
_HUB_FILE = re.compile(r"(?P<id>[^/]+/[^/]+)/(?P<name>.+\.gguf)", re.IGNORECASE)
# As a browser shows it, even after it has been taken for a path.
_HUB_PAGE = re.compile(
    r"\b(?:huggingface|hf)\.co/(?P<id>[\w.-]+/[\w.-]+)(?:/(?:blob|resolve)/[^/]+(?P<file>/.+\.gguf))?"
)


def is_gguf(path: Path) -> bool:
    """By its name, or by its first bytes: Ollama names its files for their hashes."""
    if path.suffix.lower() == ".gguf":
        return not path.is_dir()
    if path.is_file():
        with suppress(OSError), path.open("rb") as file:
            return file.read(4) == b"GGUF"
    return False


def locate(source: str | os.PathLike[str]) -> tuple[Folder, str | None]:
    """A model's folder, or the one around a GGUF file with that file's name."""
    if hub := _HUB_SOURCE.fullmatch(os.fspath(source)):
        from .hub import HubFolder  # slow to import, as it brings an HTTP client

        if file := _HUB_FILE.fullmatch(hub["id"]):
            return HubFolder(file["id"], hub["revision"], file["name"]), file["name"]
        if (hub["revision"] or "").lower().endswith(".gguf"):
            raise Invalid(f"{source}: the revision goes last, as in hf://org/name/file.gguf@revision")
        return HubFolder(hub["id"], hub["revision"]), None
    path = Path(source).expanduser()
    if path.is_dir():
        return Folder(path), None
    if not path.exists() and (page := _HUB_PAGE.search(os.fspath(source))):
        raise NotFound(f"that is the address of a page; the model is written hf://{page['id']}{page['file'] or ''}")
    if not is_gguf(path):
        raise NotFound(
            f"{source} is not a folder or a GGUF file. A model on the Hugging Face Hub is written hf://org/name."
        )
    if not path.is_file():
        raise NotFound(
            f"{source}: there is no such file. One on the Hugging Face Hub is written hf://org/name/file.gguf."
        )
    return Folder(path.parent), path.name
