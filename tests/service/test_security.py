"""Keys and roles, TLS, and the bind, Host and Origin rules."""

import re
import shutil
import subprocess
from base64 import b64encode
from hashlib import sha256
from urllib.parse import urljoin

import httpx
import numpy as np
import pytest

from opserve_service.api import ROUTES
from opserve_service.settings import Settings
from tests.support import Server, wait_until
from tests.support.calls import ADD, RawConnection, call, error_of, head, node

ROLES = ("admin", "compute", "infer", "metrics")
SCALE = {
    "inputs": {"x": {"dtype": "float32", "shape": [2]}},
    "constants": {"secret": {"dtype": "float32", "data": [31337, 271828]}},
    "nodes": [node("mul", {"a": "x", "b": "secret"}, "inner"), node("tanh", {"x": "inner"}, "y")],
    "outputs": ["y"],
}
X = {"inputs": {"x": [0, 0]}}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text("".join(f"{role}-team {role} key-of-{role}\n" for role in ROLES))
    with Server("--api-key", "root-key", "--key-file", keys, data_dir=tmp_path_factory.mktemp("store")) as server:
        call(server, "/v1/graphs/scale", {"graph": SCALE}, "PUT")
        yield server


def test_everything_but_health_and_the_pages_needs_a_key(locked):
    with httpx.Client(base_url=locked.url, trust_env=False) as anonymous:
        answered = {route.path for route in ROUTES if anonymous.request(route.method, route.path).status_code != 401}
        assert answered == {"/", "/docs", "/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready"}
        reply = anonymous.get("/no/such/route")
    error_of(reply, 401, "unauthorized")
    assert reply.headers["www-authenticate"] == "Bearer"


@pytest.mark.parametrize("given", ["", "Bearer", "Bearer root-ke", "Bearer root-key2", "Basic root-key", "root-key"])
def test_a_wrong_key_is_refused(locked, given):
    error_of(locked.http.get("/v1/info", headers={"authorization": given}), 401, "unauthorized")


@pytest.mark.parametrize(
    ("authorization", "key", "status"),
    [("", "root-key", 200), ("Bearer another", "root-key", 200), ("Bearer root-key", "another", 200), ("", "x", 401)],
)
def test_a_key_may_come_as_x_api_key(locked, authorization, key, status):
    assert locked.http.get("/v1/info", headers={"authorization": authorization, "x-api-key": key}).status_code == status


@pytest.mark.parametrize(
    ("path", "host"),
    [
        ("/health/live/../../v1/info", "localhost"),
        ("/health/live%2F..%2F..%2Fv1%2Finfo", "localhost"),
        ("/v1/info?/health/live", "localhost"),
        ("//v1/info", "localhost"),
        ("/v1/info", "localhost/health/live?"),
    ],
)
def test_no_spelling_of_a_path_avoids_the_key(locked, path, host):
    with RawConnection(locked, f"GET {path} HTTP/1.1\r\nHost: {host}\r\n\r\n".encode()) as connection:
        assert connection.result()[0] in (400, 401)


def test_a_body_is_not_read_before_its_key_is(locked):
    with RawConnection(locked, head("/v1/ops/add", 1 << 30)) as connection:
        assert connection.result()[0] == 401
        assert locked.metric("opserve_memory_reserved_bytes") == 0


