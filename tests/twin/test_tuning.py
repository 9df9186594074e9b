"""The capacity benchmark's search, on capacities that are known."""

from pathlib import Path

import pytest

from benchmarks.capacity import Found, find, overload, table
from benchmarks.tuning import STEP, Kept, Trial, TuningCase
from loadtest.studies.summary import Summary


@pytest.fixture
def runs(monkeypatch):
    def run(trial, setup, load, conditions):
        made.append((trial.half, setup))
        capacity = {"slack": 20, "smetric": 11}.get(setup.policy, 10) * {1024: 1.1, 768: 1.2}.get(setup.budget, 1)
        capacity *= (1.25 if setup.queued == 4096 else 1) * (0.5 if trial.half == "report" else 1)
        return Summary(attainment=1.0) if load <= capacity else None

    made = []
    monkeypatch.setattr(Trial, "run", run)
    return made


@pytest.mark.parametrize(("row", "queued", "capacity"), [("none", 0, 13.2), ("retries", 4096, 16.5)])
def test_a_rival_gets_its_best_settings_from_the_first_half(runs, row, queued, capacity):
    found = find(Path(), Kept(None), "poisson", "rivals", row, 1)
    assert found.setup[:3] == ("smetric", 768, queued)
    assert capacity / STEP < found.tuned <= capacity
    assert capacity / STEP < 2 * found.reported[0] <= capacity
    assert {setup.policy for half, setup in runs if half == "report"} == {"smetric"}


def test_sides_run_apart_and_no_run_is_repeated(runs, tmp_path):
    ours, theirs = Kept(tmp_path / "kept.json"), Kept(tmp_path / "kept.json")
    find(Path(), ours, "poisson", "slack", "none", 1)
    find(Path(), theirs, "poisson", "rivals", "none", 1)
    runs.clear()
    find(Path(), kept := Kept(tmp_path / "kept.json"), "poisson", "slack", "none", 1)
    assert not runs
    (line,) = (line for line in table(kept, ("poisson",)) if "none`: ratio" in line)
    assert float(line.split("**")[-2]) == pytest.approx(20 / 11, rel=STEP - 1)


def test_goodput_under_overload_is_set_against_its_peak(monkeypatch):
    def run(trial, setup, load, conditions):
        assert (trial.half, trial.aim.retries) == ("report", 2)
        return Summary(goodput_rps={20: 100.0, 30: 80.0}.get(load, 50.0))

    monkeypatch.setattr(Trial, "run", run)
    overload(Path(), kept := Kept(None), "poisson", Found(TuningCase("slack"), 9.0, [10.0]))
    assert any(line.endswith("of its peak | 80% |  |") for line in table(kept, ("poisson",)))
