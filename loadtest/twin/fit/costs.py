"""A first guess at the costs, and how far any costs are from reproducing the measured timings."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from loadtest.twin.api_server import MERGING
from loadtest.twin.fit.limits import peaks
from loadtest.twin.fit.replay import Replay
from loadtest.twin.fit.stretch import RequestTiming, Stretch, joined
from loadtest.twin.profile import SHAPE_COSTS, Costs, Profile

Vector = NDArray[np.float64]
Group = tuple[int, list[int]]  # a metric, and like requests that have it

FLOORS = {"weights_ms": 0.001, "overlap": 1.0}
CEILINGS = {"weights_ms": 1e6, "overlap": 8.0, "launch_share": 1.0}
WEIGHTS = RequestTiming(ttft=1.0, tpot=2.0, e2e=2.0)
BANDS = 6  # a group of like requests is compared at this many points of its distribution
PULL = 0.01  # towards the first guess; it decides only what the records leave open
NOISE = 0.03  # a relative error well beyond this counts as an outlier


def first_guess(stretches: Sequence[Stretch]) -> Costs:
    """The quickest requests give the cost of a step and of a token; the rest is in a usual proportion to those."""
    sent = [request for stretch in stretches for request in stretch.sent if any(request.measured)]
    steps = [r.measured.tpot or (r.measured.e2e or 0.0) / r.output for r in sent]
    step_ms = float(np.percentile([step for step in steps if step] or [10.0], 5))
    tokens = [1000 * r.measured.ttft / max(1, r.prompt - r.cached) for r in sent if r.measured.ttft]
    token_us = 0.8 * float(np.percentile(tokens, 5)) if tokens else 3 * step_ms
    return Costs(
        weights_ms=0.9 * step_ms,
        token_us=token_us,
        sequence_us=2 * step_ms,
        context_ns=4 * step_ms,
        attention_ns=0.02 * token_us,
        launch_ms=3 * step_ms,
        graph_launch_ms=2 * step_ms,
        mixed_launch_ms=0.5 * step_ms,
        launch_share=0.3,
        latency_ms=2.0,
        request_ms=0.2,
        intake_us=1.0,
        detokenize_us=1.0,
        output_us=90.0,  # as on the host of the built-in profiles
    )


class Objective:
    """Compares distributions of like requests, not request with request: which step one lands in is chance."""

    def __init__(self, stretches: Sequence[Stretch], guess: Costs) -> None:
        crowded = any(peaks(stretch)[0] > MERGING for stretch in stretches)  # or nothing shows the cost of output
        held = SHAPE_COSTS if crowded else (*SHAPE_COSTS, "output_us")
        self.names = [name for name in Costs.__struct_fields__ if name not in held]
        self._guess = self.vector(guess)
        self._runs = [
            (run, [group for part in parts for group in _groups(run, part)]) for run, parts in joined(stretches)
        ]
        self._measured = np.concatenate(
            [_bands([each.measured for each in run.sent], groups) for run, groups in self._runs]
        )

    def residuals(self, profile: Profile) -> tuple[Vector, int]:
        """With the work that they took."""
        replays = [(Replay(profile, run), groups) for run, groups in self._runs]
        modelled = np.concatenate([_bands(replay.timings, groups) for replay, groups in replays])
        pull = PULL * (self.vector(profile.costs) - self._guess)
        work = sum(replay.work + 2 * len(groups) + 10 for replay, groups in replays)
        return np.concatenate([modelled - self._measured, pull]), work

    def vector(self, costs: Costs) -> Vector:
        """Logarithms, so that every cost stays positive and a step means the same for each."""
        logs: Vector = np.log([max(getattr(costs, name), 1e-6) for name in self.names])
        return logs

    def with_costs(self, profile: Profile, point: Vector) -> Profile:
        values = {
            name: float(f"{min(max(value, FLOORS.get(name, 0.0)), CEILINGS.get(name, 1e9)):.4g}")
            for name, value in zip(self.names, np.exp(point).tolist(), strict=True)
        }
        return replace(profile, costs=replace(profile.costs, **values))


def loss_of(residuals: Vector) -> float:
    return float(np.sum(np.sqrt(1 + (residuals / NOISE) ** 2) - 1))


def _groups(stretch: Stretch, scored: list[int]) -> list[Group]:
    """The requests that have each metric, by the size of their prompt."""
    groups = defaultdict(list)
    for index in scored:
        request = stretch.sent[index]
        for metric, value in enumerate(request.measured):
            if value:
                groups[metric, (request.prompt - request.cached).bit_length()].append(index)
    return [(metric, members) for (metric, _), members in groups.items()]


def _bands(timings: list[RequestTiming], groups: list[Group]) -> Vector:
    values = [value for metric, members in groups for value in sorted([timings[at][metric] or 0.0 for at in members])]
    sizes = np.repeat([len(members) for _, members in groups], BANDS)
    sums = np.add.reduceat(np.log(np.maximum(values, 1e-6)).repeat(BANDS), np.cumsum(sizes) - sizes)
    bands: Vector = np.repeat([WEIGHTS[metric] for metric, _ in groups], BANDS) * sums / sizes
    return bands
