"""What the sandbox runs to decode and resize an image. It imports nothing of the server's.

The steps are those of transformers' pipelines: turn the image as its EXIF says, drop any transparency, resize, crop.
"""

import binascii
import io
import resource
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO, Any

from PIL import AvifImagePlugin, ExifTags, Image, PngImagePlugin, UnidentifiedImageError

# Those that open no other file or program, each with the most bytes that its decoder holds for a pixel.
_FORMATS = {"JPEG": 4, "PNG": 4, "WEBP": 20, "GIF": 4, "BMP": 4, "TIFF": 16, "AVIF": 32}
_NAMES = "JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF"
_PIXEL_BYTES, _PROGRESSIVE_BYTES = 4, 8
_OWN_BYTES = 288 << 20  # of address space, for Python, the libraries, a second thread and the kept blocks
_LONGEST_SIDE = 65_535  # a resize's table of weights grows with it
_DRAFT_MARGIN = 2  # a JPEG that is decoded small is still this many times as large as it will be made
_LARGE, _TALL = 1 << 20, 1.6
_ASYMMETRIC = Image.Resampling.NEAREST, Image.Resampling.BOX  # so a mirror image would get other pixels
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = 5, 6, 7, 8
_URL_SAFE = bytes.maketrans(b"-_", b"+/")

Image.MAX_IMAGE_PIXELS = None  # the server has a limit of its own
PngImagePlugin.MAX_TEXT_CHUNK = 32 << 20  # Photoshop writes megabytes of XMP
AvifImagePlugin.DEFAULT_MAX_THREADS = 1  # each would take address space
# Of 16 MiB each, kept for the next image: fresh pages would add half to the time that a photo takes to decode.
Image.core.set_blocks_max(4)  # type: ignore[attr-defined]
bytes(8 << 20)  # once glibc has freed this much, it keeps the pages of smaller images too

Size = tuple[int, int]  # a width and a height, as Pillow has them


def pieces(file: io.FileIO, is_base64: bool, most_pixels: int, wanted: dict[str, Any]) -> Iterator[Any]:
    """First why the image is too large, or else the memory that it needs. Then its pixels."""
    for_file = 4 * file.seek(0, io.SEEK_END)
    _limit_memory(for_file)
    file.seek(0)
    image = _opened(io.BytesIO(_from_base64(file.read())) if is_base64 else io.BufferedReader(file))
    stored = image.size
    # Its size once it is resized: if it is upright, and if it turns out to lie on its side, but still as it lies.
    upright, sideways = _resized(stored, wanted["size"]), _resized(stored[::-1], wanted["size"])[::-1]
    if excess := _excess(stored, upright, most_pixels):
        yield {"too_large": excess}
        return
    largest = max(upright[0], sideways[0]), max(upright[1], sideways[1])
    if not wanted["is_exact"]:
        image.draft(None, (_DRAFT_MARGIN * largest[0], _DRAFT_MARGIN * largest[1]))
    needed = _bytes_needed(image, largest) + _PROGRESSIVE_BYTES * stored[0] * stored[1] * ("progressive" in image.info)
    yield {"bytes": needed}
    _limit_memory(for_file + needed)
    try:
        image.load()
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        raise ValueError(f"the {image.format} file is cut off or damaged ({error})") from None
    orientation, image = _orientation(image), _in_rgb(image)
    size, how = sideways[::-1] if orientation in _SIDEWAYS else upright, Image.Resampling[wanted["filter"].upper()]
    image = _narrowed(image, orientation in _SIDEWAYS, size, how)
    if orientation in _TURNS:
        image = image.transpose(_TURNS[orientation])
    image = _cropped(image.resize(size, how), *wanted["crop"])
    yield image.tobytes()


def _limit_memory(nbytes: int | None) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_AS)
    with suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (most if nbytes is None else _OWN_BYTES + nbytes, most))


