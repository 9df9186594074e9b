"""A background task that raises is logged, shown and started again."""

import pytest

from gateway import background
from gateway.experiment.history import History
from gateway.experiment.switchback.plan import Plan
from gateway.fleet import roster, server
from gateway.fleet.stalls import Stalls
from gateway.telemetry import recorder
from gateway.telemetry.trend import Trend
from tests.processes import run_weir, wait_for
from tests.proxy.conftest import start  # noqa: F401

EXPERIMENT = {"arms": "round-robin,lmetric", "slice": "100ms"}


@pytest.fixture
def fault(monkeypatch):
    """`fault(owner, name)` makes a method raise for as long as the list that it returns is not empty."""
    monkeypatch.setattr(background, "RESTART_PAUSE", 0.01)
    monkeypatch.setattr(recorder, "STEP", 0.01)

    def inject(owner, name):
        method, broken = getattr(owner, name), [True]

        def faulty(*args, **options):
            if broken:
                raise KeyError("a bug")
            return method(*args, **options)

        monkeypatch.setattr(owner, name, faulty)
        return broken

    return inject


def failures(rig):
    return {each["task"]: each for each in rig.http.get("/admin/status").json()["background_errors"]}


def test_an_experiment_shows_its_failure_everywhere_and_goes_on(start, fault, caplog):  # noqa: F811
    rig = start(experiment=EXPERIMENT)
    broken = fault(History, "review")
    wait_for(lambda: failures(rig).get("experiment-sync", {}).get("count", 0) >= 2, 10)
    shown = run_weir("experiment", "status", "--url", rig.url)
    broken.clear()
    assert "experiment-sync" in shown.stdout and "KeyError: 'a bug'" in shown.stdout
    assert len([record for record in caplog.records if record.exc_info]) == 1
    rig.http.get("/admin/experiments")
    failure = failures(rig)["experiment-sync"]
    assert rig.http.get("/admin/experiments/latest").json()["errors"] == [failure]
    assert rig.http.get("/admin/dashboard").json()["background_errors"] == [failure]
    assert (
        f'weir_background_errors_total{{task="experiment-sync"}} {failure["count"]}\n' in rig.http.get("/metrics").text
    )


def test_arms_alternate_again_after_a_failure(start, fault):  # noqa: F811
    rig = start(experiment=EXPERIMENT)
    broken = fault(Plan, "slice_at")
    wait_for(lambda: "experiment-switch" in failures(rig), 10)
    broken.clear()
    fault(History, "review")  # or syncing would switch them too
    for policy in ("lmetric", "round-robin", "lmetric"):
        wait_for(lambda policy=policy: rig.gateway.dispatcher.settings.policy == policy, 10)


@pytest.mark.parametrize(
    ("task", "owner", "method"),
    [
        ("trend", Trend, "close_step"),
        ("fleet", Stalls, "check"),
        ("replica", server.Server, "_scraped"),
        ("roster", roster.Roster, "_hosts"),
    ],
)
def test_every_other_task_is_started_again(start, fault, task, owner, method):  # noqa: F811
    rig = start()
    broken = fault(owner, method)
    rig.call(rig.gateway.roster._changed.set)
    wait_for(lambda: failures(rig).get(task, {}).get("count", 0) >= 2, 10)
    broken.clear()
    assert failures(rig)[task]["error"] == "KeyError: 'a bug'"