@pytest.mark.parametrize(
    ("method", "path", "body", "allowed"),
    [
        ("PUT", "/v1/graphs/scale", {"graph": SCALE}, "admin"),
        ("POST", "/v1/ops/add", ADD, "admin compute"),
        ("POST", "/v1/run", X | {"graph": SCALE}, "admin compute"),
        ("POST", "/v1/explain", X | {"graph": "scale"}, "admin compute"),
        ("POST", "/v1/graphs/scale/run", X, "admin compute infer"),
        ("POST", "/v1/graphs/scale/run", X | {"outputs": ["y"]}, "admin compute infer"),
        ("POST", "/v1/graphs/scale/run", X | {"outputs": ["secret"]}, "admin compute"),
        ("POST", "/v1/graphs/scale/run", X | {"outputs": ["y", "inner"], "profile": True}, "admin compute"),
        ("POST", "/v1/graphs/scale/run", X | {"grad": {"of": "y", "wrt": ["x"]}}, "admin compute"),
        ("POST", "/v1/graphs/scale/run", X | {"constants": {"secret": [1, 1]}}, "admin compute"),
        ("GET", "/v1/info", None, "admin compute infer"),
        ("GET", "/metrics", None, "admin metrics"),
    ],
)
def test_roles(locked, method, path, body, allowed):
    statuses = {
        role: locked.http.request(method, path, json=body, headers=bearer(f"key-of-{role}")).status_code
        for role in ROLES
    }
    assert statuses == {role: 200 if role in allowed.split() else 403 for role in ROLES}


def test_an_infer_key_cannot_feed_stored_weights_through_a_graph(locked):
    body = {"inputs": {"x": call(locked, "/v1/tensors", np.array([31337, 271828], np.float32))}}
    assert locked.http.post("/v1/graphs/scale/run", json=body).status_code == 200
    error_of(locked.http.post("/v1/graphs/scale/run", json=body, headers=bearer("key-of-infer")), 403, "forbidden")


def test_an_infer_key_gets_no_profile(locked):
    replies = {
        role: locked.http.post("/v1/graphs/scale/run", json=X | {"profile": True}, headers=bearer(f"key-of-{role}"))
        for role in ("compute", "infer")
    }
    assert "tanh" in replies["compute"].text
    assert replies["infer"].json().keys() == {"outputs", "version"}


def test_the_docs_page_opens_with_no_key_and_under_any_prefix(locked):
    page = locked.http.get("/docs", headers={"authorization": ""})
    assert (page.status_code, "needs an API key" in page.text) == (200, True)
    (server,) = locked.http.get("/openapi.json").json()["servers"]
    assert urljoin("https://ops.example/team/openapi.json", server["url"]) == "https://ops.example/team/"


@pytest.mark.parametrize(("path", "links"), [("/", ["docs"]), ("/docs", [".", "openapi.json"])])
def test_a_page_loads_nothing_and_may_run_only_its_own_script(server, path, links):
    page = server.http.get(path)
    inline = dict(re.findall(r"<(style|script)\b[^>]*>(.*?)</\1>", page.text, re.DOTALL))
    hashes = {kind: f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'" for kind, text in inline.items()}
    assert dict(rule.split(" ", 1) for rule in page.headers["content-security-policy"].split("; ")) == {
        "script-src": hashes["script"],
        "style-src": hashes["style"],
        "connect-src": "'self'",
        "require-trusted-types-for": "'script'",
    } | dict.fromkeys(["default-src", "base-uri", "form-action", "frame-ancestors", "trusted-types"], "'none'")
    assert re.findall(r'\b(?:src|href|action)="([^"]*)', page.text) == links
    assert not re.search(r"(?<!hf)://|url\(|\bimport\b", page.text)
    assert not re.search(r"Storage|cookie|indexedDB", page.text), "the key stays in memory"


def test_keys_rotate_without_a_restart(start_server, tmp_path):
    keys = tmp_path / "keys"
    keys.write_bytes("\ufeff# name role key\r\n\r\nci\tadmin  old-key  # until May\r\n".encode())
    server = start_server("--key-file", keys)

    def working():
        return [key for key in ("old-key", "new-key") if server.http.get("/v1/info", headers=bearer(key)).is_success]

    assert working() == ["old-key"]
    keys.write_text("ci admin old-key\nci admin new-key\n")
    assert working() == ["old-key", "new-key"]
    keys.write_text("ci admin new-key\nmisplaced-key admin\n")
    assert working() == ["new-key"]
    wait_until(lambda: "line 2" in server.output())
    keys.unlink()
    assert working() == ["new-key"]
    keys.write_text("")
    assert working() == []
    assert server.http.get("/v1/info").status_code == 401
    server.stop()
    assert not any(key in server.output() for key in ("old-key", "new-key", "misplaced-key"))


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:1234"}, 200),
        ({"host": "[::1]:1234"}, 200),
        ({"host": "rebound.example"}, 403),
        ({"host": "localhost.rebound.example"}, 403),
        ({"host": "localhost:1234", "origin": "http://localhost:1234"}, 200),
        ({"host": "localhost:1234", "origin": "http://localhost:9999"}, 403),
        ({"host": "rebound.example", "origin": "http://rebound.example"}, 403),
        ({"origin": "https://other.example"}, 403),
        ({"origin": "null"}, 403),
    ],
)
def test_a_keyless_server_refuses_foreign_sites(server, headers, status):
    assert server.http.post("/v1/ops/add", json=ADD, headers=headers).status_code == status


