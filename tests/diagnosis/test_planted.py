import pytest

from benchmarks.planted import PLANTS, plant
from gateway.diagnosis.rules import diagnose
from gateway.diagnosis.symptoms import Symptoms


@pytest.mark.long
@pytest.mark.parametrize("planted", [True, False], ids=["planted", "healthy"])
@pytest.mark.parametrize("seed", range(len(PLANTS)), ids=list(PLANTS))
def test_the_planted_cause_is_named(seed, planted):
    cause, plot = plant(seed, planted=planted)
    records, readings = plot.run(seed)
    found = diagnose(Symptoms.of(records), readings)
    assert (found.cause, found.culprit) == (cause, plot.culprit)
    assert found.fault == planted == found.command.startswith("weir ")
    assert any(letter.isdigit() for letter in found.evidence[-1])
