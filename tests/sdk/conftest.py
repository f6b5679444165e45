import os
import shutil
import ssl
import subprocess
from types import SimpleNamespace

import pytest

from tests.sdk.proxy import running_proxy
from tests.support import Server


@pytest.fixture(scope="session")
def secure(tmp_path_factory):
    """A server with TLS and a key, and the context that trusts its certificate."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    folder, key = tmp_path_factory.mktemp("secure"), "a-key-that-is-long-enough"
    cert, private = folder / "cert.pem", folder / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=sdk -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", private, "-out", cert], check=True, capture_output=True)
    with Server("--tls-cert", cert, "--tls-key", private, "--api-key", key, data_dir=folder / "store") as server:
        yield SimpleNamespace(url=server.url, key=key, trust=ssl.create_default_context(cafile=cert))


@pytest.fixture
def set_proxies(monkeypatch):
    """Sets these variables in place of the environment's own proxy settings."""

    def replace(**variables):
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return replace


@pytest.fixture
def proxy():
    with running_proxy() as running:
        yield running
