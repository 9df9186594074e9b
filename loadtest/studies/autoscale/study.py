"""Tune a scaler on one part of a workload, judge it on the other, and decide whether to scale at all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from math import ceil

from msgspec.structs import replace
from scipy.ndimage import uniform_filter1d

from loadtest.studies.autoscale.confirm import Confirmed, confirm
from loadtest.studies.autoscale.curves import calibrate
from loadtest.studies.autoscale.findings import Verdict
from loadtest.studies.autoscale.hpa import Cluster, Floats, Scaler, fixed, syncs
from loadtest.studies.autoscale.rates import Course, RateModel
from loadtest.studies.autoscale.signals import SIGNALS
from loadtest.studies.autoscale.traffic import Traffic
from loadtest.studies.autoscale.trials import Twin
from loadtest.studies.autoscale.tuning import ScalerSearch, smallest_fixed

MOST_REPLICAS = 1000
SMALL_PART = 25_000  # requests; a part with no more is run whole in the twin
SPENT = 0.8  # of the allowed misses, in tuning; the rest is for a day that differs
WORTHWHILE = 0.95  # a scaler must cost less than this share of the fixed fleet
FAR_OFF = 1.5  # times the allowed misses
UNEVEN = 0.45  # the load's coefficient of variation


@dataclass(frozen=True)
class Brief:
    traffic: Traffic
    twin: Twin
    cluster: Cluster
    target: float = 0.95
    signals: Sequence[str] = tuple(SIGNALS)
    min_replicas: int = 1
    max_replicas: int | None = None
    confirm_s: float = 3600.0


@dataclass(frozen=True)
class Recommendation:
    """Courses are over the held-out part: the twin's if it is small enough, else the rate-level model's."""

    verdict: Verdict
    scaler: Scaler  # if no threshold helps, with its minimum and maximum at the fixed size
    course: Course
    fixed_replicas: int
    fixed_course: Course
    in_twin: bool
    alternatives: dict[str, tuple[Scaler | None, Course]]  # these two always by the rate-level model
    frontier: list[Course]
    confirmed: Confirmed | None
    predicted: Course | None  # for the same stretch as `confirmed`


class AutoscaleStudy:
    def __init__(self, brief: Brief, progress: Callable[[str], None] = lambda _: None) -> None:
        self._brief = brief
        self._progress = progress
        self._tuning, self._held_out = brief.traffic.tuning, brief.traffic.held_out
        progress("Calibrating the rate-level model in the twin")
        curves = calibrate(brief.traffic, brief.twin, brief.target)
        self._model = RateModel(brief.traffic, curves, brief.cluster, brief.twin.seed)
        roomy = min(ceil(1.5 * curves.strain.max() / curves.knee) + 1, MOST_REPLICAS)
        self._sizes = brief.min_replicas, brief.max_replicas or max(roomy, brief.min_replicas)
        progress("Searching")
        self._search = ScalerSearch(self._model, brief.signals, *self._sizes)
        self._run_twin = cache(self._run_twin_anew)

    def answer(self) -> Recommendation:
        scaler = self._tune()
        size = self._smallest_fixed(self._held_out)
        verdict = self._verdict(scaler, size)
        alternatives = self._alternatives(scaler, size)
        if verdict == "fixed":
            enough = max(size, self._smallest_fixed(self._tuning))
            scaler = replace(scaler, min_replicas=enough, max_replicas=enough)
        confirmed, predicted = self._check(scaler)
        return Recommendation(
            verdict=verdict,
            scaler=scaler,
            course=self._course(scaler, self._held_out),
            fixed_replicas=size,
            fixed_course=self._course(fixed(size), self._held_out),
            in_twin=self._is_small(self._held_out),
            alternatives=alternatives,
            frontier=self._predict([self._search.best(aim) for aim in (0.7, 0.8, 0.85, 0.9, 0.93, 0.96, 0.98, 0.999)]),
            confirmed=confirmed,
            predicted=predicted,
        )

    @property
    def _aim(self) -> float:
        return 1 - SPENT * (1 - self._brief.target)

    def _tune(self) -> Scaler:
        """Where the twin can run the tuning part and finds more misses than predicted, aim that much higher."""
        scaler = self._search.best(self._aim)
        for _ in range(3):
            reached = self._course(scaler, self._tuning).attainment
            if reached >= (self._aim + self._brief.target) / 2:
                break
            predicted, _ = self._search.scored(scaler)
            scaler = self._search.best(1 - (1 - predicted) * (1 - self._aim) / (1 - reached))
        return scaler

    def _verdict(self, scaler: Scaler, size: int) -> Verdict:
        tuned, tried = self._course(scaler, self._tuning), self._course(scaler, self._held_out)
        if 1 - tried.attainment > FAR_OFF * (1 - self._brief.target):
            return "fixed"
        if tried.replica_hours < WORTHWHILE * self._course(fixed(size), self._held_out).replica_hours:
            return "scale"
        load, tuned_size = self._model.curves.strain, self._smallest_fixed(self._tuning)
        if max(size, tuned_size) == self._sizes[0] or _unevenness(load) < UNEVEN:
            return "steady"
        # A held-out part that happens to be level does not show that the scaler is useless.
        level = _unevenness(load[self._held_out.start :]) < UNEVEN
        saved = tuned.replica_hours < WORTHWHILE * self._course(fixed(tuned_size), self._tuning).replica_hours
        return "steady" if level and saved else "fixed"

    def _smallest_fixed(self, part: range) -> int:
        """From the rate-level model's answer, in steps of about a tenth until the twin agrees, where it can run."""
        least, most = self._sizes

        def holds(size: int) -> bool:
            return self._course(fixed(size), part).attainment >= self._brief.target

        size = smallest_fixed(self._model, part, self._brief.target, least, most)
        while size < most and not holds(size):
            size = min(size + ceil(size / 10), most)
        while size > least and holds(size - 1):
            size -= 1
        return size

    def _alternatives(self, chosen: Scaler, size: int) -> dict[str, tuple[Scaler | None, Course]]:
        scalers = {
            f"Tuned on {SIGNALS[name].label}": self._search.best(self._aim, name) for name in self._brief.signals
        }
        scalers[f"Tuned on {SIGNALS[chosen.signal].label}"] = chosen
        scalers["Common default: 5 waiting"] = Scaler("waiting", 5.0, *self._sizes)
        scalers["Smallest fixed fleet"] = fixed(size)
        courses = zip(scalers.values(), self._predict(list(scalers.values())), strict=True)
        floor = self._model.foresight(self._held_out, self._brief.target, self._sizes[1])
        return {**dict(zip(scalers, courses, strict=True)), "Perfect foresight": (None, floor)}

    def _check(self, scaler: Scaler) -> tuple[Confirmed | None, Course | None]:
        if not self._brief.confirm_s:
            return None, None
        part = self._held_out if self._is_small(self._held_out) else self._steepest()
        return self._run_twin(scaler, part), self._model.courses([scaler], part, self._replicas_at(scaler, part))[0]

    def _steepest(self) -> range:
        """The stretch of the held-out part over which load rises the most, with quicker changes averaged out."""
        length = min(syncs(self._brief.confirm_s), len(self._held_out))
        trend = uniform_filter1d(self._brief.traffic.work, length, mode="reflect")[self._held_out.start :]
        start = self._held_out.start + int((trend[length - 1 :] - trend[: len(trend) - length + 1]).argmax())
        return range(start, start + length)

    def _is_small(self, part: range) -> bool:
        return bool(self._brief.confirm_s) and self._brief.traffic.count(part) <= SMALL_PART

    def _course(self, scaler: Scaler, part: range) -> Course:
        if scaler.min_replicas == scaler.max_replicas:
            scaler = fixed(scaler.min_replicas)
        return self._run_twin(scaler, part).course if self._is_small(part) else self._predict([scaler], part)[0]

    def _predict(self, scalers: Sequence[Scaler], part: range | None = None) -> list[Course]:
        """From the very start, so that a part begins with the fleet that the scaler left."""
        part = part or self._held_out
        return [course.over(part) for course in self._model.courses(scalers, range(part.stop))]

    def _replicas_at(self, scaler: Scaler, part: range) -> int:
        return int(self._predict([scaler], range(part.start, part.start + 1))[0].ready[0])

    def _run_twin_anew(self, scaler: Scaler, part: range) -> Confirmed:
        brief = self._brief
        self._progress(f"Running {brief.traffic.count(part):,} requests in the full twin")
        return confirm(brief.traffic, brief.twin, brief.cluster, scaler, part, self._replicas_at(scaler, part))


def _unevenness(load: Floats) -> float:
    return float(load.std() / load.mean())
