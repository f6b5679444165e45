import gzip
import io
import json
import tarfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.store.helpers import Api, contents, file_of, flip_bit, packed, ref_of, weights
from tests.support import wait_until
from tests.support.calls import RawConnection, head

LONG_NAME = "N" * 128


@pytest.fixture
def stocked(api):
    for factor in (1, 2, 3, 4):
        api.put("g", factor)
    api.activate("g", 2)
    for number in (1, 4):
        api("DELETE", f"/v1/graphs/g/versions/{number}")
    api.put(LONG_NAME, weights(5, 600), options={"batch": True})
    api.put("gone", 6)
    api("DELETE", "/v1/graphs/gone")
    api.post(weights(7))
    return api


def members(archive):
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def test_an_export_is_the_folder_as_a_tar_file(stocked):
    files = members(stocked.export())
    assert list(files)[-1] == "export.json"
    assert json.loads(files.pop("export.json")) == {"format": 1, "problems": []}
    assert files == contents(stocked.dir) | {"store.json": b'{"format": 1}\n'}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_import_restores_versions_numbers_and_marks(stocked, elsewhere, pack):
    archive = pack(stocked.export())
    assert elsewhere("POST", "/v1/store/import", archive) == {"tensors": 7, "versions": 3, "problems": []}
    assert elsewhere("POST", "/v1/store/import", archive) == {"tensors": 0, "versions": 0, "problems": []}
    once_loaded = {"disk_bytes": None, "memory_bytes": None}
    restored, listed = ([x | once_loaded for x in api("GET", "/v1/graphs")["graphs"]] for api in (elsewhere, stocked))
    assert restored == listed
    for path in ("/v1/graphs/g/versions", "/v1/tensors"):
        assert elsewhere("GET", path) == stocked("GET", path)
    assert (elsewhere.serves("g"), elsewhere.serves(LONG_NAME, width=600)) == ((2, 2), (1, 5))
    assert (elsewhere.put("g", 9), elsewhere.put("gone", 9)) == (5, 2)


def test_an_import_brings_back_what_was_deleted_and_undoes_no_release(stocked):
    archive = stocked.export()
    stocked("DELETE", f"/v1/graphs/{LONG_NAME}")
    stocked.put("g", 9)
    stocked("DELETE", "/v1/graphs/g/versions/2")
    stocked.collect(min_age_seconds=0)
    assert stocked("POST", "/v1/store/import", archive)["versions"] == 2
    assert (stocked.versions("g"), stocked.serves("g")) == ([2, 3, 5], (5, 9))
    assert stocked.serves(LONG_NAME, width=600) == (1, 5)


@pytest.mark.parametrize("deleted", [False, True])
def test_an_import_never_gives_a_number_another_meaning(api, elsewhere, deleted):
    api.put("a", 1)
    api.put("g", 2)
    elsewhere.put("g", 3)
    if deleted:
        elsewhere("DELETE", "/v1/graphs/g")
    before = contents(elsewhere.dir)
    assert 'version 1 of "g"' in elsewhere("POST", "/v1/store/import", api.export(), 409)["error"]
    assert contents(elsewhere.dir) == before


def test_damage_is_reported_at_both_ends_and_the_rest_is_restored(stocked, elsewhere):
    damaged = {file_of(weights(3)), f"graphs/{LONG_NAME.lower()}+{'f' * 32}/index.json"}
    for file in damaged:
        flip_bit(stocked.dir / file, -5)
    archive = stocked.export()
    for report in (json.loads(members(archive)["export.json"]), elsewhere("POST", "/v1/store/import", archive)):
        assert {problem["file"] for problem in report["problems"]} == damaged
    assert (elsewhere.versions("g"), elsewhere.serves("g"), elsewhere.problems()) == ([2], (2, 2), {})
    assert elsewhere.serves(LONG_NAME, width=600, version=1) == (1, 5)


