"""Keeps callers' text out of the log. Only words that are known to be the server's own get through."""

import os
import re
import traceback
from collections.abc import Container, Iterator
from typing import Any

from .record import Record

# A longer number is no list's index, but a part of some key.
_STEP = re.compile(r"(\w+)(?:\[\d{1,6}\])*(?:\.|\Z)", re.ASCII).match
# It says what became of a GPU, in the words of its driver.
_DRIVER_ERROR = "torch.AcceleratorError"


def request_fields(record: Record, seconds: float, *names: Container[str]) -> dict[str, Any]:
    """A request's log line, without any name that its caller may have made up."""
    fields = record.log_fields(seconds)
    if where := fields.get("where"):
        fields["where"] = _known_start(where, names)
    if shapes := fields.get("shapes"):
        fields["shapes"] = {
            name if _is_known(name, names) else f"#{place}": shape for place, (name, shape) in enumerate(shapes.items())
        }
    return fields


def _is_known(name: str, names: tuple[Container[str], ...]) -> bool:
    return any(name in among for among in names)


def _known_start(where: str, names: tuple[Container[str], ...]) -> str:
    """A `*` stands for the first unknown name and all that follows, since a name may hold dots and brackets itself."""
    at = 0
    while at < len(where) and not _is_known(where[at:], names):
        if not ((step := _STEP(where, at)) and _is_known(step[1], names)):
            return where[:at] + "*"
        at = step.end()
    return where


def traceback_of(error: BaseException) -> str:
    """The frames and types of an exception and its causes. A message may quote anything that the code was given."""
    return "\n\nThat came of:\n".join(map(_one_traceback, _with_causes(error, set())))


def _with_causes(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        for member in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
            yield from _with_causes(member, seen)
        error = error.__cause__ if error.__suppress_context__ else error.__context__


def _one_traceback(error: BaseException) -> str:
    frames = "".join(traceback.format_tb(error.__traceback__))
    kind = f"{type(error).__module__}.{type(error).__qualname__}".removeprefix("builtins.")
    message = str(error) if kind == _DRIVER_ERROR else _fixed_message(error)
    return f"Traceback (most recent call last):\n{frames}{kind}" + (f": {message}" if message else "")


def _fixed_message(error: BaseException) -> str | None:
    """The system's words for an error number, or a message that is spelt out in full where it is raised."""
    if isinstance(error, OSError) and isinstance(error.errno, int):
        return os.strerror(error.errno)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    match error.args:
        case [str(message)] if frames and message in frames[-1].f_code.co_consts:
            return message
    return None
