"""The data folder as a whole: its format, its lock, its quota, and where files wait until they are complete.

Every change holds the folder's lock and becomes visible by one rename or link. Readers take no lock.
"""

import errno
import fcntl
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from opserve.errors import StoreFull, Unavailable

from . import documents
from .faults import Fault, TooNew, unreadable
from .files import make_folder, publish, read_file, sync_folder, write_file

MANIFEST = "store.json"
MANIFEST_TEXT = json.dumps({"format": documents.FORMAT}).encode() + b"\n"
TENSORS, TEMPORARY, GRAPHS, INCOMING = "tensors", "temporary", "graphs", "incoming"
DOWNLOADS = "downloads"

_RESERVE_BYTES = 256 * 1024
_FULL = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_PASSING = {errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOLCK, errno.ESTALE}


class DataFolder:
    """Files are named relative to the folder. It need not exist, or be writable, until something is written."""

    def __init__(self, root: Path | str, quota: int = 0) -> None:
        self.root = os.path.abspath(root)
        self.quota = quota
        self._too_new = False
        self._counted = False
        with suppress(Fault):  # The other files check themselves, so a damaged manifest stops only changes.
            self.check_format()

    def path(self, file: str) -> str:
        if self._too_new:
            self.check_format()
        return f"{self.root}/{file}"

    def check_format(self) -> None:
        try:
            documents.load(MANIFEST, read_file(f"{self.root}/{MANIFEST}"))
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            raise unreadable(MANIFEST, error) from None
        except TooNew:
            self._too_new = True
            raise
        self._too_new = False

    def entries(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(self.path(folder)))
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise unreadable(folder, error) from None

    @contextmanager
    def unchanging(self) -> Iterator[None]:
        """Keep every process from changing the store."""
        with ExitStack() as stack:
            with suppress(FileNotFoundError, NotADirectoryError):  # With no lock file, nobody has been writing.
                fcntl.flock(stack.enter_context(open(self.path("lock"), "rb")), fcntl.LOCK_SH)
            yield

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Be the only writer. The lock goes with its process, so a crash never leaves it held."""
        with self._explaining_failures():
            self.check_format()
            make_folder(self.root)
            with open(self.path("lock"), "ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                for folder in (INCOMING, TENSORS, TEMPORARY, GRAPHS):
                    make_folder(self.path(folder))
                if not os.path.exists(self.path(MANIFEST)):
                    self.replace(MANIFEST, MANIFEST_TEXT)
                yield

    @contextmanager
    def staging(self) -> Iterator[str]:
        """A private folder for long writes, which so need not hold the lock. What is left in it is removed."""
        with self._explaining_failures(), ExitStack() as stack:
            with self.changing():
                self.sweep()
                path = self.path(f"{INCOMING}/{secrets.token_hex(8)}")
                os.mkdir(path)
                stack.callback(shutil.rmtree, path, ignore_errors=True)
                fcntl.flock(stack.enter_context(open(f"{path}/lock", "ab")), fcntl.LOCK_EX)
            yield path

    @contextmanager
    def preloading(self, name: str) -> Iterator[Path]:
        """Be the only process that brings in a `--model`, so that the others find it downloaded, stored and packed.

        Gives a folder for its downloads. That stays after a failure, or a retry would fetch gigabytes again.
        """
        downloads = Path(self.path(f"{DOWNLOADS}/{name}"))
        with ExitStack() as stack:
            with suppress(OSError):  # A store that cannot be written may have the model already.
                make_folder(self.root)
                fcntl.flock(stack.enter_context(open(self.path(f"{DOWNLOADS}.lock"), "ab")), fcntl.LOCK_EX)
            yield downloads
            shutil.rmtree(downloads, ignore_errors=True)

    def remove_downloads(self) -> None:
        """What failed starts have left, unless a start is under way."""
        with suppress(OSError), open(self.path(f"{DOWNLOADS}.lock"), "r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(self.path(DOWNLOADS))

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in _FULL:
                raise StoreFull(f"the store's disk is full ({error.strerror})") from error
            kind = Unavailable if error.errno in _PASSING else StoreFull
            raise kind(f"the data folder {self.root} cannot be written ({error.strerror}); see --data-dir") from error

    # The rest are for the holder of `changing`.

    def replace(self, file: str, text: bytes) -> None:
        """Put a small file in place, whole or not at all."""
        self._put(file, text, os.replace)

    def create(self, file: str, text: bytes) -> None:
        """As `replace`, for a file that must not exist yet."""
        try:
            self._put(file, text, publish)
        except FileExistsError:
            message = f"another server has written {file}, which this one cannot see yet; nothing was changed"
            raise Unavailable(f"{message}. On NFS, mount the store with lookupcache=positive") from None

    def _put(self, file: str, text: bytes, move: Callable[[str, str], None]) -> None:
        draft = self.path(f"{INCOMING}/draft")
        self.remove(f"{INCOMING}/draft")  # a crash may have left it as a second name of a published file
        try:
            write_file(draft, [text])
            move(draft, self.path(file))
        finally:
            self.remove(f"{INCOMING}/draft")
        self.sync(os.path.dirname(file))

    def remove(self, file: str) -> None:
        Path(self.path(file)).unlink(missing_ok=True)

    def sync(self, folder: str) -> None:
        sync_folder(self.path(folder))

    def sweep(self) -> None:
        """Remove what dead processes were writing."""
        self.remove(f"{INCOMING}/draft")
        for entry in self.entries(INCOMING):
            path = self.path(f"{INCOMING}/{entry}")
            with suppress(BlockingIOError, FileNotFoundError, NotADirectoryError), open(f"{path}/lock", "ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path, ignore_errors=True)

    def even_if_full(self, change: Callable[[], None]) -> None:
        """Make a repeatable change that a full disk must not stop: a rollback, or the deletion that frees it."""
        while True:
            try:
                return change()
            except OSError as error:
                if error.errno not in _FULL or not (left := self._reserved()):
                    raise
            # A little at a time, because whatever filled the disk will take what is left over.
            os.truncate(self.path("reserve"), max(0, left - _RESERVE_BYTES // 16))

    def keep_reserve(self) -> None:
        """Set aside the space that `even_if_full` falls back on."""
        with suppress(OSError):
            if self._reserved() < _RESERVE_BYTES:
                self.replace("reserve", os.urandom(_RESERVE_BYTES))  # Random, or the file system may compress it.

    def _reserved(self) -> int:
        return os.path.getsize(self.path("reserve")) if os.path.exists(self.path("reserve")) else 0

    def charge(self, size: int) -> None:
        """Count bytes that are about to be added, or refuse them."""
        used = self.check_room(size)
        with open(os.open(self.path("usage"), os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.write(b"%20d\n" % (used + size))
        self._counted = True

    def check_room(self, size: int) -> int:
        """At least the bytes in use, if `size` more fit in the quota.

        The `usage` file spares each write a walk over the folder. Deletions and failed writes leave it too high, so
        the files are counted before anything is refused. A power cut may leave it too low, so also once a process.
        """
        with suppress(OSError, ValueError):
            used = int(read_file(self.path("usage")))
            if self._counted and used + size <= self.quota:
                return used
        used = self.used_bytes()
        if size and used + size > self.quota:
            raise StoreFull(
                f"the store holds {used:,} bytes, and {size:,} more would pass its quota of {self.quota:,}; "
                "delete versions and tensors, or raise --store-quota"
            )
        return used

    def used_bytes(self) -> int:
        return sum(
            os.lstat(f"{parent}/{file}").st_size
            for folder in (TENSORS, GRAPHS)
            for parent, _, files in os.walk(self.path(folder))
            for file in files
        )
