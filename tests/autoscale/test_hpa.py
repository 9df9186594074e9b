"""Kubernetes' rules, one at a time."""

import numpy as np
import pytest

from loadtest.studies.autoscale.findings import Scaler
from loadtest.studies.autoscale.hpa import Cluster, Hpa


def follow(signals, *, replicas, window=0, cold_start=0, delay=0, least=1, most=100):
    """Pods and ready pods after each sync, under a threshold of 10."""
    hpa = Hpa([Scaler("inflight", 10.0, least, most, window)], Cluster(cold_start, delay), replicas)
    sizes = []
    for signal in signals:
        hpa.sync(np.array([float(signal)]))
        sizes.append((int(hpa.pods[0]), int(hpa.ready[0])))
    return [list(column) for column in zip(*sizes, strict=True)]


@pytest.mark.parametrize(
    ("signals", "options", "pods"),
    [
        pytest.param([109, 91, 111], {"replicas": 10}, [10, 10, 12], id="tolerance"),
        pytest.param([500] * 4, {"replicas": 1}, [5, 10, 20, 40], id="four pods or double"),
        pytest.param([1e9, 0], {"replicas": 4, "least": 3, "most": 6}, [6, 3], id="bounds"),
        pytest.param([80, 50, 20, 20, 20], {"replicas": 8, "window": 45}, [8, 8, 8, 5, 2], id="stabilisation"),
        pytest.param([50, 50, 50], {"replicas": 2, "delay": 30}, [2, 2, 5], id="scrape delay"),
    ],
)
def test_pods(signals, options, pods):
    assert follow(signals, **options)[0] == pods


def test_starting_pods_count_in_the_average_and_serve_after_the_cold_start():
    assert follow([40] * 4, replicas=2, cold_start=45) == [[4] * 4, [2, 2, 2, 4]]


def test_a_pod_that_is_removed_while_starting_must_start_again():
    assert follow([40, 40, 20, 40, 40, 40], replicas=2, cold_start=30)[1] == [2, 2, 2, 2, 2, 4]


def test_each_scaler_has_its_own_window():
    hpa = Hpa([Scaler("kv", 1.0, 1, 9, window) for window in (15, 60)], Cluster(0, 0), 5)
    hpa.sync(np.array([1.0, 1.0]))
    assert hpa.pods.tolist() == [1, 5]
