"""The gateway's gauge."""

from statistics import mean

import pytest

from gateway.core.settings import Settings
from gateway.core.slo import Slo
from loadtest.studies.autoscale.signals import SIGNALS
from loadtest.twin.fleet import parse_fleet
from loadtest.twin.simulation import Simulation
from loadtest.workload.spec import WorkloadSpec


def watch(rate, replicas):
    """The gauge, the engines' waiting requests, and the share refused."""
    workload = WorkloadSpec(name="4096x16", rate=rate, duration_s=90, arrivals="constant").build()
    simulation = Simulation(workload, parse_fleet([f"llama-8b-h100:{replicas}"]), Settings(slo=Slo(1.0, 0.05)))
    readings = []
    simulation.every(1, lambda now: readings.append([SIGNALS[name].read(simulation) for name in ("demand", "waiting")]))
    refused = mean(record.outcome == "refused" for record in simulation.run())
    return *map(mean, zip(*readings[60:90], strict=True)), refused


def test_it_counts_refused_work_that_the_engines_never_see():
    roomy, _, none_refused = watch(rate=16, replicas=5)
    short, waiting, refused = watch(rate=16, replicas=1)
    assert (none_refused, refused > 0.3, waiting < 1) == (0, True, True)
    assert short == pytest.approx(roomy, rel=0.25)
    assert 1.5 < short < 3.5
