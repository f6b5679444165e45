"""The size that a file's header gives it. From these formats, FFmpeg takes whatever there is without a word."""

import struct

# A program that writes to a pipe cannot go back to the header, so it puts a size near the largest there.
_UNKNOWN_SIZES = (range(0x7FFF0000, 0x80001000), range(0xFFFF0000, 1 << 32), range(1 << 55, 1 << 64))
_MATROSKA, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"


def least_size(head: bytes) -> int:
    """It is 0 if unknown. Only the contents count, since writers disagree about the header's own bytes."""
    size = _stated(head.ljust(128, b"\0"))
    return 0 if any(size in unknown for unknown in _UNKNOWN_SIZES) else size


def _stated(head: bytes) -> int:
    if head.startswith(b"RIFF") and head[8:12] == b"WAVE":
        return _data_size(head, 12, "<4sI", 2)
    if head.startswith(b"caff"):
        return _data_size(head, 8, ">4sQ", 1)
    for start, where in (b"RIFF", slice(4, 8)), (b"RF64", slice(28, 36)), (b"riff", slice(16, 24)):  # AVI, large WAVs
        if head.startswith(start):
            return int.from_bytes(head[where], "little")
    if head.startswith(_MATROSKA) and (number := head[:128].partition(_SEGMENT)[2][:8]).strip(b"\0"):
        length = 9 - number[0].bit_length()
        ones = (1 << 7 * length) - 1  # which mean "unknown"
        return (int.from_bytes(number[:length]) & ones) % ones
    return 0


def _data_size(head: bytes, at: int, chunk: str, alignment: int) -> int:
    while at + struct.calcsize(chunk) <= len(head):
        name, size = struct.unpack_from(chunk, head, at)
        if name == b"data":
            return int(size)
        at += struct.calcsize(chunk) + size + -size % alignment
    return 0
