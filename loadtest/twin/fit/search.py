"""The search for costs and limits, within a bound on its work. Whenever it is stopped, `best` is the best so far."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from math import inf
from operator import attrgetter
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from scipy.optimize import Bounds, differential_evolution

from loadtest.live.progress import Countdown
from loadtest.parallel import Workers
from loadtest.twin.fit.costs import NOISE, Objective, Vector, loss_of
from loadtest.twin.profile import Profile

WORK = 10_000_000  # as a replay counts it; about 50 s of one core
USUAL_TRIALS = 2500  # by when a search that is not short of work has settled
DESCENT_STEPS = 10
DAMPINGS = (0.3, 3.0, 30.0, 300.0, 3000.0, 30_000.0)
RIVAL_BUDGETS = 3
GENERATIONS = 60
LAUNCHES = ("launch_ms", "graph_launch_ms", "mixed_launch_ms")
SPREADS = {"weights_ms": 0.03, "token_us": 0.08, "overlap": 0.3, "context_ns": 0.3}  # left in doubt by the descent


class ProfileLoss(NamedTuple):
    loss: float
    profile: Profile


class StageOver(Exception):
    pass


def _shift(residuals: Vector, slopes: Vector, damping: float) -> Vector:
    """A damped Gauss-Newton step, reweighted for the loss. Times follow the costs themselves, not their logarithms."""
    change: Any = np.zeros(slopes.shape[1])
    for _ in range(8):
        weighted = slopes.T / (NOISE * np.hypot(NOISE, residuals + slopes @ change))
        change = -np.linalg.solve(weighted @ slopes + damping * np.eye(len(change)), weighted @ residuals)
    shift: Vector = np.log1p(change.clip(-0.85, 3))
    return shift


class ProfileSearch:
    """Each stage has a share of the work. On a machine too slow to do it all by `deadline`, it has that of the time."""

    def __init__(
        self, start: Profile, objective: Objective, limits: Mapping[str, list[int]], deadline: float, label: str | None
    ) -> None:
        self.best = start
        self.hurried = False  # the time ran out first, so another run may end elsewhere
        self._objective, self._limits, self._replay = objective, limits, objective.residuals
        self._began, self._deadline = monotonic(), deadline
        self._loss, self._work, self._until = inf, 0, inf
        self._countdown, self._workers = Countdown(label), Workers(1)
        self._expected = WORK

    def run(self) -> None:
        with self._stage(1.0):
            self._adopt(self._judged([self.best]))
        self._expected = min(WORK, USUAL_TRIALS * self._work or 1)
        with self._countdown, Workers(1 if self._expected < WORK / 10 else None) as self._workers:
            guess = self.best
            # A launch that is quicker than its step has no slope, so a descent finds a slow one only from above.
            slow = replace(guess.costs, **{name: 3 * getattr(guess.costs, name) for name in LAUNCHES})
            self._descend(guess, 0.3, 0.12)
            self._descend(replace(guess, costs=slow), 0.3, 0.24)
            self._choose("max_num_seqs", "kv_tokens")
            self._descend(self.best, 0.1, 0.36)
            self._choose("max_num_seqs", "kv_tokens")
            self._choose_budget(0.6)
            self._descend(self.best, 0.1, 0.68)
            # A wrong limit can make up for rough costs, so each is judged again.
            self._choose("max_num_batched_tokens", "max_num_seqs", "kv_tokens")
            self._descend(self.best, 0.03, 0.76)
            self._evolve(0.97)
            self._choose("max_num_seqs", "kv_tokens")

    def _descend(self, start: Profile, step: float, share: float, most_steps: int = DESCENT_STEPS) -> ProfileLoss:
        """Get near quickly, with slopes taken over `step` since the replay is rough at a finer scale."""
        point, nudges = self._objective.vector(start.costs), step * np.eye(len(self._objective.names))
        lowest, failures = ProfileLoss(inf, start), 0
        with self._stage(share):
            (residuals,) = self._at(start, [point])
            lowest = ProfileLoss(loss_of(residuals), start)
            for _ in range(most_steps):
                above, below = np.split(np.array(self._at(start, point + np.vstack([nudges, -nudges]))), 2)
                slopes = (above - below).T / (2 * step)
                points = [point + _shift(residuals, slopes, damping) for damping in DAMPINGS]
                # It moves even if that is uphill, since a cliff may lie between here and lower ground.
                reached = zip(points, self._at(start, points), strict=True)
                point, residuals = min(reached, key=lambda pair: loss_of(pair[1]))
                failures += (loss := loss_of(residuals)) > 0.97 * lowest.loss
                if loss < lowest.loss:
                    lowest = ProfileLoss(loss, self._objective.with_costs(start, point))
                if failures == 2:
                    break
        return lowest

    def _choose_budget(self, share: float) -> None:
        """Costs make up for a wrong token budget, so the likeliest others first get costs of their own."""
        if budgets := self._limits.get("max_num_batched_tokens"):
            with self._stage(share):
                others = self._judged([replace(self.best, max_num_batched_tokens=each) for each in budgets[1:]])
                others = sorted((each for each in others if each.loss != self._loss), key=attrgetter("loss"))
                refitted = [self._descend(each.profile, 0.1, share, most_steps=3) for each in others[:RIVAL_BUDGETS]]
                self._adopt([ProfileLoss(self._loss, self.best), *refitted])

    def _evolve(self, share: float) -> None:
        """Finish without slopes: a small change can move a request to another step, so the loss has cliffs."""
        start = self._objective.vector(self.best.costs)
        spread = np.array([SPREADS.get(name, 0.6) for name in self._objective.names])
        population = start + spread * np.random.default_rng(0).standard_normal((2 * len(start), len(start)))
        population[0] = start

        def losses(points: Vector) -> Any:  # SciPy's types know no vectorized function
            return np.array([loss_of(each) for each in self._at(self.best, points.T)])

        with self._stage(share):
            differential_evolution(
                losses,
                Bounds(start - 5, start + 5),
                strategy="currenttobest1bin",
                init=population,
                maxiter=GENERATIONS,
                mutation=(0.4, 0.9),
                recombination=0.9,
                tol=0.003,
                atol=0.3,
                polish=False,
                seed=0,
                vectorized=True,
                updating="deferred",
            )

    def _choose(self, *limits: str) -> None:
        with self._stage(1.0):
            for limit in filter(self._limits.__contains__, limits):
                self._adopt(self._judged([replace(self.best, **{limit: value}) for value in self._limits[limit]]))

    def _judged(self, trials: Sequence[Profile]) -> list[ProfileLoss]:
        return [ProfileLoss(loss_of(each), trial) for trial, each in zip(trials, self._replays(trials), strict=True)]

    def _adopt(self, choices: Sequence[ProfileLoss]) -> None:
        """The first, unless another is clearly better."""
        lowest = min(choices, key=attrgetter("loss"))
        self._loss, self.best = lowest if lowest.loss < 0.95 * choices[0].loss - 5 else choices[0]

    @contextmanager
    def _stage(self, share: float) -> Iterator[None]:
        """It ends once this share of the whole search is spent."""
        self._until = share
        with suppress(StageOver):
            yield

    def _at(self, limits: Profile, points: Iterable[Vector]) -> list[Vector]:
        """The residuals with each of these costs. Only under the limits in force can one become the best."""
        trials, found = [self._objective.with_costs(limits, point) for point in points], []
        in_force = replace(limits, costs=self.best.costs) == self.best
        for trial, residuals in zip(trials, self._replays(trials), strict=True):
            found.append(residuals)
            if in_force and (loss := loss_of(residuals)) < self._loss:
                self.best, self._loss = trial, loss
        return found

    def _replays(self, trials: Sequence[Profile]) -> Iterator[Vector]:
        if self._work >= self._until * WORK:
            raise StageOver
        self._check_time(self._until)
        for residuals, work in self._workers.map(self._replay, trials):
            self._work += work
            self._countdown.done = max(self._work / self._expected, self._time_spent)
            self._countdown.advance(0)
            yield residuals
            self._check_time(1.0)

    @property
    def _time_spent(self) -> float:
        return (monotonic() - self._began) / max(self._deadline - self._began, 1e-3)

    def _check_time(self, share: float) -> None:
        if self._time_spent >= share:
            self.hurried = True
            raise StageOver