def test_a_server_with_keys_takes_any_host_but_no_foreign_origin(locked):
    assert locked.http.post("/v1/ops/add", json=ADD, headers={"host": "ops.example"}).status_code == 200
    error_of(locked.http.post("/v1/ops/add", json=ADD, headers={"origin": "https://other.example"}), 403, "forbidden")


@pytest.mark.parametrize(
    ("flags", "statuses"), [(["--allowed-hosts", "Ops.Example"], [200, 200, 403]), (["--no-auth"], [200, 403, 200])]
)
def test_more_hosts_can_be_allowed(start_server, flags, statuses):
    server = start_server(*flags)
    tried = {"host": "ops.example:443"}, {"origin": "https://ops.example"}, {"host": "other.example"}
    assert [server.http.get("/v1/info", headers=headers).status_code for headers in tried] == statuses
    for probe in "/health/live", "/health/ready", "/v2/health/ready":
        assert server.http.get(probe, headers={"host": "10.1.2.3:8000"}).status_code == 200


def test_only_allowed_origins_may_call_and_read(start_server, locked):
    server = start_server("--api-key", "key", "--allowed-origins", "HTTPS://App.Example:443/, http://localhost:3000")
    asks = {"access-control-request-method": "PUT", "access-control-request-headers": "x-api-key", "authorization": ""}
    for origin in "https://app.example", "http://localhost:3000":
        preflight = server.http.options("/v1/graphs/a", headers=asks | {"origin": origin})
        granted = [preflight.headers[f"access-control-allow-{what}"] for what in ("origin", "methods", "headers")]
        assert (preflight.status_code, granted) == (200, [origin, "PUT", "x-api-key"])
        for key, status in ("key", 200), ("wrong", 401):
            reply = server.http.post("/v1/ops/add", json=ADD, headers=bearer(key) | {"origin": origin})
            assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (status, origin)
    foreign = "http://app.example", "https://app.example:8443", "https://app.example.other", "null"
    for refusing, origin in [*((server, origin) for origin in foreign), (locked, "https://app.example")]:
        reply = refusing.http.options("/v1/ops/add", headers=asks | {"origin": origin})
        assert "--allowed-origins" in error_of(reply, 403, "forbidden")["error"]
        assert "access-control-allow-origin" not in reply.headers


@pytest.mark.parametrize(
    ("origin", "cause"),
    [("app.example", "a scheme"), ("https://app.example/chat", "no path"), ("null", "not an origin"), ("*", "api-key")],
)
def test_a_bad_allowed_origin_is_refused(origin, cause):
    with pytest.raises(ValueError, match=cause):
        Settings(allowed_origins=[origin])


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_tls(start_server, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", cert], check=True, capture_output=True)
    server = start_server("--tls-cert", cert, "--tls-key", key)
    assert server.url.startswith("https://127.0.0.1:")
    for size in (3, 20_000, 5_000_000, 3):
        x = np.arange(size, dtype=np.int32)
        np.testing.assert_array_equal(call(server, "/v1/ops/neg", {"inputs": {"x": x}})["outputs"]["out"], -x)
    with pytest.raises(httpx.TransportError):
        server.http.get(server.url.replace("https", "http") + "/health/live")
    assert server.stop() == 0
