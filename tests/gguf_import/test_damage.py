"""Whatever a file holds, reading it ends soon, with a model or with an error that says why not."""

import random
import struct

import gguf
import numpy as np
import pytest

import opserve

U8, U32, STRING, ARRAY = 0, 4, 8, 9


def start(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def text(content):
    return struct.pack("<Q", len(content)) + content


def key(kind, rest):
    return text(b"key") + struct.pack("<I", kind) + rest


def listed(kind, count):
    return start(keys=1) + key(ARRAY, struct.pack("<IQ", kind, count))


def tensor(*sizes, kind=0, offset=0, name=b"w"):
    return text(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


CASES = {
    "empty": (b"", "not a GGUF file: it is empty"),
    "foreign": (b"PK\x03\x04", "not a GGUF file: it is of another kind"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "version": (start(version=1), "version 1 of GGUF is not supported"),
    "no keys": (start(), 'needs the setting "general.architecture"'),
    "many keys": (start(keys=2**60), "it claims .* keys or tensors"),
    "many tensors": (start(tensors=2**63), "it claims .* keys or tensors"),
    "long key": (start(keys=1) + struct.pack("<Q", 2**64 - 1), "cut short"),
    "many numbers": (listed(U8, 2**62), "its lists claim"),
    "numbers past the end": (listed(U32, 10**6), "cut short"),
    "texts past the end": (listed(STRING, 10**6), "cut short"),
    "lists of lists": (listed(ARRAY, 1) + struct.pack("<IQ", ARRAY, 1) * 5000, "a list of lists"),
    "unknown value": (start(keys=1) + key(99, b""), "damaged: .*99"),
    "not UTF-8": (start(keys=1) + key(STRING, text(b"\xff")), "damaged: .*utf-8"),
    "a key twice": (start(keys=2) + 2 * key(U8, b"1"), "damaged: .*Duplicate key"),
    "alignment": (start(keys=1) + text(b"general.alignment") + struct.pack("<II", U32, 0), "damaged: .*alignment"),
    "offset past the end": (start(1) + tensor(8, offset=2**64 - 32), "cut short"),
    "sizes that overflow": (start(1) + tensor(2**32, 2**32), "cut short"),
    "size of nothing": (start(1) + tensor(0, 2**40), "sizes that no F32 tensor can have"),
    "many axes": (start(1) + tensor(*[1] * 100), "sizes that no F32 tensor can have"),
    "part of a block": (start(1) + tensor(16, 2, kind=8), "sizes that no Q8_0 tensor can have"),
    "unknown type": (start(1) + tensor(8, kind=999), "the type number 999 of the tensor w is not supported"),
    "overlap": (start(2) + tensor(16) + tensor(8, offset=32, name=b"v"), "its tensor v overlaps another"),
}


@pytest.mark.parametrize(("content", "cause"), CASES.values(), ids=CASES)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, cause):
    (tmp_path / "bad.gguf").write_bytes(content and content + bytes(256))
    with pytest.raises(opserve.Invalid, match=rf"bad\.gguf: .*{cause}"):
        opserve.from_pretrained(tmp_path / "bad.gguf")


def test_the_metadata_of_a_large_file_is_bounded(tmp_path):
    with (tmp_path / "large.gguf").open("wb") as file:
        file.write(start(keys=1) + key(STRING, struct.pack("<Q", 2**29)))
        file.truncate(2**30)  # which takes no room
    with pytest.raises(opserve.Invalid, match="its metadata is over the limit of 64 MiB"):
        opserve.from_pretrained(tmp_path / "large.gguf")


def test_a_big_endian_file_is_refused(write):
    with pytest.raises(opserve.Invalid, match="big-endian"):
        opserve.from_pretrained(write(endianess=gguf.GGUFEndian.BIG))


def test_a_missing_file_is_not_found(tmp_path):
    with pytest.raises(opserve.NotFound, match=r"no such file.*hf://org/name/file\.gguf"):
        opserve.from_pretrained(tmp_path / "missing.gguf")


def test_a_file_that_is_cut_anywhere_says_so(write, tmp_path):
    whole = write().read_bytes()
    for size in np.geomspace(4, len(whole) - 1, 60).astype(int):
        (tmp_path / "cut.gguf").write_bytes(whole[:size])
        with pytest.raises(opserve.Invalid, match="cut short"):
            opserve.from_pretrained(tmp_path / "cut.gguf")


def test_changed_bytes_raise_nothing_but_invalid(write, tmp_path):
    whole, choose, refused = write().read_bytes(), random.Random(0).choice, 0
    tensors = whole.index(b"tokenizer.ggml.bos_token_id")
    places = [*range(whole.index(b"<s>")), *range(tensors, tensors + 1600)]  # all of its header but the vocabulary
    for index in range(100):
        content = bytearray(whole)
        content[choose(places)] = choose([0, 1, 2, 9, 127, 255])
        (file := tmp_path / f"{index}.gguf").write_bytes(content)
        try:
            opserve.from_pretrained(file)
        except opserve.Invalid:
            refused += 1
        file.unlink()
    assert refused > 50
