"""The compose file, the manifests and the dashboard, checked as far as they can be with no engine and no cluster."""

import json
import math
import shutil
import subprocess

import httpx
import kubernetes_validate
import pytest
import yaml

import opserve
from opserve_service.settings import Settings
from tests.deploy.support import KEY, ROOT, answers, check_projection, free_port, output_of, push_projection, require
from tests.generation.helpers import push_llama
from tests.support import wait_until

KUBERNETES = "1.33"
MONITORING = ROOT / "deploy/monitoring"


@pytest.fixture(scope="module")
def services():
    compose = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    return json.loads(output_of(*compose, "--profile", "*", "config", "--format", "json", cwd=ROOT))["services"]


def test_compose_starts_one_server_by_default_and_publishes_only_on_loopback(services):
    assert [name for name, service in services.items() if "profiles" not in service] == ["opserve"]
    assert services["opserve"]["ports"][0]["published"] == "8000"
    for service in services.values():
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        assert all(volume["type"] == "volume" or (ROOT / volume["source"]).is_file() for volume in service["volumes"])
        if "build" in service:
            assert f" AS {service['build']['target']}\n" in (ROOT / "Dockerfile").read_text()


def test_composes_variables_let_in_prometheus_but_no_web_page(services, start_server):
    variables = services["opserve"]["environment"]
    server = start_server(env={name: value for name, value in variables.items() if value is not None})
    [job] = yaml.safe_load((MONITORING / "prometheus.yml").read_text())["scrape_configs"]
    for target in job["static_configs"][0]["targets"]:
        assert target.partition(":")[0] in services
        assert server.http.get("/metrics", headers={"host": target}).status_code == 200
    assert server.http.get("/metrics", headers={"host": "rebound.example"}).status_code == 403


def test_every_query_of_the_dashboard_has_data_in_a_real_prometheus(server, tmp_path):
    require("prometheus")
    config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    config["global"]["scrape_interval"] = "200ms"
    config["scrape_configs"][0]["static_configs"] = [{"targets": [f"127.0.0.1:{server.port}"]}]
    (tmp_path / "prometheus.yml").write_text(yaml.dump(config))
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    empty = [target["expr"] for panel in panels for target in panel["targets"]]
    address = f"127.0.0.1:{free_port()}"

    def has_data(query):
        query = query.replace("$instance", ".*").replace("$__rate_interval", "1m")
        series = httpx.get(f"http://{address}/api/v1/query", params={"query": query}).json()["data"]["result"]
        return any(math.isfinite(float(one["value"][1])) for one in series)

    def all_have_data():
        check_projection(client)
        client.ops.abs([-1.0])
        client.complete("llama", "the cat " * 20, ignore_eos=True)  # long enough to leave a page in the prefix cache
        empty[:] = [query for query in empty if not has_data(query)]
        return not empty

    with opserve.Client(server.url) as client:
        push_projection(client)
        push_llama(client, tmp_path)
        prometheus = subprocess.Popen(
            ["prometheus", f"--web.listen-address={address}"], cwd=tmp_path, stderr=subprocess.DEVNULL
        )
        try:
            wait_until(lambda: answers(f"http://{address}/-/ready"))
            wait_until(all_have_data)
        finally:
            prometheus.kill()
            prometheus.wait()
            assert empty == []


def volume_at(pod, path):
    [container] = pod["containers"]
    [name] = [mount["name"] for mount in container["volumeMounts"] if mount["mountPath"] == path]
    return next(volume for volume in pod["volumes"] if volume["name"] == name)


def serve_arguments(resources):
    configs = [resource["spec"]["serveConfigV2"] for resource in resources if resource["kind"] == "RayService"]
    return yaml.safe_load(configs[0])["applications"][0]["args"] if configs else {}


def pods_of(resource):
    spec = resource.get("spec")
    match resource["kind"]:
        case "Deployment":
            return [spec["template"]["spec"]]
        case "InferenceService":
            scaling = {"minReplicas", "maxReplicas", "scaleMetric", "scaleTarget"}
            return [{name: value for name, value in spec["predictor"].items() if name not in scaling}]
        case "RayService":
            cluster = spec["rayClusterConfig"]
            return [group["template"]["spec"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]
    return []


@pytest.mark.parametrize(("variant", "tag"), [("cpu", "cpu"), ("gpu", "cuda"), ("kserve", "cpu"), ("kuberay", "ray")])
def test_manifests_meet_the_schemas_and_fit_the_server(server, tmp_path, variant, tag):
    require("kubectl")
    shutil.copytree(ROOT / "deploy/kubernetes", tmp_path, dirs_exist_ok=True)
    (tmp_path / "shared/keys").write_text(f"deploy admin {KEY}\n")
    resources = list(yaml.safe_load_all(output_of("kubectl", "kustomize", tmp_path / variant)))
    pods = [pod for resource in resources for pod in pods_of(resource)]
    # The schemas of KServe and KubeRay are not at hand, so of their resources only the pods are checked.
    standard = [resource for resource in resources if resource["kind"] not in ("InferenceService", "RayService")]
    for resource in standard + [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": pod} for pod in pods
    ]:
        kubernetes_validate.validate(resource, KUBERNETES, strict=True)

    assert pods
    names = {resource["metadata"]["name"] for resource in resources}
    for pod in pods:
        [container] = pod["containers"]
        assert container["image"] == f"registry.example.com/opserve:{tag}"
        assert pod["enableServiceLinks"] is False
        assert {mount["name"] for mount in container["volumeMounts"]} == {volume["name"] for volume in pod["volumes"]}
        for volume in pod["volumes"]:
            assert {*volume.get("secret", {}).values(), *volume.get("persistentVolumeClaim", {}).values()} <= names
        settings = {x["name"].removeprefix("OPSERVE_").lower(): x["value"] for x in container.get("env", [])}
        assert settings.keys() <= Settings.model_fields.keys()
        if any("persistentVolumeClaim" in volume for volume in pod["volumes"]):
            assert "emptyDir" in volume_at(pod, (settings | serve_arguments(resources))["cache_dir"])
        for probe in container.keys() & {"readinessProbe", "livenessProbe"}:
            assert server.http.get(container[probe]["httpGet"]["path"]).status_code == 200
