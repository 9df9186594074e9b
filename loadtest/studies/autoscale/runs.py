"""The courses that a study asks for: from the rate-level model or the full twin, and each worked out once."""

from collections.abc import Sequence
from functools import partial

from loadtest.live.progress import Countdown
from loadtest.parallel import Workers
from loadtest.studies.autoscale.confirm import Confirmed, ScalerTrial, confirm, workload_of
from loadtest.studies.autoscale.findings import Scaler
from loadtest.studies.autoscale.rates import Course, RateModel
from loadtest.studies.autoscale.traffic import Traffic
from loadtest.studies.autoscale.trials import Twin
from loadtest.workload.model import Workload


class Courses:
    def __init__(self, traffic: Traffic, twin: Twin, model: RateModel, workers: Workers, countdown: Countdown) -> None:
        self._traffic, self._twin, self._model = traffic, twin, model
        self._workers, self._countdown = workers, countdown
        self._confirm = partial(confirm, twin, model.cluster)
        self._predicted: dict[Scaler, Course] = {}
        self._confirmed: dict[tuple[Scaler, range], Confirmed] = {}
        self._dropped: set[ScalerTrial] = set()
        self._likely: list[ScalerTrial] = []
        self._errors: dict[tuple[Scaler, range], int] = {}

    @property
    def policy_errors(self) -> int:
        """In the runs that were used."""
        return sum(self._errors.values())

    def predict(self, scalers: Sequence[Scaler], part: range) -> list[Course]:
        """From the very start, so that a part begins with the fleet that the scaler left."""
        if new := [scaler for scaler in dict.fromkeys(scalers) if scaler not in self._predicted]:
            self._predicted.update(zip(new, self._model.courses(new, range(len(self._traffic.work))), strict=True))
        return [self._predicted[scaler].over(part) for scaler in scalers]

    def replicas_at(self, scaler: Scaler, part: range) -> int:
        return int(self.predict([scaler], part)[0].ready[0])

    def expect(self, attempts: Sequence[ScalerTrial]) -> None:
        """These will probably be asked for, in this order, so spare cores may run them ahead."""
        self._likely = list(attempts)

    def confirm(self, attempt: ScalerTrial) -> Confirmed | None:
        if self._is_new(attempt):
            coming = {each[:2]: each for each in [attempt, *self._likely, attempt] if self._is_new(each)}
            self._count(list(coming.values()))
            batch = list(coming.values())[: self._workers.size]
            for each, run in zip(batch, self._workers.map(self._confirm, map(self._job, batch)), strict=True):
                if run:
                    self._confirmed[each[:2]] = run
                else:
                    self._dropped.add(each)
        if run := self._confirmed.get(attempt[:2]):
            self._errors[attempt[:2]] = run.policy_errors
        return run

    def _is_new(self, attempt: ScalerTrial) -> bool:
        return attempt[:2] not in self._confirmed and attempt not in self._dropped

    def _count(self, attempts: Sequence[ScalerTrial]) -> None:
        self._countdown.total = self._countdown.done + sum(self._traffic.count(each.part) for each in attempts)

    def _job(self, attempt: ScalerTrial) -> tuple[ScalerTrial, Workload, int]:
        workload = workload_of(self._traffic, attempt.part, self._twin.retries)
        return attempt, workload, self.replicas_at(attempt.scaler, attempt.part)
