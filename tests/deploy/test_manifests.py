import json
import re
import runpy
import sys
import tomllib

import grpc
import pytest
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc

from actfeed_server.app.config import load_options, settings_from
from actfeed_server.app.security import check_exposure
from actfeed_storage.base.sizes import parse_size
from tests.daemons import serve
from tests.deploy.tools import DEPLOY, output

OVERHEAD = 200e6
DOCKERFILE = (DEPLOY / "docker/Dockerfile").read_text()
INSTALLER = runpy.run_path(str(DEPLOY / "install_daemon.py"))


def accepted(flags, variables=None):
    """The settings that the daemon makes of these, once it agrees to listen with them."""
    settings = settings_from(load_options(flags, variables or {}))
    check_exposure(settings)
    return settings


def port(address):
    return int(address.rpartition(":")[2])


@pytest.fixture(scope="module")
def cluster():
    built = yaml.safe_load_all(output("kustomize", "build", DEPLOY / "kubernetes"))
    return {resource["kind"]: resource for resource in built}


def test_the_systemd_unit_verifies_and_fits_its_config(tmp_path):
    text = (DEPLOY / "systemd/actfeed.service").read_text()
    unit = tmp_path / "actfeed.service"
    unit.write_text(text.replace("/opt/actfeed/bin/actfeed", sys.executable))  # It must exist.
    assert "actfeed" not in output("systemd-analyze", "verify", unit)
    output("systemd-analyze", "security", "--offline=true", "--threshold=20", unit)
    keys = dict(re.findall(r"^(\w+)=(.*)", text, re.M))
    settings = accepted({"config": str(DEPLOY / "systemd/actfeed.toml")})
    assert parse_size(keys["MemoryMax"]) > settings.memory + OVERHEAD
    assert int(keys["TimeoutStopSec"]) > settings.drain_seconds


def test_the_compose_file_wires_the_three_services_together(tmp_path):
    command = ("docker-compose", "-f", DEPLOY / "docker/compose.yaml", "config", "--format=json")
    services = json.loads(output(*command, STORES=str(tmp_path), GRAFANA_PASSWORD="x"))["services"]
    daemon = services["actfeed"]
    settings = accepted({"stores": daemon["command"][1:]}, daemon["environment"])
    assert int(daemon["mem_limit"]) > settings.memory + OVERHEAD
    assert {p["host_ip"] for service in services.values() for p in service["ports"]} == {
        "127.0.0.1"
    }
    published = {(int(p["published"]), p["target"]) for p in daemon["ports"]}
    assert published == {(own, own) for own in (port(settings.listen), settings.bulk_port)}
    mounts = {
        mount["target"]: DEPLOY / mount["source"]
        for service in services.values()
        for mount in service["volumes"]
        if mount["type"] == "bind"
    }
    assert all(source.exists() for source in mounts.values())

    def load(target, name=""):
        return yaml.safe_load((mounts[target] / name).read_text())

    targets = load("/etc/prometheus/targets.yml")[0]["targets"]
    assert targets == [f"actfeed:{port(settings.metrics)}"]
    (source,) = load("/etc/grafana/provisioning", "datasources/prometheus.yml")["datasources"]
    assert source["url"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"
    (provider,) = load("/etc/grafana/provisioning", "dashboards/actfeed.yml")["providers"]
    assert load(provider["options"]["path"], "actfeed.json")["panels"]


def test_the_kubernetes_manifests_fit_their_config(cluster):
    settings = accepted({"config": str(DEPLOY / "kubernetes/actfeed.toml")})
    replicas, service = cluster["StatefulSet"]["spec"], cluster["Service"]
    pod = replicas["template"]["spec"]
    (container,) = pod["containers"]
    assert not settings.insecure
    assert replicas["replicas"] > 1
    assert replicas["serviceName"] == service["metadata"]["name"]
    assert service["spec"]["clusterIP"] == "None"
    assert service["spec"]["selector"] == replicas["template"]["metadata"]["labels"]
    assert {p["name"]: p["containerPort"] for p in container["ports"]} == {
        "grpc": port(settings.listen),
        "metrics": port(settings.metrics),
        "health": port(settings.health),
    }
    assert parse_size(container["resources"]["limits"]["memory"]) > settings.memory + OVERHEAD
    assert pod["terminationGracePeriodSeconds"] > settings.drain_seconds
    assert f"\nUSER {pod['securityContext']['runAsUser']}:" in DOCKERFILE
    mounted = {mount["mountPath"] for mount in container["volumeMounts"]}
    files = (container["args"][-1], settings.tls_cert, settings.tls_key, settings.tokens)
    assert {str(file).rpartition("/")[0] for file in files} <= mounted


def test_a_daemon_answers_the_kubernetes_probes(cluster, store):
    (container,) = cluster["StatefulSet"]["spec"]["template"]["spec"]["containers"]
    config = tomllib.loads(cluster["ConfigMap"]["data"]["actfeed.toml"])
    with (
        serve({"acts": store}, health="127.0.0.1:0") as daemon,
        grpc.insecure_channel(daemon.health_address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        for kind in ("startupProbe", "readinessProbe", "livenessProbe"):
            probe = container[kind]["grpc"]
            assert probe["port"] == port(config["health"])
            request = health_pb2.HealthCheckRequest(service=probe.get("service", ""))
            answer = health_pb2_grpc.HealthStub(channel).Check(request)
            assert answer.status == answer.SERVING


def test_the_image_gets_every_package_and_every_dependency_but_torch():
    project = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())
    left_out = set(project["project"]["dependencies"]) - set(INSTALLER["requirements"]([]))
    assert [line.partition(">")[0] for line in left_out] == ["torch"]
    assert any("obstore" in line for line in INSTALLER["requirements"](["cloud"]))
    sent = (DEPLOY / "docker/Dockerfile.dockerignore").read_text().split()
    packages = project["tool"]["setuptools"]["packages"]["find"]["where"]
    assert {"!setup.py", *(f"!{package}" for package in packages)} <= set(sent)
