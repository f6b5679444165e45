"""HTTP itself: framing, encodings, slow and vanishing callers, and clients with habits of their own."""

import gzip
import json
import shutil
import socket
import subprocess
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from email.utils import parsedate_to_datetime

import numpy as np
import pytest

from tests.support import Server, wait_until
from tests.support.calls import ADD, MSGPACK, RawConnection, call, error_of, head, pack, request_bytes, unpack
from tests.support.server import SERVE

BODY = json.dumps(ADD).encode()
LIVE = b"GET /health/live HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    flags = "--max-body-bytes", "1MiB", "--stall-seconds", 1, "--keep-alive-seconds", 1
    with Server(*flags, data_dir=tmp_path_factory.mktemp("store")) as server:
        server.http.headers["connection"] = "close"
        yield server


def negation(size, seed=0):
    x = np.random.default_rng(seed).standard_normal(size, np.float32)
    return x, {"inputs": {"x": x}}


def test_bodies_of_every_size_share_a_connection(server):
    with RawConnection(server) as connection:
        for size in [0, 1, *range(16_320, 16_390, 3), 40_000, 300_000, 3_000_000, 300_000, 5]:
            x, body = negation(size, size)
            connection.send(request_bytes("/v1/ops/neg", body))
            np.testing.assert_array_equal(connection.result()[1]["outputs"]["out"], -x)


def test_pipelined_requests_are_answered_in_order(server):
    sizes = [3, 200_000, 4, 5, 30_000, 200_000, 6]
    data = b"".join(request_bytes("/v1/ops/neg", negation(size)[1]) + LIVE for size in sizes)
    with ThreadPoolExecutor() as pool, RawConnection(server) as connection:
        pool.submit(connection.send, data)
        for size in sizes:
            np.testing.assert_array_equal(connection.result()[1]["outputs"]["out"], -negation(size)[0])
            assert connection.result() == (200, {"live": True})


def test_a_request_may_come_a_byte_at_a_time(server):
    with RawConnection(server) as connection:
        connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in 2 * request_bytes("/v1/ops/add", ADD):
            connection.send(bytes([byte]))
        assert [connection.result()[1]["outputs"]["out"].tolist() for _ in range(2)] == [[4, 6], [4, 6]]


def test_a_slow_reader_gets_its_own_result(server):
    x, body = negation(4_000_000)
    with RawConnection(server, request_bytes("/v1/ops/neg", body)) as slow:
        slow.file.peek()
        for seed in (1, 2):
            call(server, "/v1/ops/neg", negation(4_000_000, seed)[1])
        np.testing.assert_array_equal(slow.result()[1]["outputs"]["out"], -x)


@pytest.mark.parametrize(
    ("encoding", "encode"),
    [
        ("identity", bytes),
        ("gzip", gzip.compress),
        ("gzip", lambda body: gzip.compress(body[:100]) + gzip.compress(body[100:])),
        ("deflate", zlib.compress),
    ],
)
@pytest.mark.parametrize("chunked", [False, True])
def test_encoded_and_chunked_bodies(server, encoding, encode, chunked):
    x = np.arange(700_000, dtype=np.float32) % 7
    body = encode(pack({"inputs": {"x": x}}))
    content = iter([body[:5], body[5:]]) if chunked else body
    reply = server.http.post("/v1/ops/neg", content=content, headers=MSGPACK | {"content-encoding": encoding})
    np.testing.assert_array_equal(unpack(reply.content)["outputs"]["out"], -x)


@pytest.mark.parametrize(
    ("encoding", "body"), [("gzip", BODY), ("gzip", gzip.compress(BODY, mtime=0)[:-3]), ("br", BODY)]
)
def test_a_bad_encoding_is_named(server, encoding, body):
    reply = server.http.post("/v1/ops/add", content=body, headers={"content-encoding": encoding})
    assert encoding in error_of(reply, 400, "unreadable")["error"]


def test_a_body_past_the_limit_is_refused_however_it_comes(strict):
    large = bytes(8 << 20)
    for request in (
        {"content": large},
        {"content": iter([large])},
        {"content": gzip.compress(large) * 100, "headers": {"content-encoding": "gzip"}},
    ):
        error_of(strict.http.post("/v1/ops/add", **request), 413, "too_large")
    with RawConnection(strict, head("/v1/ops/add", 1 << 50)) as connection:
        assert connection.result()[0] == 413
    wait_until(lambda: strict.metric("opserve_memory_reserved_bytes") == 0)


