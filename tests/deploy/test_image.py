"""The CPU image, really built and run. WHEEL names a wheel to put in it; with none, the build compiles one."""

import json
import os
import re
import shutil
from contextlib import closing, contextmanager

import httpx
import numpy as np
import pytest

import opserve
from tests.deploy.builders import Buildah, Docker
from tests.deploy.support import KEY, ROOT, answers, check_projection, free_port, push_projection
from tests.generation.helpers import push_llama
from tests.support import wait_until


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    flags = []
    if wheel := os.environ.get("WHEEL"):
        folder = tmp_path_factory.mktemp("wheel")
        shutil.copy(wheel, folder)
        flags = ["--build-context", f"wheel={folder}"]
    kind = {"docker": Docker, "buildah": Buildah}[os.environ["BUILDER"]]
    with closing(kind(tmp_path_factory.mktemp("image"))) as builder:
        builder.build(*flags)
        yield builder


@contextmanager
def serving(image, log):
    """A container's URL and variables. At the end it gets SIGTERM, and must exit with 0."""
    port = free_port()
    url, env = f"http://127.0.0.1:{port}", {"OPSERVE_PORT": port, "OPSERVE_API_KEY": KEY}
    with log.open("w") as file:
        process = image.start(port, env, file)
    try:
        wait_until(lambda: process.poll() is not None or answers(f"{url}/health/ready"))
        assert process.poll() is None, log.read_text()
        yield url, env
    finally:
        if process.poll() is None:
            image.terminate(next(json.loads(line)["pid"] for line in log.read_text().splitlines() if '"url"' in line))
    assert process.wait(60) == 0, log.read_text()


def test_a_graph_outlives_its_container(image, tmp_path):
    with serving(image, tmp_path / "first.log") as (url, _), opserve.Client(url, api_key=KEY) as client:
        push_projection(client)
        check_projection(client)
    with serving(image, tmp_path / "second.log") as (url, _), opserve.Client(url, api_key=KEY) as client:
        check_projection(client)


def test_it_serves_unprivileged_on_a_read_only_root(image, tmp_path):
    with serving(image, tmp_path / "log") as (url, env), opserve.Client(url, api_key=KEY) as client:
        assert image.beside(["sh", "-c", '[ "$(id -u)" = 10001 ] && [ -w /data ] && ! touch /tmp/x'], env) == 0
        assert httpx.get(f"{url}/v1/info").status_code == 401
        x = np.arange(30 << 20, dtype=np.int32)  # 120 MiB, twice Docker's /dev/shm
        assert np.array_equal(client.ops.neg(x), -x)


def test_the_hubs_cache_is_writable_and_a_chat_works_on_a_read_only_root(image, tmp_path):
    probe = "import os, huggingface_hub.constants as hub; os.makedirs(hub.HF_HUB_CACHE)"
    with serving(image, tmp_path / "log") as (url, env), opserve.Client(url, api_key=KEY) as client:
        assert image.beside(["python", "-c", probe], env) == 0
        push_llama(client, tmp_path)
        assert client.chat("llama", "hello", schema={"const": "yes"}).text == '"yes"'


def test_the_health_check_follows_the_server(image, tmp_path):
    kind, *command = image.config["Healthcheck"]["Test"]
    assert kind == "CMD"
    with serving(image, tmp_path / "log") as (_, env):
        assert image.beside(command, env) == 0
        assert image.beside(["env", f"OPSERVE_PORT={free_port()}", *command], env) == 1


def test_it_is_small_and_has_no_build_tools(image):
    megabytes = int(image.shell("du --summarize --one-file-system --bytes /").split()[0]) / 1e6
    print(f"The image unpacks to {megabytes:.0f} MB.")
    assert megabytes < 660  # of which PyAV and Pillow take 160
    assert image.shell("for tool in cc c++ gcc g++ cmake pip; do command -v $tool; done; true") == ""
    assert list(image.config["Volumes"]) == ["/data"]


def test_every_package_in_it_is_pinned(image):
    def spelled(text):
        return set(re.sub(r"==|[-_]", "-", text.lower()).split())

    installed = image.shell("cd /opt/opserve/lib/*/site-packages && ls -d *.dist-info | grep -v ^opserve-")
    assert spelled(installed.replace(".dist-info", "")) <= spelled((ROOT / "constraints.txt").read_text())
