"""The search for one workload's capacity, and the load points that it measures on the way."""

from dataclasses import dataclass
from math import inf
from statistics import median
from typing import NamedTuple

from msgspec.structs import asdict, replace

from loadtest.studies.findings import Follow, Keep, discard
from loadtest.studies.goal import Goal
from loadtest.studies.loads import Loads
from loadtest.studies.measure import SEED_STRIDE, Measurement, Subject, measure
from loadtest.studies.results import COUNTED, Point, Sweep
from loadtest.studies.search import MAX_POINTS, OutOfRange, find_limit
from loadtest.studies.summary import judge, ratio
from loadtest.studies.warmup import default_warmup
from loadtest.workload.model import Workload
from loadtest.workload.spec import WorkloadSpec

WAVES = 2  # a wave is the time that a typical request or session takes
SPARE = 1.25  # so that a slightly slower wave does not call for another run
MOST_RERUNS = 3
LEAST_BEND = 0.05
LEAST_SPAN = 1.5  # the highest load over the lowest; over less, no bend can be placed
SURROUNDINGS = (0.5, 1.5, 0.75, 0.25)  # multiples of capacity, measured if points are left, for the knee and the peak


@dataclass(frozen=True)
class Method:
    goal: Goal
    repeats: int = 3
    warmup_s: float | None = None
    max_load: float = inf
    seed: int = 0
    quiet: bool = False
    follow: Follow | None = None


class Repeat(NamedTuple):
    run: Measurement
    rate_rps: float
    warmup_s: float


