"""Images, where a method takes a text: a path, a file's bytes, or a Pillow image. Pillow need not be installed."""

import io
import os
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from .._transport import Flow
from ..errors import Invalid

_TIFF_MODES = "1", "L", "P", "RGB", "I", "F", "I;16", "I;16B", "I;16L"
_ORIENTATION = 0x0112  # EXIF's tag


class PillowImage(Protocol):
    def getexif(self) -> Any: ...

    def convert(self, mode: str) -> Any: ...


Image: TypeAlias = os.PathLike[str] | bytes | PillowImage


def is_image(given: object) -> bool:
    return isinstance(given, os.PathLike | bytes) or hasattr(given, "getexif")


def with_images_read(items: list[Any]) -> Flow[list[Any]]:
    """Each image becomes the object that a route takes. An async client reads them on a thread."""

    def read() -> list[Any]:
        return [{"image": _file_of(item, f"input[{at}]")} if is_image(item) else item for at, item in enumerate(items)]

    return (yield read) if any(map(is_image, items)) else items


def _file_of(image: Any, where: str) -> bytes:
    if isinstance(image, bytes):
        return image
    try:
        return Path(image).read_bytes() if isinstance(image, os.PathLike) else _saved(image)
    except (OSError, ValueError) as error:
        raise Invalid(f"{where} cannot be read: {error}", where) from None


def _saved(image: Any) -> bytes:
    """As a TIFF, which loses nothing and takes no time to compress."""
    file, plain = io.BytesIO(), image.convert(image.mode if image.mode in _TIFF_MODES else "RGB")
    plain.info = {}  # or it would be compressed as its own file was
    plain.save(file, "TIFF", tiffinfo={_ORIENTATION: image.getexif().get(_ORIENTATION, 1)})
    return file.getvalue()
