import pytest

from gateway.core.settings import Settings
from gateway.core.slo import Slo
from loadtest.live.progress import Countdown
from loadtest.parallel import Workers
from loadtest.studies.autoscale import runs, trials
from loadtest.studies.autoscale.confirm import ScalerTrial, confirm, workload_of
from loadtest.studies.autoscale.hpa import Cluster, fixed
from loadtest.studies.autoscale.study import AutoscaleStudy, Brief
from loadtest.studies.autoscale.traffic import recorded
from loadtest.twin.fleet import parse_fleet
from loadtest.workload.spec import WorkloadSpec

(REPLICA,) = parse_fleet(["qwen-27b-h100"])
TWIN = trials.Twin(REPLICA, Settings(policy="least-inflight", slo=Slo(ttft=2.0)), 0)
TRAFFIC = recorded(WorkloadSpec(name="8000x2", rate=1, duration_s=300).build(), REPLICA)


def test_a_fleet_is_dropped_only_if_it_is_sure_to_miss():
    def run(least):
        part = TRAFFIC.held_out
        return confirm(TWIN, Cluster(30), (ScalerTrial(fixed(1), part, least), workload_of(TRAFFIC, part, 0), 1))

    reached = run(0.0).course.attainment
    assert 0.1 < reached < 0.7
    assert run(reached).course.attainment == reached
    assert run(0.99) is None


@pytest.mark.long
def test_ctrl_c_keeps_the_best_scaler_so_far(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(runs, "confirm", interrupt)
    answer = AutoscaleStudy(Brief(TRAFFIC, TWIN, Cluster(30), signals=["demand"]), Workers(1), Countdown()).run()
    assert (answer.interrupted, answer.in_twin, answer.confirmed) == (True, False, None)
    assert answer.course.attainment > 0.9
