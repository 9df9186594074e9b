import json
from pathlib import Path

import pytest

from gateway.config.reader import read_config
from weir.__main__ import main

pytestmark = pytest.mark.services
ALWAYS = {"gateway", "redis", "prometheus", "grafana"}


@pytest.fixture
def compose(tool):
    return lambda profile: json.loads(tool("docker-compose", "--profile", profile, "config", "--format", "json"))[
        "services"
    ]


@pytest.mark.parametrize(
    ("profile", "replicas"), [("sim", {"sim"}), ("gpu", {"vllm-0", "vllm-1"}), ("tp", {"vllm-tp"})]
)
def test_the_gateway_finds_each_profiles_replicas(compose, deploy, profile, replicas):
    services = compose(profile)
    assert set(services) == ALWAYS | replicas
    config = read_config(deploy / "config" / "weir.yaml")
    backend = config.source(config.backends[0]).backend
    assert backend.from_dns
    assert all(services[name]["networks"]["default"]["aliases"] == [backend.host] for name in replicas)
    for service in services.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
        assert all(Path(mount["source"]).exists() for mount in service.get("volumes", ()) if mount["type"] == "bind")


def test_tp_sets_both_the_gpus_and_the_flag(compose, monkeypatch):
    monkeypatch.setenv("TP", "4")
    server = compose("tp")["vllm-tp"]
    assert server["deploy"]["resources"]["reservations"]["devices"][0]["count"] == 4
    assert "--tensor-parallel-size=4" in server["command"]


@pytest.mark.parametrize("service", ["gateway", "sim"])
def test_weir_accepts_the_command_lines(compose, service):
    name, *args = compose("sim")[service]["command"]
    assert main.get_command(None, name).make_context(name, args).params
