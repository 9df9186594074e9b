"""The costs under which the engine model reproduces the measured timings best."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from scipy.optimize import Bounds, differential_evolution, least_squares

from loadtest.twin.api_server import MERGING
from loadtest.twin.fit.limits import peaks
from loadtest.twin.fit.replay import replay
from loadtest.twin.fit.stretch import RequestTiming, Stretch
from loadtest.twin.profile import SHAPE_COSTS, Costs, Profile

Vector = NDArray[np.float64]

FLOORS = {"weights_ms": 0.001, "overlap": 1.0}
CEILINGS = {"weights_ms": 1e6, "overlap": 8.0, "launch_share": 1.0}
SPREADS = {"weights_ms": 0.03, "token_us": 0.08, "overlap": 0.3, "context_ns": 0.3}  # left in doubt by the descent
EFFORT = 160_000  # requests replayed for each member of the population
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
        self._stretches = stretches
        crowded = any(peaks(stretch)[0] > MERGING for stretch in stretches)  # or nothing shows the cost of output
        held = SHAPE_COSTS if crowded else (*SHAPE_COSTS, "output_us")
        self._names = [name for name in Costs.__struct_fields__ if name not in held]
        self._guess = self._vector(guess)
        self._groups = [_groups(stretch) for stretch in stretches]
        self._measured = self._bands([[request.measured for request in stretch.sent] for stretch in stretches])

    def loss(self, profile: Profile) -> float:
        return float(np.sum(np.sqrt(1 + (self._residuals(profile) / NOISE) ** 2) - 1))

    def descend(self, profile: Profile, step: float) -> Profile:
        """Get near quickly, with slopes taken over `step` since the replay is rough at a finer scale."""

        start = self._vector(profile.costs)

        def residuals(shift: Vector) -> Vector:
            return self._residuals(self._with_costs(profile, start + shift))

        def slopes(shift: Vector) -> Vector:
            nudges = step * np.eye(len(shift))
            return np.column_stack([residuals(shift + by) - residuals(shift - by) for by in nudges]) / (2 * step)

        found = least_squares(
            residuals,
            np.zeros_like(start),
            jac=slopes,
            loss="soft_l1",
            f_scale=NOISE,
            max_nfev=8,
            ftol=1e-3,
        )
        return self._with_costs(profile, start + found.x)

    def evolve(self, profile: Profile) -> Profile:
        """Finish without slopes: a small change can move a request to another step, so the loss has cliffs."""

        def loss(point: Vector) -> float:
            return self.loss(self._with_costs(profile, point))

        start = self._vector(profile.costs)
        spread = np.array([SPREADS.get(name, 0.6) for name in self._names])
        population = start + spread * np.random.default_rng(0).standard_normal((2 * len(start), len(start)))
        population[0] = start
        rows = sum(len(stretch.sent) for stretch in self._stretches)
        found = differential_evolution(
            loss,
            Bounds(start - 5, start + 5),
            strategy="currenttobest1bin",
            init=population,
            maxiter=min(max(EFFORT // rows, 20), 150),
            mutation=(0.4, 0.9),
            recombination=0.9,
            tol=0.003,
            polish=False,
            seed=0,
        )
        return self._with_costs(profile, found.x)

    def _residuals(self, profile: Profile) -> Vector:
        modelled = self._bands([replay(profile, stretch) for stretch in self._stretches])
        return np.concatenate([modelled - self._measured, PULL * (self._vector(profile.costs) - self._guess)])

    def _bands(self, timings: list[list[RequestTiming]]) -> Vector:
        bands = []
        for groups, stretch in zip(self._groups, timings, strict=True):
            for (metric, _), members in groups.items():
                logs = np.log(sorted(max(stretch[index][metric] or 0.0, 1e-6) for index in members))
                bands.append(WEIGHTS[metric] * logs.repeat(BANDS).reshape(BANDS, -1).mean(axis=1))
        return np.concatenate(bands)

    def _vector(self, costs: Costs) -> Vector:
        """Logarithms, so that every cost stays positive and a step means the same for each."""
        logs: Vector = np.log([max(getattr(costs, name), 1e-6) for name in self._names])
        return logs

    def _with_costs(self, profile: Profile, point: Vector) -> Profile:
        values = {
            name: float(f"{np.clip(value, FLOORS.get(name, 0.0), CEILINGS.get(name, 1e9)):.4g}")
            for name, value in zip(self._names, np.exp(point), strict=True)
        }
        return replace(profile, costs=replace(profile.costs, **values))


def _groups(stretch: Stretch) -> dict[tuple[int, int], list[int]]:
    """The requests that have each metric, by the size of their prompt."""
    groups = defaultdict(list)
    for index, request in enumerate(stretch.sent):
        for metric, value in enumerate(request.measured):
            if value:
                groups[metric, (request.prompt - request.cached).bit_length()].append(index)
    return groups
