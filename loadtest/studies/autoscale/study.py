"""Tune a scaler on one part of a workload, judge it on the other, and decide whether to scale at all."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import ceil

from msgspec.structs import replace
from scipy.ndimage import uniform_filter1d

from loadtest.live.progress import Countdown
from loadtest.parallel import Workers
from loadtest.studies.autoscale.confirm import Confirmed, ScalerTrial
from loadtest.studies.autoscale.curves import USUAL_REQUESTS, calibrate
from loadtest.studies.autoscale.findings import Scaler, Verdict
from loadtest.studies.autoscale.hpa import Cluster, Floats, fixed, syncs
from loadtest.studies.autoscale.rates import PERIOD_WORK, Course, RateModel
from loadtest.studies.autoscale.runs import Courses
from loadtest.studies.autoscale.signals import SIGNALS
from loadtest.studies.autoscale.traffic import Traffic
from loadtest.studies.autoscale.trials import Trials, Twin
from loadtest.studies.autoscale.tuning import GRID, ScalerSearch, smallest_fixed

MOST_REPLICAS = 1000
SMALL_PART = 25_000  # requests; a part with no more is run whole in the twin
SPENT = 0.8  # of the allowed misses, in tuning; the rest is for a day that differs
WORTHWHILE = 0.95  # a scaler must cost less than this share of the fixed fleet
FAR_OFF = 1.5  # times the allowed misses
CORRECTIONS = 3
USUAL_RUNS = 3  # of a small part, in the twin
FRONTIER = (0.7, 0.8, 0.85, 0.9, 0.93, 0.96, 0.98, 0.999)
BURST_S = 60  # a change of load within less is chance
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
    best: tuple[Scaler, Course]  # the tuned scaler, whatever the verdict
    sudden_share: float
    fixed_replicas: int
    fixed_course: Course
    in_twin: bool
    alternatives: dict[str, tuple[Scaler | None, Course]]  # these two always by the rate-level model
    frontier: list[Course]
    confirmed: Confirmed | None
    predicted: Course | None  # for the same stretch as `confirmed`
    policy_errors: int
    interrupted: bool


def recommend(brief: Brief, label: str | None = None) -> Recommendation:
    with Countdown(label) as countdown, Workers(on_work=countdown.advance) as workers:
        return AutoscaleStudy(brief, workers, countdown).run()


class AutoscaleStudy:
    def __init__(self, brief: Brief, workers: Workers, countdown: Countdown) -> None:
        self._brief, self._workers, self._countdown = brief, workers, countdown
        traffic, self._confirm_s, self._interrupted = brief.traffic, brief.confirm_s, False
        self._tuning, self._held_out = traffic.tuning, traffic.held_out
        self._tuned: Scaler | None = None
        countdown.total, countdown.note = self._expected_work(), "calibrating in the twin"
        curves = calibrate(traffic, Trials(traffic, brief.twin, workers), brief.target, countdown)
        self._model = RateModel(traffic.totals, curves, brief.cluster, brief.twin.seed)
        roomy = min(ceil(1.5 * curves.strain.max() / curves.knee) + 1, MOST_REPLICAS)
        self._sizes = brief.min_replicas, brief.max_replicas or max(roomy, brief.min_replicas)
        self._search = ScalerSearch(self._model, *self._sizes)
        self._courses = Courses(traffic, brief.twin, self._model, workers, countdown)
        self._modelled_size = cache(self._smallest_in_model)

    def run(self) -> Recommendation:
        """After Ctrl-C, once any scaler has been scored, the rate-level model alone judges the best so far."""
        try:
            self._countdown.note = "searching"
            self._search.run(self._brief.signals, self._workers)
            return self._answer()
        except KeyboardInterrupt:
            if not self._search.scalers:
                raise
            self._confirm_s, self._interrupted = 0.0, True
            return self._answer()

    def _expected_work(self) -> float:
        """In requests of the twin."""
        count = self._brief.traffic.count
        runs = sum(USUAL_RUNS * count(part) for part in (self._tuning, self._held_out) if self._is_small(part))
        check = count(self._steepest()) if self._confirm_s and not self._is_small(self._held_out) else 0
        return USUAL_REQUESTS + len(self._brief.signals) * GRID * len(self._tuning) * PERIOD_WORK + runs + check

    def _answer(self) -> Recommendation:
        scaler = self._tuned or self._tune()
        self._expect(scaler)
        size = self._smallest_fixed(self._held_out)
        verdict = self._verdict(scaler, size)
        alternatives = self._alternatives(scaler, size)
        best = scaler, self._course(scaler, self._held_out)
        if verdict == "fixed":
            enough = max(size, self._smallest_fixed(self._tuning))
            scaler = replace(scaler, min_replicas=enough, max_replicas=enough)
        confirmed, predicted = self._check(scaler)
        return Recommendation(
            verdict=verdict,
            scaler=scaler,
            course=self._course(scaler, self._held_out),
            best=best,
            sudden_share=sudden_share(self._model.curves.strain / self._model.curves.knee, self._brief.cluster),
            fixed_replicas=size,
            fixed_course=self._course(fixed(size), self._held_out),
            in_twin=self._is_small(self._held_out),
            alternatives=alternatives,
            frontier=self._courses.predict([self._search.best(aim) for aim in FRONTIER], self._held_out),
            confirmed=confirmed,
            predicted=predicted,
            policy_errors=self._model.curves.policy_errors + self._courses.policy_errors,
            interrupted=self._interrupted,
        )

    @property
    def _aim(self) -> float:
        return 1 - SPENT * (1 - self._brief.target)

    def _tune(self) -> Scaler:
        """Where the twin can run the tuning part and finds more misses than predicted, aim that much higher."""
        self._tuned = scaler = self._search.best(self._aim)
        for _ in range(CORRECTIONS if self._is_small(self._tuning) else 0):
            self._expect(scaler)
            reached = self._course(scaler, self._tuning).attainment
            if reached >= (self._aim + self._brief.target) / 2:
                break
            predicted = self._search.attainment_of(scaler)
            self._tuned = scaler = self._search.best(1 - (1 - predicted) * (1 - self._aim) / (1 - reached))
        return scaler

    def _expect(self, scaler: Scaler) -> None:
        target, size = self._brief.target, self._modelled_size(self._held_out)
        self._countdown.note = f"checking {SIGNALS[scaler.signal].label} at {scaler.threshold:g}"
        sizes = [
            ScalerTrial(fixed(each), self._held_out, target) for each in (size, size - 1) if each >= self._sizes[0]
        ]
        likely = [ScalerTrial(_plain(scaler), self._tuning), *sizes, ScalerTrial(_plain(scaler), self._held_out)]
        self._courses.expect([attempt for attempt in likely if self._is_small(attempt.part)])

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
        (least, most), target = self._sizes, self._brief.target

        def holds(size: int) -> bool:
            if not self._is_small(part):
                return self._course(fixed(size), part).attainment >= target
            run = self._courses.confirm(ScalerTrial(fixed(size), part, target))
            return run is not None and run.course.attainment >= target

        size = self._modelled_size(part)
        while size < most and not holds(size):
            size = min(size + ceil(size / 10), most)
        while size > least and holds(size - 1):
            size -= 1
        return size

    def _smallest_in_model(self, part: range) -> int:
        return smallest_fixed(self._model, part, self._brief.target, *self._sizes)

    def _alternatives(self, chosen: Scaler, size: int) -> dict[str, tuple[Scaler | None, Course]]:
        scalers = {
            f"Tuned on {SIGNALS[name].label}": self._search.best(self._aim, name) for name in self._search.signals
        }
        scalers[f"Tuned on {SIGNALS[chosen.signal].label}"] = chosen
        scalers["Common default: 5 waiting"] = Scaler("waiting", 5.0, *self._sizes)
        scalers["Smallest fixed fleet"] = fixed(size)
        courses = zip(scalers.values(), self._courses.predict(list(scalers.values()), self._held_out), strict=True)
        floor = self._model.foresight(self._held_out, self._brief.target, self._sizes[1])
        return {**dict(zip(scalers, courses, strict=True)), "Perfect foresight": (None, floor)}

    def _check(self, scaler: Scaler) -> tuple[Confirmed | None, Course | None]:
        if not self._confirm_s:
            return None, None
        part = self._held_out if self._is_small(self._held_out) else self._steepest()
        (predicted,) = self._model.courses([scaler], part, self._courses.replicas_at(scaler, part))
        return self._courses.confirm(ScalerTrial(_plain(scaler), part)), predicted

    def _steepest(self) -> range:
        """The stretch of the held-out part over which load rises the most, with quicker changes averaged out."""
        length = min(syncs(self._brief.confirm_s), len(self._held_out))
        trend = uniform_filter1d(self._brief.traffic.work, length, mode="reflect")[self._held_out.start :]
        start = self._held_out.start + int((trend[length - 1 :] - trend[: len(trend) - length + 1]).argmax())
        return range(start, start + length)

    def _is_small(self, part: range) -> bool:
        return bool(self._confirm_s) and self._brief.traffic.count(part) <= SMALL_PART

    def _course(self, scaler: Scaler, part: range) -> Course:
        run = self._courses.confirm(ScalerTrial(_plain(scaler), part)) if self._is_small(part) else None
        return run.course if run else self._courses.predict([_plain(scaler)], part)[0]


def _plain(scaler: Scaler) -> Scaler:
    """All that cannot scale are alike."""
    return fixed(scaler.min_replicas) if scaler.min_replicas == scaler.max_replicas else scaler


def sudden_share(needed: Floats, cluster: Cluster) -> float:
    """The share of load at times that need twice the replicas of a cold start ago, and at least one more."""
    smooth = uniform_filter1d(needed, syncs(BURST_S), mode="reflect")
    lag = syncs(cluster.cold_start_s + cluster.scrape_delay_s)
    now, before = smooth[lag:], smooth[: len(smooth) - lag]
    return float(now[(now > 2 * before) & (now > before + 1)].sum() / smooth.sum()) if len(now) else 0.0


def _unevenness(load: Floats) -> float:
    return float(load.std() / load.mean())
