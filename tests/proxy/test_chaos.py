import pytest

from benchmarks.chaos.faults import FAILOVER, FAULTS
from benchmarks.chaos.run import ChaosResult, run


@pytest.mark.parametrize("redis", [False, pytest.param(True, marks=pytest.mark.services)])
def test_short_seeded_run(tmp_path, redis):
    result = run(requests=600, clients=4, seed=1, folder=tmp_path, redis=redis)
    assert result.problems() == []
    assert set(result.faults) == set(FAULTS) - (set() if redis else {FAILOVER}) and result.moved
    assert {"whole", "cancelled"} <= set(result.endings.values()) and set(+result.pools) == {"stable", "canary"}


def test_checks_notice_what_they_are_for():
    endings, sizes = {1: "whole", 2: "whole", 3: "cut"}, [[40, 40], [50, 50], [50, 70], [50, 90]]
    result = ChaosResult(endings, logged={1: ["ok", "ok"]}, resident_mb=sizes, gauges=1, tracebacks=1)
    assert [problem.split()[0] for problem in result.problems()] == ["1", "2", "1", "1", "1", "40"]


@pytest.mark.parametrize(("resident", "waiting", "problems"), [(0, 1, 1), (1, 0, 1), (1, 1, 0)])
def test_a_run_must_see_sessions_resident_and_waiting(resident, waiting, problems):
    assert len(ChaosResult(resident=resident, waiting=waiting, resident_mb=[[40]] * 4).problems()) == problems
