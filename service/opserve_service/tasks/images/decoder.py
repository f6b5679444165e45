"""The server's side of decoding: it spreads images over the sandbox's processes, and counts their memory."""

import asyncio
import math
import os
import sys
import tempfile
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from opserve.context import Context, reserving, slices
from opserve.errors import Invalid, TooLarge
from opserve.text import ImageConfig
from opserve.wire import Array, Buffer
from opserve_engine import Cancel

from ...scheduler import RequestContext
from ...settings import Settings
from ..sandbox import Refused, Sandbox

FORM = '{"image": "data:image/png;base64,..."}'  # for errors to show
_LEAST_AT_ONCE, _MOST_AT_ONCE = 2, 16
_LEAST_SECONDS, _PIXELS_A_SECOND = 2, 1 << 24  # the slowest formats are a few times as fast
_MOST_BYTES = 1 << 40  # the program sets its own limit for each image
_COPIES = 4  # of a file: here, and in the sandbox as it is read, decoded from base64 and given to a library
_CHARS_A_STEP = 1 << 18


class Image(NamedTuple):
    data: str | Buffer
    """A file, or its base64, perhaps as a data URL."""
    where: str


class _ForRequest(Context):
    """One of a request's several threads. It also stops if another of them fails."""

    def __init__(self, request: RequestContext, cancel: Cancel) -> None:
        super().__init__(cancel)
        self._request = request

    def reserve(self, nbytes: int, flops: int = 0) -> None:
        self._request.reserve(nbytes, flops)

    def release(self, nbytes: int, flops: int = 0) -> None:
        self._request.release(nbytes, flops)


class ImageDecoder:
    """All the models of a process share one. It starts nothing until an image comes."""

    def __init__(self, settings: Settings, threads: int) -> None:
        self._at_once, self._most_pixels = min(max(threads, _LEAST_AT_ONCE), _MOST_AT_ONCE), settings.max_image_pixels
        seconds = _LEAST_SECONDS + self._most_pixels // _PIXELS_A_SECOND
        self._sandbox = Sandbox(Path(__file__).with_name("program.py"), seconds, _MOST_BYTES, self._at_once)
        self._threads = ThreadPoolExecutor(self._at_once, "opserve-images")

    async def decode(
        self, context: RequestContext, images: Sequence[Image], config: ImageConfig, is_exact: bool
    ) -> Array:
        """[images, height, width, 3]. Unless it `is_exact`, a large JPEG is decoded at a fraction of its size."""
        context.reserve(math.prod(shape := (len(images), *config.crop, 3)))
        pixels, stop, wanted = np.empty(shape, np.uint8), Cancel(), vars(config) | {"is_exact": is_exact}

        def fill(index: int) -> None:
            with _ForRequest(context, stop):
                pixels[index].reshape(-1)[:] = np.frombuffer(self._decode(images[index], wanted), np.uint8)

        started = deque[Future[None]]()  # only a few at a time, so that requests take turns
        try:
            for index in range(len(images)):
                started.append(self._threads.submit(fill, index))
                while len(started) > (self._at_once if index + 1 < len(images) else 0):
                    await context.wait(asyncio.wrap_future(started.popleft()))
        finally:
            stop.set()
            for work in started:
                work.cancel()
        return pixels

    def _decode(self, image: Image, wanted: dict[str, Any]) -> Buffer:
        where = image.where
        with reserving(_COPIES * len(image.data)), _file_in_memory() as file:
            _write(image.data, file)
            try:
                with closing(
                    self._sandbox.pieces(file, isinstance(image.data, str), self._most_pixels, wanted)
                ) as steps:
                    if "too_large" in (plan := next(steps)):
                        list(steps)  # which frees the process for another image
                        raise TooLarge(f"{where} {plan['too_large']}", where)
                    with reserving(plan["bytes"]):
                        [pixels] = steps
            except Refused as error:
                raise Invalid(f"{where} cannot be read: {error}", where) from None
            except TooLarge as error:
                raise (error if error.where else TooLarge(f"to decode {where}, {error.message}", where)) from None
        return memoryview(pixels)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._sandbox.close()


def _file_in_memory() -> IO[bytes]:
    return open(os.memfd_create("image"), "w+b") if sys.platform == "linux" else tempfile.TemporaryFile()


def _write(data: str | Buffer, file: IO[bytes]) -> None:
    if isinstance(data, str):
        file.writelines(data[part].encode("ascii", "replace") for part in slices(len(data), _CHARS_A_STEP))
    else:
        file.write(data)
    file.flush()