def _from_base64(url: bytes) -> bytes:
    """With or without a data URL's head. Line breaks, a lack of padding and the alphabet for URLs are all fine."""
    text = url[url.find(b",") + 1 :] + b"=="
    try:
        return binascii.a2b_base64(text.translate(_URL_SAFE) if b"-" in text or b"_" in text else text)
    except binascii.Error:
        raise ValueError("its base64 is cut off or damaged") from None


def _opened(file: IO[bytes]) -> Image.Image:
    if not (data := file.read(32)):
        raise ValueError("the file is empty")
    if data[8:12] == b"WEBP":  # its library claims a canvas at once, but touches it only to decode
        _limit_memory(None)
    try:
        image = Image.open(file, formats=list(_FORMATS))
    except UnidentifiedImageError:
        if data[4:8] == b"ftyp" and b"hei" in data[8:]:
            raise ValueError(f"it is HEIC; convert it to {_NAMES}") from None
        raise ValueError(f"it is not a {_NAMES} file, or its header is cut off or damaged") from None
    except (OSError, ValueError, RuntimeError) as error:
        raise ValueError(f"its header is cut off or damaged ({error})") from None
    if image.mode in ("I", "F"):
        raise ValueError("its samples are signed or have 32 bits, so nothing says which value is white")
    return image


def _resized(size: Size, wanted: list[int]) -> Size:
    match wanted:
        case [height, width]:
            return width, height
        case [shorter]:
            return shorter * size[0] // min(size), shorter * size[1] // min(size)
    return size


def _excess(size: Size, resized: Size, most_pixels: int) -> str | None:
    has, limit = (
        f"is {size[0]:,} by {size[1]:,} pixels",
        f"but the limit is {most_pixels:,} pixels (--max-image-pixels)",
    )
    if size[0] * size[1] > most_pixels:
        return f"{has}, {limit}"
    if max(size) > _LONGEST_SIDE:
        return f"{has}, but a side may have at most {_LONGEST_SIDE:,}"
    if resized[0] * resized[1] > most_pixels:
        return f"{has}, and would be resized to {resized[0]:,} by {resized[1]:,}, {limit}"
    return None


def _bytes_needed(image: Image.Image, resized: Size) -> int:
    """To decode it, for a copy that is converted or turned, and for the two passes of the resize."""
    between = max(resized[0] * image.height, resized[1] * image.width)
    decoded = (_FORMATS.get(image.format or "", _PIXEL_BYTES) + _PIXEL_BYTES) * image.width * image.height
    return decoded + _PIXEL_BYTES * (2 * between + resized[0] * resized[1])


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # damaged EXIF, which raises all kinds, spoils no pixel
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow would clip it, which leaves nearly all of it white
        high_bytes = "L;16B" if image.mode == "I;16B" else "L;16"
        image = Image.frombytes("L", image.size, image.tobytes(), "raw", high_bytes)
    return image if image.mode == "RGB" else image.convert("RGB")


def _narrowed(image: Image.Image, is_sideways: bool, size: Size, how: Image.Resampling) -> Image.Image:
    """The first pass of a large photo's resize, with the same result, but before it is turned or else on two threads.

    Pillow resizes across and then down, unless an image is much taller than it is wide.
    """
    width, height = image.size[:: -1 if is_sideways else 1]
    is_across_first = height - size[1] < _TALL * (width - size[0])
    if width * height < _LARGE or not is_across_first or how in _ASYMMETRIC:
        return image
    if is_sideways:
        return image.resize((height, size[0]), how)
    narrow, middle = Image.new("RGB", (size[0], height)), height // 2

    def fill(top: int, bottom: int) -> None:
        narrow.paste(image.resize((size[0], bottom - top), how, (0, top, width, bottom)), (0, top))

    with ThreadPoolExecutor(1) as thread:
        lower = thread.submit(fill, middle, height)
        fill(0, middle)
        lower.result()
    return narrow


def _cropped(image: Image.Image, height: int, width: int) -> Image.Image:
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))
