"""When one model's requests fared worst, and what its replicas were doing meanwhile."""

from collections.abc import Callable
from functools import cached_property
from math import inf

from gateway.diagnosis.causes import Readings
from gateway.diagnosis.figures import RunningSum, grouped, quantile, total
from gateway.diagnosis.reuse import FirstSights
from gateway.diagnosis.symptoms import Sampled

FALLEN = 0.1  # a stretch of time is bad while more than this share misses
LEAST_MISSES = 3
INCIDENT = 20  # misses in one bad stretch that count even if the whole meets its goal
AROUND_S = 1.0  # a refusal takes no time, so the fleet is looked at this long before and after
OUTPUT_COST = 2  # an output token costs an engine at least this many prompt tokens
FASTEST = 0.02  # the quantile that stands for an idle replica


def worst_stretch(cases: list[Sampled], goal: float) -> list[Sampled]:
    """Of cases in order of arrival. All of them if the misses are spread out, and none if they are too few."""
    best, score, begin, stretch = 0.0, 0.0, 0, slice(0)
    for at, case in enumerate(cases):
        if score <= 0:
            score, begin = 0.0, at
        score += case.weight * (bool(case.miss) - FALLEN)
        if score > best:
            best, stretch = score, slice(begin, at + 1)
    missed, within = (total(case for case in part if case.miss) for part in (cases, cases[stretch]))
    if missed <= (1 - goal) * total(cases) + 1e-9:
        return cases[stretch] if within >= max(INCIDENT, max(2 * FALLEN, 1 - goal) * total(cases[stretch])) else []
    if missed < min(LEAST_MISSES, total(cases) / 2):
        return []
    return cases[stretch] if 3 * within >= missed else cases


class Trouble:
    """`known` is every case of the model, and `cases` are those of its bad stretch."""

    def __init__(self, known: list[Sampled], cases: list[Sampled], sights: FirstSights, readings: Readings) -> None:
        self.known, self.cases, self.sights, self.readings = known, cases, sights, readings
        self.start, self.end, self.model = cases[0].arrived, cases[-1].arrived, cases[0].model
        self.missed = [case for case in cases if case.miss]
        self.served = [case for case in cases if case.outcome == "ok"]
        self._ran = [case for case in known if case.outcome == "ok"]
        self.replicas = len({case.replica for case in self.served or known} - {None}) or 1

    def computed(self, case: Sampled) -> float:
        """The prompt tokens that were not found in a cache."""
        return case.computed if case.cached is not None else case.prompt * (1 - (self.readings.cache_hit_rate or 0))

    @cached_property
    def token_s(self) -> float:
        """The time to prefill a token, from the quickest of the longer prompts. 0 if nothing was streamed."""
        started = [case for case in self._ran if case.first is not None and self.computed(case) >= 1]
        longer = quantile(started, self.computed)
        paces = sorted(
            ((case.first or 0.0) - case.sent) / self.computed(case) for case in started if self.computed(case) >= longer
        )
        return max(paces[int(FASTEST * len(paces))], 0.0) if paces else 0.0

    @cached_property
    def unqueued(self) -> bool:
        """Whether the quickest prompts had a replica to themselves. If all stood in line, `token_s` is too high."""
        seconds = max(case.first or case.ended for case in self._ran) - self._ran[0].sent
        return self.token_s * total(self._ran, self.computed) <= 1.5 * self.replicas * seconds

    @cached_property
    def engines_queue(self) -> bool:
        """Whether requests stand in line at the replicas too, and not only at the gateway."""
        there = quantile(self.served, lambda case: case.first and case.first - case.sent, 0.75)
        return there > 3 * self.token_s * quantile(self.served, self.computed, 0.75) + 10 * self.best_tpot

    @cached_property
    def best_tpot(self) -> float:
        tpots = sorted(case.tpot for case in self._ran if case.tpot)
        return tpots[int(FASTEST * len(tpots))] if tpots else 0.0

    @cached_property
    def prefill_share(self) -> float:
        """Of the replicas' time while the missed requests suffered. An estimate."""
        prompts, outputs = total(self.served, self.computed), total(self.served, lambda case: case.output)
        if not self.token_s:  # then only the mix of tokens tells
            return prompts / (prompts + 4 * OUTPUT_COST * outputs or 1)
        done = self._sums(lambda case: [(case.first or case.sent, case.weight * self.computed(case))])
        tokens = seconds = 0.0
        for case in self.missed:
            begin, end, replica = _suffering(case)
            there = done.get(replica) or done[None]
            tokens += (there.until(end) - there.until(begin)) / (1 if replica else self.replicas)
            seconds += end - begin
        return min(self.token_s * tokens / (seconds or inf), prompts / (prompts + OUTPUT_COST * outputs or 1))

    def running(self, cases: list[Sampled]) -> float:
        """The median number of answers under way on a replica, halfway through these requests' trouble."""
        return self._level(self._answers, cases)

    def held_tokens(self, cases: list[Sampled]) -> float:
        """The same for the tokens in their contexts."""
        return self._level(self._while_running(lambda case: case.prompt + case.output / 2), cases)

    @cached_property
    def _answers(self) -> dict[str | None, RunningSum]:
        return self._while_running(lambda _: 1)

    def _level(self, sums: dict[str | None, RunningSum], cases: list[Sampled]) -> float:
        def level(case: Sampled) -> float:
            begin, end, replica = _suffering(case)
            return (sums.get(replica) or sums[None]).until((begin + end) / 2) / (1 if replica else self.replicas)

        return max(quantile(cases, level), 0.0)

    def _while_running(self, amount: Callable[[Sampled], float]) -> dict[str | None, RunningSum]:
        return self._sums(
            lambda case: [(case.first or case.sent, each := case.weight * amount(case)), (case.ended, -each)]
        )

    def _sums(self, amounts: Callable[[Sampled], list[tuple[float, float]]]) -> dict[str | None, RunningSum]:
        """For each replica, and under None for all."""
        groups = grouped(self._ran, lambda case: case.replica) | {None: self._ran}
        return {name: RunningSum(each for case in cases for each in amounts(case)) for name, cases in groups.items()}


def slow_to_start(case: Sampled) -> bool:
    """Whether it missed by waiting, and not by the pace of its answer."""
    if case.miss in ("ttft", "tpot"):
        return case.miss == "ttft"
    if case.outcome != "ok":
        return case.first is None
    return 2 * ((case.first or case.sent) - case.arrived) > case.ended - case.arrived


def held_at_gateway(case: Sampled) -> bool:
    return 2 * (case.sent - case.arrived) >= (case.first or case.ended) - case.arrived


def _suffering(case: Sampled) -> tuple[float, float, str | None]:
    """When it was held up, and on which replica; None for the whole fleet."""
    if not slow_to_start(case):
        return case.first or case.sent, case.ended, case.replica if case.outcome == "ok" else None
    if case.outcome != "ok" or held_at_gateway(case):
        return case.arrived - AROUND_S, case.sent + AROUND_S, None
    return case.sent, case.first or case.ended, case.replica
