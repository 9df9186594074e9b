"""Policies from outside, in every study."""

import json
import subprocess
import sys

import pytest

from tests.processes import WEIR, environment, sim

MINE = """
from weir import Policy

class Last(Policy):
    def choose(self, request, replicas):
        return max(replicas, key=lambda replica: replica.url)

class Broken(Policy):
    def choose(self, request, replicas):
        return 1 / 0
"""
LOAD = "--workload 256x8 --rate 10 --duration 1 --slo ttft=5s"
FAILED = "The policy mine:Broken failed on"


@pytest.fixture
def run(tmp_path):
    """In a process of its own, since a policy stays loaded."""
    (tmp_path / "mine.py").write_text(MINE)

    def run(*command, cwd=tmp_path):
        done = subprocess.run(command, cwd=cwd, env=environment(), capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_an_arm_is_placed_by_its_policy_and_one_that_failed_says_so(run, tmp_path):
    line = f"compare --sim llama-8b-h100:2 {LOAD} --repeats 2 --policy mine:Last --policy mine:Broken --out out"
    said = run(sys.executable, "-P", "-m", "weir", *line.split())
    last, broken = json.loads((tmp_path / "out/summary.json").read_text())["arms"]
    assert (last["name"], last["policy_errors"], broken["attainment"]) == ("mine:Last", 0, 1)
    assert broken["policy_errors"] >= broken["requests"] > 0
    rows = map(json.loads, (tmp_path / "out/requests.jsonl").read_text().splitlines())
    assert {row["replica"] for row in rows if row["arm"] == "mine:Last"} == {"sim-1"}
    for text in (said, (tmp_path / "out/report.html").read_text()):
        assert FAILED in text
        assert "mine:Last failed" not in text


@pytest.mark.parametrize(
    "study",
    [
        f"bench {LOAD}",
        f"capacity {LOAD} --repeats 1 --max-load 10",
        "autoscale --workload 8000x4 --rate 0.5 --duration 40 --slo ttft=5s --signal demand --max-replicas 2",
    ],
    ids=lambda study: study.split()[0],
)
def test_every_study_says_that_its_policy_failed(run, study):
    assert FAILED in run(*WEIR, *study.split(), "--sim", "qwen-27b-h100", "--policy", "mine:Broken")


def test_a_studys_own_gateway_finds_a_policy_beside_the_script(run, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    with sim("llama-8b-h100@20", replicas=2) as fleet:
        options = {"backend": fleet.urls, "workload": "64x4", "concurrency": 1, "limit": 6, "repeats": 1, "warmup": 0}
        (tmp_path / "study.py").write_text(
            f"import json, weir\nresult = weir.compare(**{options}, policy=['mine:Last', 'mine:Broken'])\n"
            "print(json.dumps([result.summary, [each.replica for each in result.records if each.arm == 'mine:Last']]))"
        )
        summary, replicas = json.loads(run(sys.executable, tmp_path / "study.py", cwd=elsewhere))
    assert set(replicas) == {max(fleet.urls)}
    assert [(arm["attainment"], arm["policy_errors"]) for arm in summary["arms"]] == [(1, 0), (1, 6)]
    assert summary["notes"][0].startswith(FAILED)


def test_a_class_that_a_notebook_defines_again_is_the_one_that_runs(run):
    call = "weir.bench(sim='llama-8b-h100:2', workload='64x4', rate=5, duration=2, policy='__main__:Last')"
    cell = f"{MINE}\nimport weir\nprint(*{{record.replica for record in {call}.records}})\n"
    assert run(sys.executable, "-c", cell + cell.replace("max(", "min(")).split() == ["sim-1", "sim-0"]
