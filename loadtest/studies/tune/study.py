"""A tuning study: search on the first half of a workload, and measure what was found on the second."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from msgspec.structs import asdict

from gateway.core.settings import Settings
from gateway.core.slo import LIMITS
from loadtest.live.progress import Countdown
from loadtest.parallel import Workers
from loadtest.studies.capacity import Needs, plan
from loadtest.studies.findings import context_of
from loadtest.studies.loads import Loads
from loadtest.studies.measure import Measurement, Subject
from loadtest.studies.results import COUNTED
from loadtest.studies.simulated import SimTarget
from loadtest.studies.sweep import Method
from loadtest.studies.tune.bottleneck import bottleneck
from loadtest.studies.tune.candidate import Candidate
from loadtest.studies.tune.findings import Tuned, Tuning
from loadtest.studies.tune.halves import MOST_IN_HALF, MOST_UNDER_SLACK, halves
from loadtest.studies.tune.hardware import Hardware
from loadtest.studies.tune.ladder import Ladder
from loadtest.studies.tune.moves import Moves
from loadtest.studies.tune.race import Circuit, Race
from loadtest.studies.tune.search import SLOW_POLICY, WIDE, Climb
from loadtest.twin.conditions import Conditions
from loadtest.workload.spec import DEFAULT_DURATION_S, WorkloadSpec

AS_GOOD = 1.03  # a smaller gain on the unseen half is within a capacity's noise
RUNNERS_UP = 3
AGENTS_A_GPU = 8  # a first guess
SHORTEST_S = 15.0  # of a search's run, where a minute of a synthetic load would be too many requests
WARMUP_SHARE = 0.2  # the most that a warm-up adds to a run, whose misses count towards giving it up


@dataclass(frozen=True, kw_only=True)
class TuningBrief:
    hardware: Hardware
    spec: WorkloadSpec
    settings: Settings  # with the baseline's policy
    method: Method
    fixed_policy: bool = False
    host_gib: float = 0.0  # for each GPU
    needs: Needs = field(default_factory=Needs)
    conditions: Conditions = field(default_factory=Conditions)
    tenant_classes: Mapping[str, str] = field(default_factory=dict)

    @property
    def defaults(self) -> Candidate:
        """vLLM's own, on all the GPUs, at the smallest TP that fits."""
        return self.hardware.shapes(Candidate(policy=self.settings.policy, replicas=1), self.hardware.gpus)[0]

    def subject(self, candidate: Candidate, *, hasty: bool = False) -> Subject:
        """A `hasty` one is only asked whether it passes, so its run may stop once it cannot."""
        replica = self.hardware.replica(candidate)
        assert replica
        conditions, goal = self.conditions, self.method.goal
        if hasty and not (goal.agents or self.spec.concurrency):  # a closed loop holds far more rows than it sends
            allowed = goal.most_waiting * (len(LIMITS) if goal.percentile else 1)
            conditions = replace(conditions, give_up=allowed * (1 + WARMUP_SHARE))
        target = SimTarget([replica] * candidate.replicas, conditions)
        settings = replace(self.settings, policy=candidate.policy)
        return Subject(str(candidate), target, settings, candidate.gpus, self.tenant_classes)


