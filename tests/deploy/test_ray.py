"""A real Ray with two replicas."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

import opserve
from tests.deploy.cluster import BIN, URL, Cluster
from tests.deploy.support import EXAMPLES, KEY, ROOT, check_example, check_projection, push_projection
from tests.generation.helpers import check_streams, push_llama
from tests.support import Server

ADMIN = {"authorization": f"Bearer {KEY}"}
CALLERS = 6
MOST_CALLS = 20_000


def samples(name):
    with suppress(httpx.TransportError):
        reply = httpx.get(f"{URL}/metrics", headers=ADMIN, timeout=30)
        families = text_string_to_metric_families(reply.text) if reply.is_success else []
        return [sample for family in families for sample in family.samples if sample.name == name]
    return []


def ready_replicas():
    return {sample.labels["replica"] for sample in samples("opserve_processes_ready") if sample.value}


@contextmanager
def load(rows=64):
    """SDK calls from several threads, each checked. The first one lost fails the test."""
    stop = threading.Event()

    def keep_calling(number):
        with opserve.Client(URL, api_key=KEY) as client:
            for _ in range(MOST_CALLS):
                if stop.is_set():
                    return
                check_projection(client, rows + number)

    with ThreadPoolExecutor(CALLERS) as threads:
        callers = [threads.submit(keep_calling, number) for number in range(CALLERS)]
        try:
            yield
        finally:
            stop.set()
        for caller in callers:
            caller.result()


def runs_by_process(cluster):
    runs = [line["pid"] for line in cluster.requests() if line["path"].endswith("projection/run")]
    return {pid: runs.count(pid) for pid in set(runs)}


class TestOneCommand:
    @pytest.fixture(scope="class")
    @staticmethod
    def cluster():
        with Cluster() as cluster:
            (cluster.home / "keys").write_text(f"deploy admin {KEY}\nsearch infer infer-key\n")
            cluster.command = cluster.serve("--key-file", "keys", "--threads", 1, "--min-replicas", 2)
            cluster.wait_for(lambda: len(ready_replicas()) == 2)
            with opserve.Client(URL, api_key=KEY) as client:
                push_projection(client)
            yield cluster

    @pytest.fixture(scope="class")
    @staticmethod
    def lone(cluster):
        with Server("--key-file", cluster.home / "keys", data_dir=cluster.home / "lone") as server:
            yield server

    def test_a_graph_pushed_through_one_replica_runs_on_the_other(self, cluster):
        with load():
            cluster.wait_for(lambda: len(runs_by_process(cluster)) == 2)
        [pusher] = [line["pid"] for line in cluster.requests() if line["method"] == "PUT"]
        assert runs_by_process(cluster).keys() > {pusher}

    def test_any_scrape_has_every_replicas_counters(self, cluster):
        with opserve.Client(URL, api_key=KEY) as client:
            for _ in range(40):
                client.ops.abs([-1.0])
        for _ in range(6):
            counts = [sample.value for sample in samples("opserve_requests_total") if sample.labels.get("op") == "abs"]
            assert sum(counts) == 40

    @pytest.mark.parametrize(
        ("key", "method", "path", "body", "status"),
        [
            (KEY, "POST", "/v1/ops/softmax", b'{"inputs": {"x": [1, 2]}}', 200),
            (KEY, "GET", "/v2/health/ready", b"", 200),
            (KEY, "GET", "/openapi.json", b"", 200),
            (KEY, "POST", "/v1/ops/softmax", b"{", 400),
            ("wrong", "GET", "/v1/info", b"", 401),
            ("infer-key", "POST", "/v1/ops/softmax", b"{}", 403),
            (KEY, "POST", "/v1/graphs/absent/run", b'{"inputs": {}}', 404),
            (KEY, "DELETE", "/v1/info", b"", 405),
            (KEY, "POST", "/v1/ops/sequence_mask", b'{"inputs": {"lengths": [1099511627776]}}', 413),
            (KEY, "POST", "/v1/ops/matmul", b'{"inputs": {"a": [[1, 2]], "b": [[1, 2]]}}', 422),
        ],
    )
    def test_replies_are_those_of_a_lone_server(self, lone, key, method, path, body, status):
        headers = {"authorization": f"Bearer {key}", "x-request-id": "mine"}
        ours, theirs = (httpx.request(method, url + path, content=body, headers=headers) for url in (URL, lone.url))
        assert ours.status_code == theirs.status_code == status
        assert ours.json() == theirs.json() or ours.json()["code"] == "too_large"  # which quotes a replica's share
        for name in ("content-type", "x-request-id", "www-authenticate", "allow"):
            assert ours.headers.get(name) == theirs.headers.get(name)

    @pytest.mark.parametrize("tool", EXAMPLES)
    def test_an_example_with_no_sdk(self, cluster, tool):
        check_example(tool, URL, KEY)

    def test_a_large_tensor_goes_both_ways(self, cluster):
        x = np.arange(8 << 20, dtype=np.int32)
        with opserve.Client(URL, api_key=KEY) as client:
            assert np.array_equal(client.ops.neg(x), -x)

    def test_streams_go_through_the_proxy(self, cluster):
        with opserve.Client(URL, api_key=KEY) as client:
            push_llama(client, cluster.home)
        with httpx.Client(base_url=URL, headers=ADMIN, timeout=60) as http:
            proxy = SimpleNamespace(http=http)
            proxy.metric = partial(Server.metric, proxy)
            check_streams(proxy)

    def test_killing_a_replica_under_load_loses_no_call(self, cluster):
        before = runs_by_process(cluster)
        with load():
            cluster.wait_for(lambda: sum(runs_by_process(cluster).values()) > sum(before.values()) + 50)
            victim = min(runs_by_process(cluster))
            os.kill(victim, signal.SIGKILL)
            cluster.wait_for(lambda: len(runs_by_process(cluster)) == 3)  # its replacement is serving

    def test_sigterm_ends_it_cleanly(self, cluster):
        cluster.command.terminate()
        assert cluster.command.wait(90) == 0
        with pytest.raises(httpx.ConnectError):
            httpx.get(URL)


def test_serve_run_scales_up_under_load_and_keeps_a_keyless_server_local():
    with Cluster() as cluster:
        cluster.start_head()
        settings = f"data_dir={cluster.home}/store", "threads=1", "max_replicas=2", "target_requests=0.5"
        cluster.start(BIN / "serve", "run", "opserve_service.ray_serve:build", *settings)
        cluster.wait_until_ready()
        assert len(ready_replicas()) == 1
        # The proxy believes this header from loopback, so the call looks as if it came from elsewhere.
        assert httpx.get(f"{URL}/v1/info", headers={"x-forwarded-for": "192.0.2.1"}).json()["code"] == "forbidden"
        with opserve.Client(URL) as client:
            push_projection(client)
        with load():
            cluster.wait_for(lambda: len(runs_by_process(cluster)) == 2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Ray's own
def test_the_kuberay_manifest_holds_a_valid_serve_config(tmp_path):
    from ray.serve.schema import ServeDeploySchema

    from opserve_service.ray_serve import build

    manifest = yaml.safe_load((ROOT / "deploy/kubernetes/kuberay/ray-service.yaml").read_text())["spec"]
    [application] = ServeDeploySchema.model_validate(yaml.safe_load(manifest["serveConfigV2"])).applications
    assert application.import_path == f"{build.__module__}:{build.__name__}"
    assert f"ray=={manifest['rayClusterConfig']['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()
    (tmp_path / "keys").write_text(f"deploy admin {KEY}")
    on_gpus = build(application.args | {"key_file": tmp_path / "keys", "devices": "cuda,cpu"})
    assert on_gpus._bound_deployment.ray_actor_options == {"num_cpus": 4, "num_gpus": 1}
