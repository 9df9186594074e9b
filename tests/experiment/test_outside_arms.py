"""Someone else's policy in the configuration, as an arm, and named by a caller of the admin API."""

from contextlib import chdir

import msgspec
import pytest
import redis

from gateway.config.experiment import ExperimentSpec
from gateway.config.reader import ConfigSource
from gateway.core.errors import InputError
from gateway.experiment.history import Status
from gateway.experiment.switchback.plan import Arm, Plan
from tests.experiment.test_live import AUTH, KEY, experiment, listed
from tests.processes import gateway, redis_server, wait_for
from tests.scripted import ScriptedReplica

CHAT = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}
POLICY = """
from pathlib import Path
from weir import Policy

Path(__name__ + ".imported").touch()

class Last(Policy):
    def choose(self, request, replicas):
        return max(replicas, key=lambda replica: replica.url)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    for name in ("mine", "unlisted"):
        (tmp_path / f"{name}.py").write_text(POLICY)
    (tmp_path / "weir.yaml").write_text(f"policy: round-robin\npolicies: [mine:Last]\nadmin_key: {KEY}\n")
    return tmp_path


def test_a_listed_policy_is_an_arm_and_an_unlisted_one_is_never_imported(folder):
    with (
        ScriptedReplica() as one,
        ScriptedReplica() as other,
        chdir(folder),
        gateway("--config", "weir.yaml", backends=[one.url, other.url]) as weir,
    ):
        for arm in ("unlisted:Last", "unlisted:Last:max_inflight=8", {"policy": "unlisted:Last"}):
            refused = weir.http.post("/admin/experiments", json={"arms": ["slack", arm]}, headers=AUTH)
            assert (refused.status_code, "list it under `policies`" in refused.text) == (400, True)
        assert [path.stem for path in folder.glob("*.imported")] == ["mine"]

        with chdir(folder.parent):  # the command has no need of the module
            assert experiment(weir, "start", "round-robin,mine:Last:max_inflight=8").returncode == 0
        weir.http.post("/admin/experiments/latest/promote", json={"arm": "mine:Last"}, headers=AUTH).raise_for_status()
        in_force = weir.http.get("/admin/status", headers=AUTH).json()["in_force"]
        assert (in_force["policy"], in_force["max_inflight"]) == ("mine:Last", 8)
        wait_for(lambda: weir.metric("weir_replica_up") == 2)
        assert [weir.http.post("/v1/chat/completions", json=CHAT).status_code for _ in range(4)] == [200] * 4
        assert [len(replica.received) for replica in sorted((one, other), key=lambda r: r.url)] == [0, 4]


@pytest.mark.services
def test_an_arm_from_redis_waits_until_the_configuration_lists_its_policy(folder):
    plan = Plan("theirs", (Arm("a", "slack"), Arm("b", "unlisted:Last")), 10.0, 1.0, 1.0)
    status = Status("abcd", plan, started=1.0, state="stopped", ended=2.0)
    with redis_server() as store, ScriptedReplica() as replica, chdir(folder):
        redis.from_url(store.url).hset("weir:experiments", "abcd", msgspec.json.encode({"v": 1, "data": status}))
        with gateway("--config", "weir.yaml", "--redis", store.url, backends=[replica.url]) as weir:
            assert listed(weir) == [] and not (folder / "unlisted.imported").exists()
            (folder / "weir.yaml").write_text(f"policies: unlisted:Last\nadmin_key: {KEY}\n")
            weir.http.post("/admin/reload", headers=AUTH).raise_for_status()
            assert [each["name"] for each in listed(weir)] == ["theirs"]


@pytest.mark.parametrize(
    ("module", "settings"),
    [
        ("as_policy", {"policy": "as_policy:Last"}),
        ("as_listed", {"policies": ["as_listed:Last"]}),
        ("as_arm", {"experiment": {"arms": "slack,as_arm:Last:max-queue=3"}}),
    ],
)
def test_the_configuration_loads_what_it_names(folder, monkeypatch, module, settings):
    (folder / f"{module}.py").write_text(POLICY)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.chdir(folder)
    ConfigSource(None, settings).parse(b"")
    arms = ExperimentSpec(arms=f"{module}:Last,{module}:Last:max_inflight=8:name=capped").plan().arms
    assert arms == (Arm(f"{module}:Last-a", f"{module}:Last"), Arm("capped", f"{module}:Last", max_inflight=8))


def test_a_policy_that_does_not_load_is_located():
    with pytest.raises(InputError, match=r"line 2: policies\[0\]: cannot load policy 'absent:Gone'"):
        ConfigSource("weir.yaml").parse(b"port: 1\npolicies: [absent:Gone]")
