from benchmarks.chaos.faults import FAULTS
from benchmarks.chaos.run import ChaosResult, run


def test_short_seeded_run(tmp_path):
    result = run(requests=2000, clients=16, seed=1, folder=tmp_path)
    assert result.problems() == []
    assert set(result.faults) == set(FAULTS) and result.moved
    assert {"whole", "cancelled"} <= set(result.endings.values())


def test_checks_notice_what_they_are_for():
    endings = {1: "whole", 2: "whole", 3: "cut"}
    result = ChaosResult(endings, logged={1: ["ok", "ok"]}, resident_mb=[50, 90], gauges=1, tracebacks=1)
    assert [problem.split()[0] for problem in result.problems()] == ["1", "2", "1", "1", "40"]
