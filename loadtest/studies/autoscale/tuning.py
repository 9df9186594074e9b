"""The search: every scaler on a grid, scored together on the part of the workload that is for tuning."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from math import ceil, log

import numpy as np

from loadtest.parallel import Workers
from loadtest.studies.autoscale.findings import Scaler
from loadtest.studies.autoscale.hpa import fixed
from loadtest.studies.autoscale.rates import RateModel

THRESHOLDS = 112
WINDOWS_S = (60, 180, 300, 600, 1800)
MINIMUMS = 4
GRID = THRESHOLDS * len(WINDOWS_S) * MINIMUMS  # for each signal, at most
TIE = 0.01  # of GPU-hours
# The other signals level off once the gateway sheds load, so they cannot say how far short a fleet is.
DEMAND_PREFERENCE = 0.04


class ScalerSearch:
    def __init__(self, model: RateModel, least: int, most: int) -> None:
        self._model, self._most = model, most
        peak = ceil(model.curves.strain[: model.traffic.tuning.stop].max() / model.curves.knee)
        self._minimums = sorted({round(size) for size in np.geomspace(least, min(max(peak, least), most), MINIMUMS)})
        self.scalers: list[Scaler] = []
        self.attainment, self.hours = np.zeros(0), np.zeros(0)

    @property
    def signals(self) -> list[str]:
        """Those scored so far."""
        return list(dict.fromkeys(scaler.signal for scaler in self.scalers))

    def run(self, signals: Sequence[str], workers: Workers) -> None:
        grids = [self._grid(signal) for signal in signals]
        scores = workers.map(partial(self._model.score, part=self._model.traffic.tuning), grids)
        for scalers, (attainment, hours) in zip(grids, scores, strict=True):
            found = self.scalers + scalers, np.append(self.attainment, attainment), np.append(self.hours, hours)
            self.scalers, self.attainment, self.hours = found

    def best(self, aim: float, signal: str | None = None) -> Scaler:
        """The cheapest that reaches `aim`, else the one that comes closest."""
        names = np.array([scaler.signal for scaler in self.scalers])
        allowed = names == signal if signal else np.ones(len(names), dtype=bool)
        holding = allowed & (self.attainment >= min(aim, self.attainment[allowed].max() - 1e-3))
        on_demand = holding & (names == "demand") & (self.hours <= self.hours[holding].min() * (1 + DEMAND_PREFERENCE))
        holding = on_demand if on_demand.any() else holding
        tied = holding & (self.hours <= self.hours[holding].min() * (1 + TIE))
        tied &= self.attainment >= self.attainment[tied].max() - 1e-3
        return min((self.scalers[index] for index in np.flatnonzero(tied)), key=self._oddness)

    def attainment_of(self, scaler: Scaler) -> float:
        return float(self.attainment[self.scalers.index(scaler)])

    def _grid(self, signal: str) -> list[Scaler]:
        grid = product(self._thresholds(signal), self._minimums, WINDOWS_S)
        return [Scaler(signal, threshold, minimum, self._most, window) for threshold, minimum, window in grid]

    def _thresholds(self, signal: str) -> list[float]:
        """From the signal at a fifth of a replica's capacity to the signal well past it, in Kubernetes' thousandths."""
        curves = self._model.curves
        low = max(curves.signal_at(signal, 0.2 * curves.knee), 0.01)
        high = max(curves.signal_at(signal, 1.6 * curves.knee), 10 if signal == "waiting" else 2 * low)
        return sorted({round(float(f"{value:.3g}"), 3) for value in np.geomspace(low, high, THRESHOLDS)})

    def _oddness(self, scaler: Scaler) -> tuple[float, float]:
        """Of scalers that the workload cannot tell apart, one that acts just below capacity, and is slow to shrink."""
        curves = self._model.curves
        natural = max(curves.signal_at(scaler.signal, 0.9 * curves.knee), 0.01)
        return abs(log(scaler.threshold / natural)), abs(scaler.scale_down_window_s - 300)


def smallest_fixed(model: RateModel, part: range, aim: float, least: int, most: int) -> int:
    """`most` if none reaches `aim`."""
    attainment, _ = model.score([fixed(size) for size in range(least, most + 1)], part)
    return least + int(np.argmax(attainment >= aim)) if attainment.max() >= aim else most
