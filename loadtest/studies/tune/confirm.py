"""The baseline and the winner on real engines, beside what the twin predicts for the very same requests."""

from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from math import ceil, inf
from pathlib import Path

from loadtest.live.endpoint import Endpoint
from loadtest.parallel import cores
from loadtest.studies.findings import Follow, Keep
from loadtest.studies.live import LiveTarget
from loadtest.studies.loads import FEWEST_REQUESTS
from loadtest.studies.measure import notes_of
from loadtest.studies.sweep import LoadSearch
from loadtest.studies.tune.candidate import Candidate
from loadtest.studies.tune.engines import Machine
from loadtest.studies.tune.files import beyond_tp
from loadtest.studies.tune.findings import Confirmation, SideBySide
from loadtest.studies.tune.halves import MOST_IN_HALF
from loadtest.studies.tune.heat import Heat
from loadtest.studies.tune.race import Race, sweep_of
from loadtest.studies.tune.search import WIDE
from loadtest.studies.tune.study import TuningStudy
from loadtest.workload.spec import AGENTS_DURATION_S, DEFAULT_DURATION_S, WorkloadSpec

SPREAD = 0.08  # the second load's distance from the predicted capacity


class Confirming:
    """Real time is dear, so each load is a short stretch of the unseen half. `found` is valid at any moment."""

    def __init__(self, study: TuningStudy, duration_s: float | None, loads: int) -> None:
        self._study, self._loads = study, loads
        duration_s = duration_s or _usual_duration_s(study)
        self._twin = self._race(replace(study.unseen.spec, duration_s=duration_s, limit=None))
        self.found = Confirmation(duration_s=duration_s)
        self.notes: list[str] = []

    def run(self, machine: Machine, folder: Path, say: Callable[[str], None], keep: Keep, follow: Follow) -> None:
        study, hardware = self._study, self._study.brief.hardware
        named = {study.best: "best"} | {study.baseline: "baseline"}
        self._predict(list(named))
        # Where only the policy differs, the engines are started once.
        for engines, sharers in groupby(reversed(named), key=lambda each: replace(each, policy="")):
            candidates = list(sharers)
            name, flags = named[candidates[0]], beyond_tp(hardware.vllm_args(engines))
            logs = [folder / f"vllm-{name}-{index}.log" for index in range(engines.replicas)]
            say(f"Starting vLLM for the {name} ({candidates[0]}). It may take minutes; see {logs[0]}")
            with machine.serving(hardware.model, engines, flags, logs) as endpoint:
                for candidate in candidates:
                    self._measure(named[candidate], candidate, endpoint, keep, follow)
        self._judge()

    def _race(self, spec: WorkloadSpec) -> Race:
        return Race(self._study.circuit, self._study.brief.subject, spec, self._study.brief.method, final=False)

    def _predict(self, candidates: list[Candidate]) -> None:
        """Every load plays the same rows of a trace: those that fill the time at the lower capacity.

        If a higher load took more rows, the load at which a burst came in would be the capacity of every deployment.
        """
        spec, ladder = self._twin.spec, self._study.circuit.ladder
        starts = {each: self._study.unseen.bracket(each).passed or ladder.lowest for each in candidates}
        self._twin.find_capacities(starts, WIDE)
        rungs = [rung for each in candidates if (rung := self._twin.bracket(each).passed) is not None]
        if spec.trace and self._study.circuit.axis == "rate" and rungs:
            rows = max(round(ladder.load(min(rungs)) * self.found.duration_s), FEWEST_REQUESTS)
            self._twin = self._race(replace(spec, duration_s=None, limit=rows))
            self._twin.find_capacities(dict.fromkeys(candidates, min(rungs)), WIDE)

    def _measure(self, name: str, candidate: Candidate, endpoint: Endpoint, keep: Keep, follow: Follow) -> None:
        """Each load is the one that tells most about its capacity, starting from the predicted one."""
        study, twin, circuit = self._study, self._twin, self._study.circuit
        endpoint = replace(endpoint, name_sessions=study.brief.conditions.named_sessions)
        target = LiveTarget(endpoint, routed=True, processes=max(min(cores() // 4, candidate.replicas), 1))
        search = LoadSearch(
            replace(study.brief.subject(candidate), target=target),
            twin.spec,
            replace(twin.method, quiet=False, follow=lambda label, repeat: follow(f"{name}: {label}", repeat)),
            lambda run, label, repeat: keep(run, f"{name}: {label}", repeat),
        )
        self.found.simulated |= target.simulated
        start, heats = _start(twin, candidate), dict[int, Heat]()
        bracket = circuit.ladder.bracket({}, start, SPREAD)
        while (rung := bracket.wanted) is not None and len(heats) < self._loads:
            twin.run([(candidate, rung)])
            if not twin.heats[candidate][rung].point:
                break
            heats[rung] = Heat(search.point(circuit.ladder.load(rung)))
            bracket = circuit.ladder.bracket({rung: heat.passed for rung, heat in heats.items()}, start, SPREAD)
            beside = sweep_of(name, circuit, twin.method, bracket, twin.heats[candidate]).points
            confirmed = SideBySide(
                predicted=twin.sweep(candidate, name),
                measured=sweep_of(name, circuit, twin.method, bracket, heats),
                beside=beside,
            )
            setattr(self.found, name, confirmed)
        self.notes += notes_of(search.runs.values())

    def _judge(self) -> None:
        """Only if the two measured ranges do not overlap. For a demand, capacity counts for each GPU."""
        found, study = self.found, self._study
        if found.baseline and found.best:
            usual, best = found.baseline.measured, found.best.measured
            scale = study.baseline.gpus / study.best.gpus if study.brief.needs.demand_rps else 1.0
            if best.capacity_load * scale >= (usual.failed_load or inf):
                found.verdict = "confirmed"
            elif (best.failed_load or inf) * scale <= usual.capacity_load:
                found.verdict = "refuted"


def _start(twin: Race, candidate: Candidate) -> int:
    """Its predicted capacity or, without one, the lowest that was predicted, as lighter loads would take hours."""
    passed = {each: rung for each in twin.heats if (rung := twin.bracket(each).passed) is not None}
    return passed.get(candidate, min(passed.values(), default=twin.circuit.ladder.rung(twin.circuit.ladder.guess)))


def _usual_duration_s(study: TuningStudy) -> float:
    if study.circuit.axis == "agents":
        return AGENTS_DURATION_S
    return min(DEFAULT_DURATION_S, ceil(MOST_IN_HALF / (study.unseen.sweep(study.best, "").capacity_rps or 1.0)))
