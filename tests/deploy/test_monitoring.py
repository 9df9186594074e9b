import json
import re
import shutil

import pytest
import yaml

from tests.processes import WEIR, Process, gateway, sim
from tests.prometheus import prometheus
from tests.scripted import ScriptedReplica, status

pytestmark = pytest.mark.services
FILES = "helm/weir/files"
STEADY = "weir:steady:sum"  # absent at first; test_scaling.py has its cases
VARIABLES = {"$namespace": ".*", "$job": "w-gateway", "$__rate_interval": "15s"}


def failing_replica():
    """So that there are retries to show."""
    replica = ScriptedReplica(["llama-8b-h100"])
    replica.default = status(500)
    return replica


def test_the_rules_pass_their_unit_tests_and_all_alerts_have_one(tool, deploy):
    assert "SUCCESS" in tool("promtool", "test", "rules", "prometheus/rules_test.yaml")
    alerts = set(re.findall(r"alert: (\w+)", (deploy / FILES / "rules.yaml").read_text()))
    assert alerts == set(re.findall(r"\bWeir\w+", (deploy / "prometheus/rules_test.yaml").read_text()))


def test_composes_prometheus_configuration_loads(tool, deploy, tmp_path):
    for file in ("prometheus/prometheus.yaml", f"{FILES}/rules.yaml"):
        shutil.copy(deploy / file, tmp_path)
    assert "rules found" in tool("promtool", "check", "config", tmp_path / "prometheus.yaml")


def test_every_panel_and_rule_has_data_from_a_gateway_under_load(deploy, tmp_path):
    panels = json.loads((deploy / FILES / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    rules = [
        rule
        for group in yaml.safe_load((deploy / FILES / "rules.yaml").read_text())["groups"]
        for rule in group["rules"]
    ]
    tight = ["--slo", "ttft=2s,tpot=200ms", "--max-inflight", 1, "--max-queue", 1, "--config", tmp_path / "weir.yaml"]

    def pooled(spare, *others):
        models = {"llama-8b-h100": {"pools": ["default"], "overflow": ["spare"]}}
        (tmp_path / "weir.yaml").write_text(json.dumps({"pools": {"spare": {"backends": spare}}, "models": models}))
        return gateway(*tight, backends=others)

    with (
        sim(replicas=2) as fleet,
        failing_replica() as broken,
        pooled(*fleet.urls, broken.url) as weir,
        prometheus(
            tmp_path, {"w-gateway": [weir.url], "w-vllm": fleet.urls}, [deploy / FILES / "rules.yaml"], {"fleet": "w"}
        ) as server,
        Process(
            [*WEIR, "bench", "--url", weir.url, "--workload", "512x32", "--rate", 15, "--duration", "5m"], cwd=tmp_path
        ),
    ):
        weir.wait_for(lambda: weir.metric("weir_refusals_total") and weir.metric("weir_good_requests_total"))
        for query in queries:
            # Without its fallback, so that a misspelt metric cannot pass.
            bare = re.sub(r" or (on \(\) )?vector\(0\)", "", re.sub(r"\$\w+", lambda name: VARIABLES[name[0]], query))
            assert server.samples(f"({bare}) >= 0"), bare
        for rule in rules:
            if rule.get("record", STEADY) != STEADY:
                assert server.samples(f"{rule['record']} >= 0")
            for metric in re.findall(r"\b(?:weir_|process_|vllm:)\w+", rule["expr"]):
                assert server.samples(metric)
