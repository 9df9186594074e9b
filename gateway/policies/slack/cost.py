"""What work costs on one replica, learned from its traffic by a Kalman filter.

Busy time = weights · (steps, context tokens read, tokens decoded, tokens prefilled, attention pairs, prefill steps).
"""

from collections.abc import Sequence
from math import sqrt
from operator import mul

STEPS, CONTEXT, DECODED, PREFILLED, PAIRS, LAUNCHES = range(6)

# The middle of the range from a 1B to a 70B model, in seconds. Only the proportions matter for long.
PRIOR = (8e-3, 4e-8, 2e-5, 3e-5, 1e-9, 0.0)
FLOOR = 0.01  # of its prior, below which no weight falls: no work is free
ALIKE = 1.25  # replicas whose speeds differ by less are taken to be the same
SETTLED = 8  # observations after which predictions are trusted
NOISE_S, NOISE_SHARE = 0.01, 0.05  # a window's ends are known to about a step, and equal work varies by this share
CLIP = 3.0  # deviations. One wild window, such as a cache miss, moves little; a run of them widens the doubt
LEAN_GAIN, MOST_LEAN = 0.3, 1.3  # two clipped surprises in a row mean that the replica has changed
LEAST_SURE = 0.15  # the smallest models are this much faster than the prior
SURE_ENOUGH = 0.15  # doubt up to this share of a prediction is covered by the margins
USUAL_MEMORY = 0.98  # of the work so far, kept with each window
# Doubt, as shares of each weight: of all moving as one, and of each by itself.
FIRST_DOUBT = (2.0, 0.8)  # the prior may be wrong severalfold, mostly in scale
CHANGE_DOUBT = (0.5, 0.15)  # a change of clock or a neighbour slows all work alike
DRIFT = (0.005, 0.005)  # with each window, so that old ones fade


class Cost:
    def __init__(self) -> None:
        self.weights = list(PRIOR)
        self.launch = 0.0  # seconds that a step takes longer for having any prefill in it
        self.observations = 0
        self.sure_prefill = self.sure_step = LEAST_SURE  # the share of a prediction that lies below its doubt
        self._covariance = [[0.0] * 6 for _ in range(6)]
        self._usual = [0.0] * 6  # recent work, for which the doubt is worked out
        self._lean = 0.0  # recent surprises in standard deviations: far from zero when the replica has changed
        self._compared: tuple[Cost, int, int] | None = None  # for which `_pace` holds
        self._pace = 1.0
        self._doubt(*FIRST_DOUBT)

    def prefill(self, prompt: float, new: float) -> float:
        """Seconds to compute the last `new` tokens of a prompt."""
        return new * (self.weights[PREFILLED] + self.weights[PAIRS] * (prompt - new / 2))

    def step(self, context: float, sequences: float) -> float:
        """Seconds between tokens when nothing prefills."""
        return self.weights[STEPS] + self.weights[CONTEXT] * context + self.weights[DECODED] * sequences

    def predict(self, work: Sequence[float]) -> float:
        return _dot(self.weights, work)

    def learn(self, work: Sequence[float], seconds: float) -> None:
        self.observations += 1
        if abs(self._lean) > MOST_LEAN:
            self._lean /= 2
            self._doubt(*CHANGE_DOUBT)
        else:
            self._doubt(*DRIFT)
        gain = [_dot(row, work) for row in self._covariance]
        variance = _dot(gain, work) + (NOISE_S + NOISE_SHARE * seconds) ** 2
        spread = variance**0.5
        surprise = max(-CLIP * spread, min(seconds - self.predict(work), CLIP * spread))
        self._lean += LEAN_GAIN * (surprise / spread - self._lean)
        for i, row in enumerate(self._covariance):
            share = gain[i] / variance
            self.weights[i] += share * surprise
            row[:] = [value - share * other for value, other in zip(row, gain, strict=True)]
        for i in range(LAUNCHES):
            self.weights[i] = max(self.weights[i], FLOOR * PRIOR[i])
        self.launch = max(self.weights[LAUNCHES], 0.0)
        self._usual = [USUAL_MEMORY * usual + part for usual, part in zip(self._usual, work, strict=True)]
        self.sure_step = self._sure([*self._usual[:PREFILLED], 0.0, 0.0, 0.0])
        self.sure_prefill = self._sure([0.0, 0.0, 0.0, *self._usual[PREFILLED:]])

    def trust(self, share: float) -> None:
        """Its predictions have been scaled to what was seen, which removes this share of their doubt."""
        self.sure_prefill += share * (1 - self.sure_prefill)
        self.sure_step += share * (1 - self.sure_step)

    def pace_against(self, other: "Cost") -> float:
        """Its time for its recent work over the other's. Single weights are known far less well than that."""
        if (state := (other, other.observations, self.observations)) != self._compared:
            theirs = other.predict(self._usual)
            self._compared, self._pace = state, self.predict(self._usual) / theirs if theirs > 0 else 1.0
        return self._pace

    def _sure(self, work: list[float]) -> float:
        seconds = self.predict(work)
        if seconds <= 0:
            return LEAST_SURE
        spread = sqrt(max(_dot([_dot(row, work) for row in self._covariance], work), 0.0))
        return max(min(1 + SURE_ENOUGH - spread / seconds, 2 * self.observations / SETTLED, 1.0), LEAST_SURE)

    def _doubt(self, together: float, apart: float) -> None:
        weights = self.weights
        speed = (weights[STEPS] / PRIOR[STEPS] + weights[PREFILLED] / PRIOR[PREFILLED]) / 2
        for i, row in enumerate(self._covariance):
            pull = together**2 * weights[i]
            row[:] = [value + pull * weight for value, weight in zip(row, weights, strict=True)]
            usual = speed * (PRIOR[i] or 2 * PRIOR[STEPS])  # so that a weight near zero can still grow
            row[i] += (apart * max(weights[i], usual)) ** 2


def _dot(a: Sequence[float], b: Sequence[float]) -> float:
    total: float = sum(map(mul, a, b))
    return total