class TuningStudy:
    def __init__(self, brief: TuningBrief, workers: Workers, countdown: Countdown) -> None:
        self.brief, hardware = brief, brief.hardware
        most = MOST_IN_HALF if brief.fixed_policy and brief.settings.policy != SLOW_POLICY else MOST_UNDER_SLACK
        first, second = halves(brief.spec, most)
        target = brief.subject(brief.defaults).target
        loads = Loads(first, target, by_concurrency=False)
        guess = brief.spec.agents or (AGENTS_A_GPU * hardware.gpus if first.agents else loads.first_loads()[1])
        if loads.axis == "rate" and not (first.trace or first.duration_s) and guess * DEFAULT_DURATION_S > most:
            first = replace(first, duration_s=max(most / guess, SHORTEST_S))
        self.circuit = Circuit(loads.axis, Ladder(loads.axis in COUNTED, guess), workers, countdown)
        rows = loads.build(1 if loads.axis in COUNTED else guess, brief.method.seed, 0.0).within(target.context_limit)
        moves = Moves(
            hardware,
            longest_prompt=max(row.input_tokens for row in rows.requests),
            shares_prefixes=first.prefix_reuse and any(row.hash_ids for row in rows.requests),
            host_gib=brief.host_gib,
            fixed_policy=brief.fixed_policy,
        )
        hasty = partial(brief.subject, hasty=True)
        self.searched = Race(self.circuit, hasty, first, replace(brief.method, repeats=1), final=False)
        self.unseen = Race(self.circuit, brief.subject, second, brief.method, final=True)
        self._climb = Climb(self.searched, moves, brief.defaults, brief.needs.demand_rps)
        self._others: list[Candidate] = []
        self._judged: tuple[Candidate, Candidate] | None = None  # the winner and the baseline, on the unseen half

    def run(self) -> None:
        climb = self._climb
        climb.run()
        self.circuit.countdown.note = "on the unseen half"
        lowest = self.circuit.ladder.lowest
        self.unseen.find_capacities({each: self.searched.bracket(each).passed or lowest for each in self._pair}, WIDE)
        self._judged = self._pair
        self._judged = self._grown(climb.best), self._grown(climb.baseline)
        if (rung := self.unseen.bracket(climb.best).passed) is not None:
            self._others = climb.runners_up(RUNNERS_UP)
            self.circuit.ahead = 5 * len(self._others)
            self.unseen.find_capacities(dict.fromkeys(self._others, rung), WIDE / 2)

    def _grown(self, candidate: Candidate) -> Candidate:
        """The fewest GPUs for one half have no margin, so it gets the replicas that the other half needs too."""
        demand, gpus = self.brief.needs.demand_rps or 0, self.brief.hardware.gpus
        while 0 < (load := self.unseen.sweep(candidate, "").capacity_load) < demand:
            if (larger := replace(candidate, replicas=candidate.replicas + 1)).gpus > gpus:
                break
            self.unseen.find_capacities({larger: self.circuit.ladder.rung(load * larger.gpus / candidate.gpus)}, WIDE)
            candidate = larger
        return candidate

    @property
    def has_result(self) -> bool:
        return bool(self.searched.bracket(self._climb.baseline).tried)

    @property
    def baseline(self) -> Candidate:
        return self._pair[1]

    @property
    def best(self) -> Candidate:
        """The search's winner, unless the unseen half does not bear it out."""
        winner, baseline = self._pair
        most, usual = (self._race.sweep(each, "").capacity_load for each in self._pair)
        cheaper = winner.gpus < baseline.gpus and self.brief.needs.demand_rps and most
        needed = usual < (self.brief.needs.demand_rps or 0) <= most
        return winner if cheaper or needed or (most and most >= AS_GOOD * usual) else baseline

    def findings(self, *, interrupted: bool) -> tuple[Tuning, dict[str, Measurement]]:
        """And the run at the capacity of the best and of the baseline, by the names of their sweeps."""
        race, best, brief = self._race, self.best, self.brief
        named = {"Baseline": self.baseline} if best == self.baseline else {"Best": best, "Baseline": self.baseline}
        sweeps = [race.sweep(candidate, name) for name, candidate in named.items()]
        runs = {name: run for name, candidate in named.items() if (run := self._shown_run(candidate))}
        for sweep, candidate in zip(sweeps, named.values(), strict=True):
            if point := sweep.at_capacity:
                sweep.plan = plan(point, candidate.replicas, candidate.gpus, replace(brief.needs, demand_rps=None))
        others = [
            each
            for each in dict.fromkeys((self._pair[0], self._climb.best, *self._others))
            if each not in named.values()
        ]
        shown = next(iter(runs.values()))
        verdict: Literal["tuned", "defaults", "none"] = "defaults" if best == self.baseline else "tuned"
        replica, failed = brief.hardware.replica(best), race.bracket(best).failed
        assert replica
        found = Tuning(
            **asdict(shown.result),
            **context_of(shown.subject, brief.spec.label + brief.spec.callers, list(runs.values()), interrupted),
            kind="tune",
            capacity_rps=sweeps[0].capacity_rps,
            sweeps=sweeps,
            verdict=verdict if sweeps[0].capacity_load else "none",
            basis="unseen" if self._judged else "searched",
            model=brief.hardware.model,
            baseline=self._tuned(self.baseline),
            best=self._tuned(best),
            runners_up=sorted(
                (self._tuned(each) for each in others if race.bracket(each).wanted is None),
                key=lambda each: -each.capacity_load,
            ),
            demand=brief.needs.demand_rps,
            candidates=len(self.searched.heats),
            runs=self.circuit.runs,
        )
        found.target = brief.hardware.label + " (estimated)" * bool(found.estimated)
        if self.circuit.axis == "agents":
            found.capacity_agents = int(sweeps[0].capacity_load)
        if self._judged and failed is not None and found.verdict != "none":
            found.limited_by = bottleneck(race.heats[best][failed], replica, best.replicas)
        return found, runs

    @property
    def _pair(self) -> tuple[Candidate, Candidate]:
        return self._judged or (self._climb.best, self._climb.baseline)

    @property
    def _race(self) -> Race:
        return self.unseen if self._judged else self.searched

    def _shown_run(self, candidate: Candidate) -> Measurement | None:
        bracket, heats = self._race.bracket(candidate), self._race.heats[candidate]
        return heats[min(bracket.tried) if bracket.passed is None else bracket.passed].run

    def _tuned(self, candidate: Candidate) -> Tuned:
        sweep = self._race.sweep(candidate, str(candidate))
        tuned = Tuned(
            name=sweep.workload,
            capacity_rps=round(sweep.capacity_rps, 6),
            capacity_load=sweep.capacity_load,
            limit_found=sweep.limit_found,
            replicas=candidate.replicas,
            tensor_parallel_size=candidate.tensor_parallel_size,
            gpus=candidate.gpus,
            policy=candidate.policy,
            vllm_args=self.brief.hardware.vllm_args(candidate),
        )
        if point := sweep.at_capacity:
            tuned.attainment, tuned.token_attainment = point.attainment, point.token_attainment
            tuned.refused_share = point.refused_share
            costs = plan(point, candidate.replicas, candidate.gpus, replace(self.brief.needs, demand_rps=None))
            tuned.cost_per_million_tokens = costs.cost_per_million_tokens
        return tuned
