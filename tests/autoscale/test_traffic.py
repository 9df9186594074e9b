import pytest

from gateway.core.errors import InputError
from loadtest.studies.autoscale.days import Days
from loadtest.studies.autoscale.traffic import recorded
from loadtest.twin.fleet import parse_fleet
from loadtest.workload.spec import WorkloadSpec

(REPLICA,) = parse_fleet(["llama-8b-h100"])
HOUR = 240  # periods


@pytest.fixture(scope="module")
def days():
    workload = WorkloadSpec(name="1024x64", rate=2, duration_s=100, shared_prefix=512).build()
    return Days(workload, peak_rps=9, swing=5, seed=0).traffic(REPLICA)


def test_days_swing_as_asked_and_differ(days):
    hourly = days.requests.reshape(2, 24, HOUR).sum(axis=2) / 3600
    assert hourly.max(axis=1) == pytest.approx([9, 9], rel=0.1)
    assert hourly.min(axis=1) == pytest.approx([1.8, 1.8], rel=0.1)
    assert 0.01 < abs(hourly[0] / hourly[1] - 1).max() < 0.25
    assert (days.tuning, days.held_out) == (range(24 * HOUR), range(24 * HOUR, 48 * HOUR))


def test_the_twin_and_the_rate_model_see_the_same_requests(days):
    requests = days.between(36_000, 36_600)
    assert len(requests) == days.count(range(2400, 2440))
    assert requests == days.between(36_000, 36_300) + days.between(36_300, 36_600)


def test_a_lap_does_not_find_the_prefixes_of_another(days):
    assert len({request.hash_ids[0] for request in days.between(36_000, 36_600)}) > 10


@pytest.mark.parametrize(
    ("spec", "words"), [({"concurrency": 2, "limit": 9}, "closed loop"), ({"rate": 5, "duration_s": 10}, "half")]
)
def test_a_workload_that_cannot_be_split_is_refused(spec, words):
    with pytest.raises(InputError, match=words):
        recorded(WorkloadSpec(name="chat", **spec).build(), REPLICA)