@pytest.mark.parametrize("depth", [100, 50_000, 3_000_000])
def test_deep_nesting_is_refused(server, depth):
    error_of(server.http.post("/v1/run", content=b"[" * depth + b"]" * depth), 400, "unreadable")
    error_of(server.http.post("/v1/run", content=b"\x91" * depth + b"\x01", headers=MSGPACK), 400, "unreadable")


def test_a_connection_outlives_a_refusal_that_left_its_body_unread(server):
    with RawConnection(server, head("/v1/ops/nothing", 1 << 20) + bytes(1 << 20) + LIVE) as connection:
        assert connection.result()[0] == 404
        assert connection.result() == (200, {"live": True})


@pytest.mark.parametrize("size", [2, 100_000])
def test_expect_continue(server, size):
    x, document = negation(size)
    fields, _, body = request_bytes("/v1/ops/neg", document, "Expect: 100-continue").partition(b"\r\n\r\n")
    with RawConnection(server, fields + b"\r\n\r\n") as connection:
        assert connection.reply()[0] == 100
        connection.send(body)
        np.testing.assert_array_equal(connection.result()[1]["outputs"]["out"], -x)
        connection.send(head("/v1/ops/nothing", len(body), "Expect: 100-continue"))
        assert connection.result()[0] == 404
        assert connection.is_closed()


@pytest.mark.parametrize(
    "data",
    [
        b"\x00 not HTTP\r\n\r\n",
        b"\x16\x03\x01\x02\x00",
        head("/v1/ops/add", 3, "Transfer-Encoding: chunked"),
        head("/v1/ops/add", -1),
        head("/v1/ops/add", 0, "Cookie: " + "x" * 30_000),
        b"POST /v1/ops/add HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n",
    ],
    ids=["garbage", "TLS", "two framings", "negative length", "long header", "bad chunk"],
)
def test_broken_http_gets_a_json_error(server, data):
    with RawConnection(server, data) as connection:
        status, error = connection.result()
        assert (status, error["code"]) == (400, "unreadable")
        assert connection.is_closed()


@pytest.mark.parametrize("ending", [b"HTTP/1.0\r\n", b"HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"])
def test_a_connection_closes_when_asked_to(server, ending):
    with RawConnection(server, b"GET /health/live " + ending + b"\r\n") as connection:
        assert connection.result() == (200, {"live": True})
        assert connection.is_closed()


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("step", [1, 3, 10_000])
def test_a_stray_line_break_before_a_request_is_ignored(server, chunked, step):
    request = head("/v1/ops/add", len(BODY)) + BODY
    if chunked:
        start = b"POST /v1/ops/add HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
        request = start + b"%x\r\n%b\r\n4\r\n\r\n\r\n\r\n0\r\n\r\n" % (len(BODY), BODY)
    data = 2 * (b"\r\n" + request) + b"\r\n"
    with RawConnection(server) as connection:
        connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for _ in range(2):
            for at in range(0, len(data), step):
                connection.send(data[at : at + step])
            assert [connection.result()[1]["outputs"]["out"]["data"] for _ in range(2)] == [[4, 6], [4, 6]]


@pytest.mark.parametrize(
    ("url", "status"),
    [
        ("http://localhost:1/v1/info?a=b", 200),
        ("HTTPS://127.0.0.1/v1/info", 200),
        ("http://localhost", 200),
        ("http://other.example/v1/info", 403),
    ],
)
def test_the_request_line_may_hold_a_whole_url(server, url, status):
    with RawConnection(server, head(url, 0, method="GET")) as connection:
        assert connection.reply()[0] == status


def test_http_1_0_gets_no_continue(server):
    start = b"POST /v1/ops/add HTTP/1.0\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n" % len(BODY)
    with RawConnection(server, start) as connection:
        wait_until(lambda: server.metric("opserve_memory_reserved_bytes") == len(BODY))
        connection.send(BODY)
        assert connection.reply()[0] == 200


def test_head_gives_the_length_without_the_body(server):
    assert server.http.head("/v1/ops").headers["content-length"] == str(len(server.http.get("/v1/ops").content))


