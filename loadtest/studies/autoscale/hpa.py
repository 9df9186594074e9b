"""Kubernetes' horizontal pod autoscaler on an external metric with an AverageValue target, as KEDA also sets it up."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

import numpy as np
from numpy.typing import NDArray

from loadtest.studies.autoscale.findings import Scaler

SYNC_S = 15.0
TOLERANCE = 0.1
SURGE_PODS = 4  # a sync may add this many pods, or double them

Floats = NDArray[np.float64]
Counts = NDArray[np.int16]


@dataclass(frozen=True)
class Cluster:
    cold_start_s: float
    scrape_delay_s: float = 15.0  # the age of a metric when the autoscaler reads it


def fixed(replicas: int) -> Scaler:
    return Scaler("demand", 1.0, replicas, replicas, 0)


def syncs(seconds: float) -> int:
    return ceil(seconds / SYNC_S)


class Hpa:
    """Many scalers side by side, one in each column. The newest pods are removed first, as a ReplicaSet does."""

    def __init__(self, scalers: Sequence[Scaler], cluster: Cluster, replicas: int) -> None:
        self._threshold = np.array([scaler.threshold for scaler in scalers])
        self._least = np.array([scaler.min_replicas for scaler in scalers], dtype=np.int16)
        self._most = np.array([scaler.max_replicas for scaler in scalers], dtype=np.int16)
        self.pods: Counts = np.full_like(self._least, replicas).clip(self._least, self._most)  # ready or not
        windows = np.array([max(syncs(scaler.scale_down_window_s), 1) for scaler in scalers])
        self._in_window = np.arange(windows.max())[:, None] < windows
        # Histories, with the newest row first.
        self._wishes = np.tile(self.pods, (windows.max(), 1))
        self._sizes = np.tile(self.pods, (syncs(cluster.cold_start_s) + 1, 1))
        self._readings = np.tile(self.pods * self._threshold, (syncs(cluster.scrape_delay_s) + 1, 1))

    @property
    def ready(self) -> Counts:
        """A pod is ready if it has been wanted throughout a cold start."""
        ready: Counts = self._sizes.min(axis=0)
        return ready

    def sync(self, signal: Floats) -> None:
        """`signal` is the sum over the fleet. Pods that are not ready add nothing to it, but count in the average."""
        _push(self._readings, signal)
        needed = self._readings[-1] / self._threshold
        wish = np.where(np.abs(needed / self.pods - 1) <= TOLERANCE, self.pods, np.ceil(np.minimum(needed, self._most)))
        _push(self._wishes, wish)
        steadied = np.clip(self.pods, wish, (self._wishes * self._in_window).max(axis=0))
        surge = np.maximum(self.pods + SURGE_PODS, 2 * self.pods)
        self.pods = np.clip(np.minimum(steadied, surge), self._least, self._most).astype(np.int16)
        _push(self._sizes, self.pods)


def _push(history: Floats | Counts, row: Floats | Counts) -> None:
    history[1:] = history[:-1]
    history[0] = row
