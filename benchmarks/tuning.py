"""Finds a policy's best settings and its capacity in few simulated runs, each of which is kept."""

import fcntl
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import log
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.cases import CASES, Half
from gateway.core.settings import Settings, Shedding
from gateway.policies.loading import PUBLISHED
from loadtest.studies.summary import Summary, summarize
from loadtest.twin.conditions import Conditions
from loadtest.twin.fleet import parse_fleet
from loadtest.twin.simulation import Simulation

TARGET = 0.9
STEP = 1.02  # loads are whole powers of this, called rungs, so that searches share their runs
SELF_RELIANT = ("round-robin", "least-inflight", "cache-aware", "lmetric", "smetric")  # read no gauge or prediction
LOWEST = 0.02  # of a case's starting load: what fails there has no capacity


class Aim(NamedTuple):
    target: float = TARGET
    retries: int = 0
    shedding: Shedding = "goodput"
    by_tokens: bool = False


class TuningCase(NamedTuple):
    """What an operator may tune. Zero turns a cap or a window off."""

    policy: str
    budget: int = 2048  # --max-num-batched-tokens
    queued: int = 0  # --max-num-queued-tokens
    window: int = 0  # --cache-aware-admission-window
    threshold: float = 0.5  # the KV usage from which it applies
    inflight: int = 0  # the gateway's static cap
    wait: float = 0.5  # its queue's timeout, as a share of the TTFT limit

    def __str__(self) -> str:
        parts = (
            f"{self.policy}, budget {self.budget}",
            self.queued and f"queued {self.queued}",
            self.window and f"window {self.window} from {self.threshold:g}",
            self.inflight and f"cap {self.inflight}, wait {self.wait:g}",
        )
        return ", ".join(part for part in parts if part)


Knob = Callable[[TuningCase, bool], list[TuningCase]]  # the setups one change away, or only the nearest of them


def knob(name: str, values: Sequence[Any]) -> Knob:
    """`values` are in order. A knob that is off tries them all once; else those within two places, then within one."""

    def turn(setup: TuningCase, near: bool) -> list[TuningCase]:
        if now := getattr(setup, name):
            at, reach = values.index(now), 1 if near else 2
        else:
            at, reach = len(values) // 2, -1 if near else len(values)
        order = sorted(range(len(values)), key=lambda place: abs(place - at))
        return [setup._replace(**{name: values[place]}) for place in order if abs(place - at) <= reach]

    return turn


def choice(*changes: dict[str, Any]) -> Knob:
    """Values with no order, so none is near."""
    return lambda setup, near: [] if near else [setup._replace(**change) for change in changes]


class Kept:
    """Results by name, in a JSON file that several processes may add to."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self.results: dict[str, Any] = {}
        self._change(lambda results: None)

    def get(self, name: str, measure: Callable[[], Any]) -> Any:
        if name not in self.results:
            self.put(name, measure())
        return self.results[name]

    def put(self, name: str, value: Any) -> None:
        self._change(lambda results: results.update({name: value}))

    def forget(self, stale: Callable[[str], bool]) -> None:
        self._change(lambda results: [results.pop(name) for name in list(results) if stale(name)])

    def _change(self, change: Callable[[dict[str, Any]], object]) -> None:
        if not self._path:
            change(self.results)
            return
        with Path(f"{self._path}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self.results = json.loads(self._path.read_text()) if self._path.exists() else {}
            change(self.results)
            (draft := Path(f"{self._path}.new")).write_text(json.dumps(self.results, indent=0))
            draft.replace(self._path)


@dataclass(frozen=True)
class Trial:
    key: str
    traces: Path
    kept: Kept
    aim: Aim
    half: Half = "tune"
    seed: int = 0

    def run(self, setup: TuningCase, load: float, conditions: Conditions) -> Summary | None:
        """None if it was given up."""
        case, aim = CASES[self.key], self.aim
        settings = Settings(policy=setup.policy, slo=case.slo_at(aim.target), shedding=aim.shedding)
        if setup.inflight:
            settings = replace(settings, max_inflight=setup.inflight, queue_timeout=setup.wait * (case.slo.ttft or 1))
        if setup.policy in SELF_RELIANT:
            conditions = replace(conditions, predicted=False, scrape_s=None)
        flags = {
            "max_num_batched_tokens": setup.budget,
            "max_num_queued_tokens": setup.queued or None,
            "cache_aware_admission_window": setup.window,
            "cache_aware_admission_threshold": setup.threshold,
        }
        fleet = [spec.with_flags(**flags) for spec in parse_fleet(case.fleet)]
        workload = replace(case.workload(self.traces, self.half, load, self.seed), retries=aim.retries)
        simulation = Simulation(workload, fleet, settings, self.seed, conditions)
        records = simulation.run()
        return None if simulation.gave_up else summarize(records, settings, workload.duration_s)

    def name(self, setup: TuningCase, what: str) -> str:
        side, aim = "rivals" if setup.policy in PUBLISHED else "slack", self.aim
        if side == "rivals" and not (setup.queued or setup.inflight):  # nothing is ever refused
            aim = Aim(aim.target, by_tokens=aim.by_tokens)
        return f"{side}|{self.key}|{self.half} {self.seed}|{' '.join(map(str, aim))}|{setup}|{what}"

    def passes(self, setup: TuningCase, rung: int) -> bool:
        def attainment() -> float:
            allowed, by_tokens = 1 - self.aim.target, self.aim.by_tokens
            conditions = Conditions(give_up_tokens=allowed) if by_tokens else Conditions(give_up=allowed)
            summary = self.run(setup, STEP**rung, conditions)
            return 0.0 if summary is None else summary.token_attainment if by_tokens else summary.attainment

        return bool(self.kept.get(self.name(setup, f"at {STEP**rung:.4g}"), attainment) >= self.aim.target)

    def highest(self, setup: TuningCase, rung: int, stride: int = 1) -> int:
        """The top rung that passes: ever longer strides from `rung`, then halving. Under `floor` if none does."""
        if self.passes(setup, rung):
            while self.passes(setup, rung + stride):
                rung, stride = rung + stride, stride * 2
        else:
            while not self.passes(setup, rung := rung - stride):
                if rung < self.floor:
                    return self.floor - 1
                stride *= 2
        failed = rung + stride
        while failed - rung > 1:
            middle = (rung + failed) // 2
            rung, failed = (middle, failed) if self.passes(setup, middle) else (rung, middle)
        return rung

    def best(self, setup: TuningCase, rung: int, knobs: Sequence[Knob]) -> tuple[TuningCase, int]:
        """One knob at a time, widely at first and then by single places, until none helps.

        A challenger that fails one rung above the leader needs no search of its own.
        """
        rung, near, before = self.highest(setup, rung, 4), False, None
        while setup != before:
            before = setup
            for turn in knobs:
                for challenger in turn(setup, near):
                    if challenger != setup and self.passes(challenger, rung + 1):
                        setup, rung = challenger, self.highest(challenger, rung + 1)
            near = True
        return setup, rung

    def load(self, rung: int) -> float:
        return STEP**rung if rung >= self.floor else 0.0

    @property
    def floor(self) -> int:
        return rung_of(LOWEST * CASES[self.key].start)


def rung_of(load: float) -> int:
    return round(log(load, STEP))
