"""A model's files, in a local folder or on the Hugging Face Hub."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub

from ..errors import Invalid, NotFound, OpserveError, Unreachable
from .settings import Settings, unsupported

_HUB_SOURCE = re.compile(r"hf://(?P<id>[^@]+?)/?(@(?P<revision>.+))?")
_HUB_TIMEOUT = 10  # seconds, after which the cache stands in for the Hub
_FIRST_FILES = "config.json", "modules.json"  # every model has one of these at its top


class Folder:
    def __init__(self, root: Path, hub_id: str | None = None, is_offline: bool = False) -> None:
        """One that `is_offline` is as much of a repository as the Hub's cache holds."""
        self._root, self.hub_id, self.is_offline = root, hub_id, is_offline
        self.revision = root.name if hub_id else None  # the Hub's cache names a folder for its commit

    def __contains__(self, name: str) -> bool:
        return (self._root / _inside(name)).is_file()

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
        return Settings(self.json(name) if name in self else {}, name)

    def _fetch(self, name: str) -> Path:
        return self._root / name


class HubFolder(Folder):
    """One commit of a repository. A file is downloaded when it is first read, into the Hub's usual cache."""

    hub_id: str

    def __init__(self, hub_id: str, revision: str | None) -> None:
        with _asking_the_hub(f"hf://{hub_id}" + (f"@{revision}" if revision else "")):
            info = huggingface_hub.model_info(hub_id, revision=revision, timeout=_HUB_TIMEOUT)
            self._names = {file.rfilename for file in info.siblings or []}
            if not (first := next((name for name in _FIRST_FILES if name in self._names), None)):
                raise unsupported(f"hf://{hub_id}, which has no config.json,")
            # Only a download by the revision's name makes the cache remember its commit, for when there is no network.
            snapshot = Path(huggingface_hub.hf_hub_download(hub_id, first, revision=revision)).parent
        super().__init__(snapshot, hub_id)

    def __contains__(self, name: str) -> bool:
        return _inside(name) in self._names

    def _fetch(self, name: str) -> Path:
        with _asking_the_hub(f"{name} of hf://{self.hub_id}"):
            return Path(huggingface_hub.hf_hub_download(self.hub_id, name, revision=self.revision))


def open_folder(source: str | os.PathLike[str]) -> Folder:
    if hub := _HUB_SOURCE.fullmatch(os.fspath(source)):
        return _open_hub(hub["id"], hub["revision"])
    root = Path(source).expanduser()
    if not root.is_dir():
        raise NotFound(f"{source} is not a folder. A model on the Hugging Face Hub is written hf://org/name.")
    return Folder(root)


def _open_hub(hub_id: str, revision: str | None) -> Folder:
    try:
        return HubFolder(hub_id, revision)
    except Unreachable:
        for name in _FIRST_FILES:
            if isinstance(cached := huggingface_hub.try_to_load_from_cache(hub_id, name, revision=revision), str):
                return Folder(Path(cached).parent, hub_id, is_offline=True)
        raise


@contextmanager
def _asking_the_hub(wanted: str) -> Iterator[None]:
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError  # slow to import, as it brings an HTTP client

    try:
        yield
    except OpserveError:
        raise
    except HFValidationError as error:
        raise Invalid(f"{wanted} is not a model's name: {error}") from None
    except Exception as error:  # which HTTP library's errors come through depends on huggingface_hub's version
        if isinstance(error, HfHubHTTPError) and (status := error.response.status_code) in (401, 403, 404):
            advice = "Check its spelling; a private or gated model needs a token in HF_TOKEN."
            raise NotFound(f"the Hugging Face Hub does not give {wanted} (status {status}). {advice}") from error
        raise Unreachable(f"{wanted} could not be downloaded from the Hugging Face Hub: {error}") from error


def _inside(name: str) -> str:
    """Some files give the names of others, which must not lead out of the folder."""
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts:
        raise Invalid(f"the model refers to {name}, which is outside its folder")
    return str(path)