def test_an_archive_that_is_cut_off_or_foreign_changes_nothing(stocked, elsewhere):
    archive = stocked.export()
    files = members(archive)
    endless_header = tarfile.TarInfo("x")
    endless_header.type, endless_header.size = tarfile.XHDTYPE, 1 << 32
    for body in [
        *(archive[:size] for size in (0, 100, 1024, len(archive) // 2, len(archive) - 2000)),
        gzip.compress(archive)[:500],
        *(magic + bytes(range(256)) * 9 for magic in (b"\x1f\x8b\x08", b"BZh91AY&SY", b"\xfd7zXZ\x00", b"PK")),
        packed(dict(list(files.items())[:-1])),
        packed(files | {"store.json": b'{"format": 2}'}),
        endless_header.tobuf(tarfile.USTAR_FORMAT) + bytes(4096),
    ]:
        elsewhere("POST", "/v1/store/import", body, 400)
        assert contents(elsewhere.dir) == {}


def test_an_import_whose_caller_hangs_up_leaves_nothing(stocked, elsewhere):
    archive, incoming = stocked.export(), elsewhere.dir / "incoming"
    with RawConnection(elsewhere.server, head("/v1/store/import", len(archive)) + archive[:-200_000]):
        wait_until(lambda: list(incoming.glob("*/tensors/*")))
    wait_until(lambda: not list(incoming.iterdir()))
    assert contents(elsewhere.dir) == {}


def test_only_plain_files_with_a_stores_names_are_unpacked(api, elsewhere, tmp_path):
    api.put("g", 2)
    link = tarfile.TarInfo(file_of(weights(8)))
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "target")
    strays = ["../../escaped", str(tmp_path / "absolute"), "graphs/g+0/../../../../escaped", "lock"]
    archive = packed(members(api.export()) | dict.fromkeys(strays, b"x"), link)
    report = elsewhere("POST", "/v1/store/import", archive)
    assert [problem["file"] for problem in report["problems"]] == [link.name, *strays]
    assert (list(tmp_path.iterdir()), (elsewhere.dir / "escaped").exists()) == ([], False)
    assert contents(elsewhere.dir).keys() == contents(api.dir).keys()


def test_an_import_is_bound_by_the_quota_and_not_by_the_body_limit(api, start_server):
    small = Api(start_server("--max-body-bytes", 100_000, "--store-quota", 3_000_000))
    api.post(np.zeros(2_000_000, np.uint8))
    assert small("POST", "/v1/store/import", api.export())["tensors"] == 1
    api.post(np.zeros(20_000_000, np.uint8))
    assert "quota" in small("POST", "/v1/store/import", gzip.compress(api.export(), 1), 507)["error"]
    assert len(contents(small.dir)) == 1


def test_a_slow_download_holds_up_no_writer_and_sees_none(api, elsewhere):
    api.post(np.zeros(40_000_000, np.uint8))  # More than the sockets hold.
    api.put("g", weights(2, 128))
    before = api.refs()
    with api.server.http.stream("GET", "/v1/store/export") as reply:
        api("DELETE", "/v1/graphs/g")
        for ref in before:
            api("DELETE", f"/v1/tensors/{ref}")
        api.put("later", 3)
        archive = reply.read()
    assert elsewhere("POST", "/v1/store/import", archive)["problems"] == []
    assert (elsewhere.refs(), elsewhere.serves("g", width=128)) == (before, (1, 2))


def test_exports_taken_while_another_process_writes_are_each_consistent(api, peer):
    peer.put("g", 1)

    def churn():
        for version in range(2, 20):
            peer.put("g", version)
            peer("DELETE", f"/v1/graphs/g/versions/{version - 1}")
            peer.collect(min_age_seconds=0)

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(churn)
        while not writer.done():
            files = members(api.export())
            assert json.loads(files["export.json"])["problems"] == []
            for number in json.loads(files["graphs/g+0/index.json"])["versions"]:
                assert json.loads(files[f"graphs/g+0/{number}.json"])["tensors"] == [ref_of(weights(number))]
                assert file_of(weights(number)) in files
        writer.result()
