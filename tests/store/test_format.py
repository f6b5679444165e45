"""A store in format 1, as the first release wrote it. Every later release must open it: never change these bytes."""

import numpy as np

from opserve.wire import DTYPES
from tests.store.helpers import packed, ref_of, to_array, typed

FILES = {
    "store.json": b'{"format": 1}\n',
    "graphs/old+1/1.json": (
        b'{"format":1,"name":"Old","version":1,"created":"2026-12-25T12:59:10Z","fingerprint":"91c5e'
        b'a041f423a922410a02447a63196","tensors":["sha256:cd00b0c3297c6d3453f8092a9e3c888abaa6e4f45a'
        b'ae24c42605e5c406e34032"],"options":{"batch":true},"inputs":{"x":{"dtype":"float32","shape"'
        b':["batch",2]}},"outputs":{"y":{"dtype":"float32","shape":["batch",2]}},"graph":{"format":1'
        b',"inputs":{"x":{"dtype":"float32","shape":["batch",2]}},"constants":{"w":{"ref":"sha256:cd'
        b'00b0c3297c6d3453f8092a9e3c888abaa6e4f45aae24c42605e5c406e34032"},"b":[0.5,-Infinity]},"nod'
        b'es":[{"op":"mul","inputs":{"a":"x","b":"w"},"outputs":["h"]},{"op":"add","inputs":{"a":"h"'
        b',"b":"b"},"outputs":["y"]}],"outputs":["y"]},"sha256":"8b6da7b2ba94f5b8651a2e60e78eeca3994'
        b'f7e15c35eb7d5989a01f896e140c7"}\n'
    ),
    "graphs/old+1/2.deleted-a22dc075fca87e336f42a3867275cee8": b"",
    "graphs/old+1/index.json": (
        b'{"format":1,"name":"Old","id":"52a323bedacb0e8e","current":1,"last":2,"versions":[1],"sha2'
        b'56":"98d3d6055c90e08f1329fc4332e43516741bf5e65cf073a1e84bd9a1b9f7a79a"}\n'
    ),
    "temporary/cd00b0c3297c6d3453f8092a9e3c888abaa6e4f45aae24c42605e5c406e34032": b"",
    "tensors/58d59ffb8e7ba4aba919e260cf41629f96cb8dbe0a2e1d3582fe57366c1e8c9b.safetensors": (
        b'x\x00\x00\x00\x00\x00\x00\x00{"tensor":{"dtype":"BF16","shape":[],"data_offsets":[0,2]}}'
        b"                                                             \xc0?"
    ),
    "tensors/cd00b0c3297c6d3453f8092a9e3c888abaa6e4f45aae24c42605e5c406e34032.safetensors": (
        b'x\x00\x00\x00\x00\x00\x00\x00{"tensor":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}}'
        b"                                                             \x00\x00\x00@\x00\x00@@"
    ),
}

POSTED = np.array(1.5, DTYPES["bfloat16"])


def assert_serves_the_old_store(api):
    assert api.problems() == {}
    reply = api("POST", "/v1/graphs/Old/run", {"inputs": {"x": [[10, 20]]}})
    assert (reply["version"], to_array(reply["outputs"]["y"]).tolist()) == (1, [[20.5, -np.inf]])
    assert api("GET", f"/v1/tensors/{ref_of(POSTED)}") == typed(POSTED)
    old = api("GET", "/v1/graphs/Old")
    assert old["options"] == {"batch": True}
    assert api("PUT", "/v1/graphs/Old", {"graph": old["graph"], "options": old["options"]})["version"] == 1
    assert api.put("Old", 1) == 3
    assert api.collect(min_age_seconds=0) == []
    api("DELETE", "/v1/graphs/Old/versions/1")
    assert api.collect(min_age_seconds=0) == [ref_of(np.float32([2, 3]))]


def test_a_format_1_folder_opens(api):
    for file, data in FILES.items():
        (api.dir / file).parent.mkdir(parents=True, exist_ok=True)
        (api.dir / file).write_bytes(data)
    assert_serves_the_old_store(api)


def test_a_format_1_backup_imports(api):
    api("POST", "/v1/store/import", packed(FILES | {"export.json": b'{"format": 1, "problems": []}'}))
    assert_serves_the_old_store(api)
