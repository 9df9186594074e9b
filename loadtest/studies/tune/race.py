"""Candidates on one half of a workload, on every core. No run is made twice."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from statistics import median

from loadtest.live.progress import Countdown
from loadtest.parallel import Workers
from loadtest.studies.measure import Subject
from loadtest.studies.results import LoadAxis, Sweep
from loadtest.studies.sweep import Method, knee
from loadtest.studies.tune.candidate import Candidate
from loadtest.studies.tune.heat import Entry, Heat, run_heat
from loadtest.studies.tune.ladder import Bracket, Ladder
from loadtest.workload.spec import WorkloadSpec

FEWEST_AHEAD = 4


@dataclass
class Circuit:
    """What all the races of a study share. Time left is the runs `ahead`, at the cost of the latest ones."""

    axis: LoadAxis
    ladder: Ladder
    workers: Workers
    countdown: Countdown
    ahead: float = 0.0
    runs: int = 0
    _latest_s: deque[float] = field(default_factory=lambda: deque(maxlen=6))

    def count(self, heat: Heat) -> None:
        self.runs, self.ahead = self.runs + 1, max(self.ahead - 1, FEWEST_AHEAD)
        self._latest_s.append(heat.cpu_s)
        self.countdown.total = self.countdown.done + heat.cpu_s + self.ahead * median(self._latest_s)
        self.countdown.advance(heat.cpu_s)


class Race:
    def __init__(
        self,
        circuit: Circuit,
        subject: Callable[[Candidate], Subject],
        spec: WorkloadSpec,
        method: Method,
        *,
        final: bool,
    ) -> None:
        """Only a `final` one keeps its records."""
        self.circuit, self.spec, self.method, self._subject, self._final = circuit, spec, method, subject, final
        self.heats: dict[Candidate, dict[int, Heat]] = {}
        self._starts: dict[Candidate, tuple[int, float]] = {}

    def run(self, wanted: Iterable[tuple[Candidate, int]]) -> None:
        new = [each for each in dict.fromkeys(wanted) if each[1] not in self.heats.get(each[0], ())]
        entries = (
            Entry(self._subject(candidate), self.spec, self.method, self.circuit.ladder.load(rung), self._final)
            for candidate, rung in new
        )
        for (candidate, rung), heat in zip(new, self.circuit.workers.map(run_heat, entries), strict=True):
            self.heats.setdefault(candidate, {})[rung] = heat
            self.circuit.count(heat)

    def survivors(self, candidates: Iterable[Candidate], rung: int) -> list[Candidate]:
        """Those that pass at this load, the best first. Of equals, the earlier stays ahead."""
        entered = list(dict.fromkeys(candidates))
        self.run((each, rung) for each in entered)
        passed = (each for each in entered if self.heats[each][rung].passed)
        return sorted(passed, key=lambda each: self.heats[each][rung].merit, reverse=True)

    def find_capacities(self, starts: Mapping[Candidate, int], spread: float) -> None:
        """Spare cores run the loads that each search would want next, for either outcome."""
        self._starts |= {candidate: (start, spread) for candidate, start in starts.items()}
        while True:
            wanted: list[tuple[Candidate, int]] = []
            outlooks = deque((candidate, self._passes(candidate)) for candidate in starts)
            while outlooks and len(wanted) < self.circuit.workers.size:
                candidate, passes = outlooks.popleft()
                if (rung := self.circuit.ladder.bracket(passes, *self._starts[candidate]).wanted) is not None:
                    wanted.append((candidate, rung))
                    outlooks += ((candidate, passes | {rung: passed}) for passed in (False, True))
            if not wanted:
                return
            self.run(wanted)

    def bracket(self, candidate: Candidate) -> Bracket:
        """As far as the search for its capacity has come."""
        if candidate not in self._starts:
            return Bracket(None, None, [], 0)
        return self.circuit.ladder.bracket(self._passes(candidate), *self._starts[candidate])

    def sweep(self, candidate: Candidate, name: str) -> Sweep:
        return sweep_of(name, self.circuit, self.method, self.bracket(candidate), self.heats.get(candidate, {}))

    def _passes(self, candidate: Candidate) -> dict[int, bool]:
        return {rung: heat.passed for rung, heat in self.heats.get(candidate, {}).items()}


def sweep_of(name: str, circuit: Circuit, method: Method, bracket: Bracket, heats: Mapping[int, Heat]) -> Sweep:
    points = {rung: point for rung in sorted(bracket.tried) if (point := heats[rung].point)}
    passed, failed = (None if rung is None else points.get(rung) for rung in bracket[:2])
    return Sweep(
        workload=name,
        axis=circuit.axis,
        criterion=str(method.goal),
        limit_found=bool(passed and failed),
        capacity_load=passed.load if passed else 0.0,
        capacity_rps=passed.rate_rps if passed else 0.0,
        failed_load=failed.load if failed else None,
        knee_load=knee(list(points.values())),
        peak_goodput_rps=max((point.goodput_rps for point in points.values()), default=0.0),
        points=list(points.values()),
    )
