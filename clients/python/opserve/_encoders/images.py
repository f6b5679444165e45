"""Images, where a method takes a text: a path, a file or its bytes, or a Pillow image. Pillow need not be installed."""

import io
import os
from pathlib import Path
from typing import Any, BinaryIO, Protocol, TypeAlias

import numpy as np

from .._transport import Flow
from ..errors import Invalid

_TIFF_MODES = "1", "L", "P", "RGB", "I", "F", "I;16", "I;16B", "I;16L"
_ORIENTATION = 0x0112  # EXIF's tag


class PillowImage(Protocol):
    def getexif(self) -> Any: ...

    def convert(self, mode: str) -> Any: ...


Image: TypeAlias = os.PathLike[str] | BinaryIO | bytes | bytearray | memoryview | PillowImage


def is_image(given: object) -> bool:
    if isinstance(given, np.ndarray) and given.ndim > 2:
        raise Invalid("an array is not taken as an image; give PIL.Image.fromarray(array)", "input")
    is_file = isinstance(given, os.PathLike | bytes | bytearray | memoryview | io.BufferedIOBase | io.RawIOBase)
    return is_file or hasattr(given, "getexif") or "b" in str(getattr(given, "mode", ""))


def with_images_read(items: list[Any]) -> Flow[list[Any]]:
    """Each image becomes the object that a route takes. An async client reads them on a thread."""

    def read() -> list[Any]:
        return [{"image": _file_of(item, f"input[{at}]")} if is_image(item) else item for at, item in enumerate(items)]

    return (yield read) if any(map(is_image, items)) else items


def _file_of(image: Any, where: str) -> bytes:
    try:
        if isinstance(image, os.PathLike):
            return Path(image).read_bytes()
        return _saved(image) if hasattr(image, "getexif") else bytes(image.read() if hasattr(image, "read") else image)
    except (OSError, ValueError) as error:
        raise Invalid(f"{where} cannot be read: {error}", where) from None


def _saved(image: Any) -> bytes:
    """As a TIFF, which loses nothing and takes no time to compress."""
    file, plain = io.BytesIO(), image.convert(image.mode if image.mode in _TIFF_MODES else "RGB")
    plain.info = {}  # or it would be compressed as its own file was
    plain.save(file, "TIFF", tiffinfo={_ORIENTATION: image.getexif().get(_ORIENTATION, 1)})
    return file.getvalue()
