"""A model's files on the Hugging Face Hub, and in its usual cache."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from ..errors import Invalid, NotFound, OpserveError, Unreachable
from .folder import Folder
from .settings import unsupported

_TIMEOUT = 10  # seconds, after which the cache stands in for the Hub
_FIRST_FILES = "config.json", "modules.json", "adapter_config.json"  # every model has one of these at its top
_REFUSED, _BUSY = (401, 403, 404), (408, 429, 500, 502, 503, 504)


class HubFolder(Folder):
    """One commit of a repository. The Hub is asked only what the cache does not know: a commit never changes.

    Other libraries cache only the files that they read, so one that is not in the cache may still be in the model.
    """

    hub_id: str

    def __init__(self, hub_id: str, revision: str | None, file: str | None = None) -> None:
        """`file` is the model, if that is one of the repository's files."""
        self.hub_id, self.revision = hub_id, revision
        self._first_files = (file,) if file else _FIRST_FILES
        self._source = f"hf://{hub_id}" + (f"@{revision}" if revision else "")
        self._has_asked = constants.HF_HUB_OFFLINE
        offline = Unreachable(f"{self._source} cannot be downloaded, as HF_HUB_OFFLINE is set")
        self._failure: OpserveError | None = offline if constants.HF_HUB_OFFLINE else None
        self._other_cache: Path | None = None
        self._listed_commit: str | None = None
        self._names: set[str] | None = None
        super().__init__(self._snapshot())
        self.revision = self.root.name  # the cache names a folder for its commit
        if self._listed_commit != self.revision:
            self._names = self._cached_names()

    @contextmanager
    def downloading_to(self, cache: Path) -> Iterator[None]:
        """In the block, a file that the usual cache lacks goes to this one, which the caller may later remove."""
        self._other_cache = cache
        try:
            yield
        finally:
            self._other_cache = None

    def _cached(self, name: str) -> Path | None:
        roots = [self.root, *([self._other_cache.joinpath(*self.root.parts[-3:])] if self._other_cache else [])]
        return next((root / name for root in roots if (root / name).is_file()), None)

    def _has(self, name: str) -> bool:
        absence = self.root.parents[1] / ".no_exist" / self.root.name / name  # how the cache records one
        if self._cached(name) or absence.is_file():
            return bool(self._cached(name))
        if self._names is None:
            self._ask_once()
        if self._names is None and constants.HF_HUB_OFFLINE:
            self.presumed_absent.add(name)
            return False
        if self._names is None:
            return self._download(name) is not None
        if name not in self._names:
            with suppress(OSError):  # the cache may be read-only
                absence.parent.mkdir(parents=True, exist_ok=True)
                absence.touch()
        return name in self._names

    def _fetch(self, name: str) -> Path:
        if not (path := self._cached(name) or self._download(name)):
            raise NotFound(f"the Hugging Face Hub lists {name} in {self._source}, but does not give it")
        return path

    def _snapshot(self) -> Path:
        with _asking_the_hub(self._source):
            find = huggingface_hub.try_to_load_from_cache
            paths = {name: find(self.hub_id, name, revision=self.revision) for name in self._first_files}
        cached = next((Path(x).parents[name.count("/")] for name, x in paths.items() if isinstance(x, str)), None)
        if cached and cached.name == self.revision:
            return cached
        self._ask_once()
        if self._failure:
            if cached:
                return cached
            raise self._failure
        # Only a download by the revision's name makes the cache remember its commit, for when there is no network.
        for name in self._first_files:
            if (self._names is None or name in self._names) and (path := self._download(name)):
                return path.parents[name.count("/")]
        others = sorted(name for name in self._names or () if name.lower().endswith(".gguf"))
        if others or self._first_files != _FIRST_FILES:
            advice = f"Its GGUF files, each read as hf://{self.hub_id}/FILE, are: {', '.join(others[:40]) or 'none'}."
            raise NotFound(f"{self._source} has no {self._first_files[0]}. {advice}")
        raise unsupported(f"{self._source}, which has no config.json,")

    def _ask_once(self) -> None:
        """For the list of files. A busy Hub is no failure yet, since the library tries each download again."""
        if self._has_asked:
            return
        self._has_asked = True
        try:
            with _asking_the_hub(self._source):
                info = huggingface_hub.model_info(self.hub_id, revision=self.revision, timeout=_TIMEOUT)
        except (NotFound, Unreachable) as error:
            self._failure = None if _status(error.__cause__) in _BUSY else error
        else:
            self._listed_commit, self._names = info.sha, {file.rfilename for file in info.siblings or []}

    def _cached_names(self) -> set[str] | None:
        """Newer releases of the library keep the list when they download a whole repository."""
        read = getattr(huggingface_hub, "get_cached_repo_tree", None)
        with suppress(Exception):  # the error for a cache with no list is as new as the function
            return {file.path for file in read(self.hub_id, revision=self.revision)} if read else None
        return None

    def _download(self, name: str) -> Path | None:
        """None if the Hub says that there is no such file."""
        self._ask_once()
        if self._failure:
            cause = f"Its cache may be incomplete, as it does not have {name}."
            raise type(self._failure)(f"{self._failure.message.rstrip('.')}. {cause}")
        with _asking_the_hub(f"{name} of {self._source}"):
            try:
                return Path(
                    huggingface_hub.hf_hub_download(
                        self.hub_id, name, revision=self.revision, cache_dir=self._other_cache
                    )
                )
            except errors.EntryNotFoundError as error:
                if isinstance(error, errors.LocalEntryNotFoundError):  # the Hub said neither yes nor no
                    raise (error.__cause__ or error) from None
                return None


@contextmanager
def _asking_the_hub(wanted: str) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError as error:
        raise Invalid(f"{wanted} is not a model's name: {error}") from None
    except Exception as error:  # which HTTP library's errors come through depends on huggingface_hub's version
        if (status := _status(error)) in _REFUSED:
            advice = "Check its spelling; a private or gated model needs a valid token in HF_TOKEN."
            raise NotFound(f"the Hugging Face Hub does not give {wanted} (status {status}). {advice}") from error
        raise Unreachable(f"{wanted} could not be downloaded from the Hugging Face Hub: {error}") from error


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