def test_a_stalled_upload_holds_up_nobody_and_is_let_go(server, strict):
    start = head("/v1/ops/add", 1_000_000) + bytes(100_000)
    with RawConnection(server, start):
        wait_until(lambda: server.metric("opserve_memory_reserved_bytes") == 1_000_000)
        assert server.http.post("/v1/ops/add", json=ADD).status_code == 200
    wait_until(lambda: server.metric("opserve_memory_reserved_bytes") == 0)
    chunked = b"POST /v1/ops/add HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\n"
    with RawConnection(strict, start) as first, RawConnection(strict, chunked) as second:
        for connection in (first, second):
            status, error = connection.result()
            assert (status, error["error"]) == (400, "the body stopped arriving for 1 s")
        assert strict.metric("opserve_memory_reserved_bytes") == 0


def test_a_stalled_download_is_let_go(strict):
    body = {"inputs": {"x": [1.0]}, "attrs": {"shape": [16 << 20]}}
    with RawConnection(strict, request_bytes("/v1/ops/expand", body)) as connection:
        connection.file.peek()
        wait_until(lambda: strict.metric("opserve_requests_in_flight") == 0)


def test_a_head_that_never_ends_is_let_go(strict):
    with RawConnection(strict, LIVE[:-5]) as connection:
        assert connection.is_closed()


def test_a_proxy_may_reuse_a_connection_after_six_seconds(server):
    with RawConnection(server, LIVE) as connection:
        dated = parsedate_to_datetime(connection.reply()[1]["date"])
        time.sleep(6)
        connection.send(LIVE)
        status, headers, _ = connection.reply()
        assert status == 200
        assert parsedate_to_datetime(headers["date"]) > dated


def test_probes_are_answered_while_large_json_is_read_and_written(server):
    values = np.arange(4 << 20, dtype=np.float32)
    body = json.dumps({"inputs": {"x": {"dtype": "float32", "data": values.tolist()}}}).encode()
    with RawConnection(server, head("/v1/ops/neg", len(body)) + body) as large, ThreadPoolExecutor() as pool:
        answered = pool.submit(large.file.peek)
        # The body is all sent, so each of these gets through while the server works on it.
        probes = 0
        while not answered.done():
            probes += server.http.get("/health/live").status_code == 200
        assert probes >= 15
        np.testing.assert_array_equal(large.result()[1]["outputs"]["out"]["data"], -values)


def test_a_120_mib_tensor_needs_no_shared_memory_or_writable_disk(start_server):
    mounts = 'mount -t tmpfs -o size=64m shm /dev/shm && mount -o remount,bind,ro / && exec "$@"'
    confined = ["unshare", "--map-root-user", "--mount", "sh", "-c", mounts, "sh"]
    if not shutil.which("unshare") or subprocess.run([*confined, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    x = np.arange(30 << 20, dtype=np.int32)
    out = call(start_server(command=[*confined, *SERVE]), "/v1/ops/neg", {"inputs": {"x": x}})["outputs"]["out"]
    assert np.array_equal(out, -x)


JAVA = """
import java.net.URI;
import java.net.http.*;

class Post {
    public static void main(String[] args) throws Exception {
        var client = HttpClient.newHttpClient();
        for (int padding : new int[] {0, 300000}) {
            var body = HttpRequest.BodyPublishers.ofString(" ".repeat(padding) + args[1]);
            var request = HttpRequest.newBuilder(URI.create(args[0])).POST(body).build();
            System.out.println(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
        }
    }
}
"""


def test_an_offer_of_http2_is_ignored(server):
    upgrade = "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAEAAEAAAAIAAAAB"
    with RawConnection(server, 2 * request_bytes("/v1/ops/add", ADD, *upgrade)) as connection:
        assert [connection.result()[1]["outputs"]["out"].tolist() for _ in range(2)] == [[4, 6], [4, 6]]


@pytest.mark.skipif(not shutil.which("javac"), reason="needs a JDK")
def test_javas_default_client(server, tmp_path):
    (source := tmp_path / "Post.java").write_text(JAVA)
    printed = subprocess.check_output(["java", source, f"{server.url}/v1/ops/add", BODY], text=True)
    assert [json.loads(line)["outputs"]["out"]["data"] for line in printed.splitlines()] == [[4, 6], [4, 6]]
