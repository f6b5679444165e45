"""What the deployment tests share."""

import json
import shutil
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import pytest

import opserve
from tests.support.server import clean_env

ROOT = Path(__file__).parents[2]
KEY = "test-admin-key"
WEIGHTS = np.random.default_rng(0).standard_normal((256, 256), np.float32) / 16
EXAMPLES = {"curl": ("sh", "curl.sh"), "node": ("node", "node.mjs"), "javac": ("java", "JavaClient.java")}
"""Each example's command, by the tool that it needs."""


def output_of(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout.strip()


def require(tool):
    if not shutil.which(tool):
        pytest.skip(f"{tool} is not installed")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def answers(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).status_code == 200
    return False


def push_projection(client):
    graph = opserve.Graph()
    graph.output("y", graph.input("x", "float32", ["rows", 256]) @ WEIGHTS)
    client.register("projection", graph, batch=True)


def check_projection(client, rows=3):
    x = np.random.default_rng(rows).standard_normal((rows, 256), np.float32)
    np.testing.assert_allclose(client.graph("projection").run({"x": x})["y"], x @ WEIGHTS, atol=1e-4)


def check_example(tool, url, key):
    require(tool)
    runner, file = EXAMPLES[tool]
    env = clean_env({"OPSERVE_URL": url} | ({"OPSERVE_API_KEY": key} if key else {}))
    softmax, pushed, ran = map(json.loads, output_of(runner, ROOT / "examples" / file, env=env).splitlines())
    np.testing.assert_allclose(softmax["outputs"]["out"]["data"], np.exp([1, 2, 3]) / np.exp([1, 2, 3]).sum(), 1e-6)
    assert pushed["name"] == "project"
    assert ran["outputs"]["y"] == {"dtype": "float32", "shape": [2, 2], "data": [4, 5, 10, 11]}