class LoadSearch:
    def __init__(self, subject: Subject, spec: WorkloadSpec, method: Method, keep: Keep = discard) -> None:
        self.runs: dict[float, Measurement] = {}  # the median repeat at each load
        self.latest: Measurement | None = None  # all there is to show if it is stopped before its first point
        self.label = spec.label
        self._subject, self._method, self._keep = subject, method, keep
        self._loads = Loads(spec, subject.target, by_concurrency=method.goal.percentile is not None)
        self._first_loads = self._loads.first_loads()  # now, to refuse a bad workload before any load is sent
        self._points: dict[float, Point] = {}
        self._bracket: tuple[float, float] | None = None
        self._wave_s = 0.0

    def run(self) -> None:
        start, guess = self._first_loads
        whole = self._loads.axis in COUNTED
        limit = find_limit(self._margin, start, guess=guess, ceiling=self._method.max_load, whole=whole)
        self._bracket = limit.load, limit.failed
        for multiple in SURROUNDINGS if limit.bracketed else ():
            load = max(round(limit.load * multiple), 1) if whole else float(f"{limit.load * multiple:.3g}")
            new = all(abs(load / other - 1) > 0.2 for other in self._points)
            if new and len(self._points) < MAX_POINTS and load <= self._method.max_load:
                try:
                    self._margin(load)
                except OutOfRange:
                    continue

    def sweep(self) -> Sweep:
        """What is known so far."""
        points = sorted(self._points.values(), key=lambda point: point.load)
        passed, failed = self._bracket or (
            max((point.load for point in points if point.passed), default=0.0),
            min((point.load for point in points if not point.passed), default=inf),
        )
        return Sweep(
            workload=self.label,
            axis=self._loads.axis,
            criterion=str(self._method.goal),
            limit_found=passed > 0 and failed < inf,
            capacity_load=passed,
            capacity_rps=self._points[passed].rate_rps if passed else 0.0,
            failed_load=failed if failed < inf else None,
            knee_load=knee(points),
            peak_goodput_rps=max((point.goodput_rps for point in points), default=0.0),
            points=points,
        )

    def point(self, load: float) -> Point:
        """For a caller that chooses the loads itself."""
        self._margin(load)
        return self._points[load]

    def _margin(self, load: float) -> float:
        if self._hopeless():
            raise OutOfRange
        goal, name = self._method.goal, f"{self.label} {self._loads.axis}={load:g}"
        repeats: list[Repeat] = []
        for repeat in range(self._method.repeats):
            repeats.append(self._two_waves(load, repeat, name))
            self._keep(repeats[-1].run, name, repeat + 1)
            self._note_point(load, name, repeats)
        return goal.margin(self.runs[load])

    def _note_point(self, load: float, name: str, repeats: list[Repeat]) -> None:
        goal = self._method.goal
        ranked = sorted(repeats, key=lambda each: (goal.margin(each.run), each.run.result.goodput_rps))
        run, rate, warmup_s = ranked[(len(ranked) - 1) // 2]
        self.runs[load] = run
        goodputs = [each.run.result.goodput_rps for each in repeats]
        errors = sum(each.run.result.policy_errors for each in repeats)
        self._points[load] = Point(
            **asdict(replace(run.result, name=name, goodputs=goodputs, policy_errors=errors)),
            load=load,
            rate_rps=rate,
            passed=goal.margin(run) >= 0,
            warmup_s=warmup_s,
            trace_requests=self._loads.trace_requests,
            held_ms={limit: held if held < inf else None for limit, held in goal.held_ms(run).items()},
        )

    def _two_waves(self, load: float, repeat: int, name: str) -> Repeat:
        """A run that turns out too short for its requests is run again."""
        method, seed = self._method, self._method.seed + repeat * SEED_STRIDE
        label = None if method.quiet else f"{name}, repeat {repeat + 1}"
        for _ in range(1 + MOST_RERUNS):
            workload = self._loads.build(load, seed, WAVES * SPARE * self._wave_s)
            warmup_s = self._warmup_s(workload) if method.warmup_s is None else method.warmup_s
            watch = method.follow(name, repeat + 1) if method.follow else None
            run = measure(self._subject, workload, seed, warmup_s, label, steady=True, watch=watch)
            if run.records:
                self.latest = run
            if run.interrupted:
                raise KeyboardInterrupt
            if run.tally:  # a session may well outlast the run
                break
            self._wave_s = _wave_s(run, workload)
            warm = method.warmup_s is not None or workload.concurrency or warmup_s >= self._wave_s
            if warm and workload.duration_s >= WAVES * self._wave_s:
                break
        return Repeat(run, run.result.offered_rps if workload.concurrency else workload.rate, warmup_s)

    def _warmup_s(self, workload: Workload) -> float:
        """A closed loop without a duration has few rows to spare, and its first wave is left out in any case."""
        return max(default_warmup(workload), SPARE * self._wave_s if workload.duration_s < inf else 0.0)

    def _hopeless(self) -> bool:
        """Nothing has passed although requests hardly meet one another, so a lighter load would not help."""
        if not self.runs or any(point.passed for point in self._points.values()):
            return False
        run = self.runs[min(self.runs)]
        busy_s = sum(record.lasted_s for record in run.records)
        overlap = ratio(busy_s, run.result.window_s) / self._subject.target.replicas
        return overlap < (0.5 if run.result.attainment < 0.5 else 0.05)


def knee(points: list[Point]) -> float | None:
    """Where goodput stops following load: the point farthest above a straight rise to the peak. None if none is far."""
    if not (peak := max((point.goodput_rps for point in points), default=0.0)):
        return None
    if points[-1].load < LEAST_SPAN * points[0].load:
        return None
    height, load = max((point.goodput_rps / peak - point.load / points[-1].load, point.load) for point in points)
    return load if height > LEAST_BEND else None


def _wave_s(run: Measurement, workload: Workload) -> float:
    """In an overloaded open loop latency grows with the length of the run, so there only good requests count."""
    if not workload.concurrency:
        good = [record.e2e_ms or 0.0 for record, miss in judge(run.records, run.subject.settings) if not miss]
        thinking_s = sum(request.think_s for request in workload.requests if request.follows is not None)
        return (median(good) / 1000 * len(workload.requests) + thinking_s) / len(workload.sessions()) if good else 0.0
    if len(run.records) < WAVES * workload.concurrency and workload.duration_s < inf:
        return workload.duration_s * workload.concurrency / max(len(run.records), workload.concurrency / WAVES)
    return median([record.e2e_ms for record in run.records if record.e2e_ms] or [0.0]) / 1000
