import json
from dataclasses import replace
from math import inf

import pytest

from benchmarks.gpu import profiles
from benchmarks.gpu.engines import EngineLauncher, GpuEngines
from loadtest.twin.fit.stretch import Row
from loadtest.workload.records import read_records


def test_predictions_precede_the_engines_and_one_engines_failure_spares_the_next(tmp_path, monkeypatch, capsys):
    """The second engine is stopped while the first has its turn, and must be woken."""
    brief = dict([profiles.closed("128x4", 1, 2)])
    subjects = [replace(each, loads=brief) for each in profiles.subjects()]
    monkeypatch.setattr(profiles, "subjects", lambda: subjects)
    monkeypatch.setattr(profiles, "WARM_UP", ())
    launched: list[EngineLauncher] = []

    class FirstDies(GpuEngines):
        def as_profiled(self, *arguments):
            assert json.loads((tmp_path / "predicted.json").read_text()).keys() == {"14b", "27b"}
            launched.append(GpuEngines("sim", tmp_path, tmp_path).as_profiled(*arguments))
            if len(launched) == 1:
                launched[0].kill()
            return launched[-1]

    profiles.ProfileStudy(tmp_path, inf).run(FirstDies("sim", tmp_path, tmp_path))
    printed = capsys.readouterr().out
    assert "14b failed" in printed and "| 27b | closed-c1-128x4 | 2 of 2 |" in printed
    assert [row.scenario for row in read_records(tmp_path / "27b.jsonl", Row)] == ["closed-c1-128x4"] * 2
    assert not any(engine.running for engine in launched)


@pytest.mark.parametrize(
    ("shape", "load", "ttft_ms", "tpot_ms"),
    [
        ("14b", "poisson-6rps-1024x256", 80.6, 15.1),
        ("14b", "poisson-11rps-1024x256", 131.4, 26.7),
        ("27b", "poisson-2.5rps-1024x256", 148.0, 26.9),
        ("27b", "poisson-3.5rps-1024x256", 163.6, 32.4),
    ],
)
def test_the_twin_is_near_the_medians_of_an_h100(shape, load, ttft_ms, tpot_ms):
    (subject,) = (each for each in profiles.subjects() if each.shape == shape)
    found = profiles.predict(replace(subject, loads={load: subject.loads[load]}))[load]
    assert found["TTFT p50"] == pytest.approx(ttft_ms, rel=0.1)
    assert found["TPOT p50"] == pytest.approx(tpot_ms, rel=0.05)
