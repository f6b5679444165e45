"""Why one file of the store cannot be used. Each fault names its file, and stops nothing but what needs that file."""

from opserve.errors import Unavailable


class Fault(Unavailable):
    def __init__(self, file: str, reason: str) -> None:
        super().__init__(f"the store's file {file} {reason}")
        self.file = file

    def problem(self) -> dict[str, str]:
        """An entry of the `problems` that verify, export and import report."""
        return {"file": self.file, "error": self.message}


class Damaged(Fault):
    """The file is not what was written. A good copy may replace it."""

    def __init__(self, file: str, reason: str) -> None:
        super().__init__(file, f"is damaged: {reason}")


class TooNew(Fault):
    """A newer release wrote the file. It is never rewritten."""

    def __init__(self, file: str, found: int, known: int) -> None:
        super().__init__(file, f"has format {found}, from a newer release of opserve; this one reads format {known}")


def unreadable(file: str, error: OSError) -> Fault:
    if isinstance(error, FileNotFoundError):
        return Damaged(file, "it is missing")
    return Fault(file, f"cannot be read: {error.strerror}")
