"""The same arrivals under each policy or deployment, in interleaved repeats."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import asdict, replace

from loadtest.studies.detail import Detail, of_repeats
from loadtest.studies.findings import Diagnosed, EarlyEnd, Findings, Follow, Keep, context_of, discard
from loadtest.studies.measure import SEED_STRIDE, Measurement, Subject, measure, pooled
from loadtest.studies.offloading import offloading_notes
from loadtest.studies.results import ComparedArm, Comparison, Study
from loadtest.studies.verdict import LIGHT, judge_arms, settled
from loadtest.studies.warmup import default_warmup
from loadtest.workload.model import Workload
from loadtest.workload.spec import WorkloadSpec

# Unless told how many repeats to run, a comparison looks at these counts and stops once its answer is settled.
TWIN_LOOKS = (3, 6, 12, 24)
LIVE_LOOKS = (3, 6)


@dataclass
class Compare:
    subjects: Sequence[Subject]
    spec: WorkloadSpec
    repeats: int | None = None
    warmup_s: float | None = None
    seed: int = 0
    keep: Keep = discard
    quiet: bool = False
    follow: Follow | None = None
    _runs: list[Measurement] = field(default_factory=list)
    _closed_loop: bool = False

    def run(self, description: str = "") -> Findings:
        end = EarlyEnd()
        with end.catching(lambda: self._runs):
            for repeat in range(self._looks[-1]):
                self._run_repeat(repeat)
                if repeat + 1 in self._looks and settled(self._judge()):
                    break
        study = Study(
            **asdict(replace(pooled(self._runs), name="", policy=None, gpus=None, goodputs=[])),
            **context_of(self.subjects[0], description, self._runs, end.interrupted),
            kind="compare",
            winner=None,
            arms=_arms([runs for runs in self._by_arm() if runs]),
        )
        diagnosed = None
        if self._complete:
            study.comparison = self._judge()
            study.winner = study.comparison.leader if study.comparison.verdict == "winner" else None
            leading = next(runs[0] for runs in self._by_arm() if runs[0].subject.name == study.comparison.leader)
            study.notes += [] if end.interrupted else offloading_notes(leading)
            diagnosed = Diagnosed(leading, self.spec, f"Under {leading.subject.name}")
        study.target = "; ".join(dict.fromkeys(subject.target.label for subject in self.subjects))
        study.notes += [] if self._closed_loop else _underloaded(study.arms)
        details = {runs[0].subject.name: _detail(runs) for runs in self._by_arm() if runs}
        return Findings(study, details, end.error, diagnosed)

    @property
    def _looks(self) -> Sequence[int]:
        if self.repeats:
            return (self.repeats,)
        return LIVE_LOOKS if any(subject.target.live for subject in self.subjects) else TWIN_LOOKS

    @property
    def _complete(self) -> int:
        """Repeats that every arm has run to the end."""
        return sum(not run.interrupted for run in self._runs) // len(self.subjects)

    def _run_repeat(self, repeat: int) -> None:
        """Each repeat starts one arm later, so that a drift of the hardware favours none."""
        workload = self._workload(repeat)
        warmup_s = default_warmup(workload) if self.warmup_s is None else self.warmup_s
        count = len(self.subjects)
        for turn in range(count):
            subject = self.subjects[(repeat + turn) % count]
            label = None if self.quiet else f"{subject.name}, repeat {repeat + 1}"
            watch = self.follow(subject.name, repeat + 1) if self.follow else None
            run = measure(subject, workload, self.seed * SEED_STRIDE + len(self._runs), warmup_s, label, watch=watch)
            run.require_records()
            self._runs.append(run)
            self.keep(run, subject.name, repeat + 1)
            if run.interrupted:
                raise KeyboardInterrupt

    def _workload(self, repeat: int) -> Workload:
        """Rows too long for one arm are dropped for all."""
        limits = filter(None, (subject.target.context_limit for subject in self.subjects))
        workload = self.spec.build(self.seed + repeat * SEED_STRIDE).within(min(limits, default=None))
        self._closed_loop = bool(workload.concurrency)
        return workload

    def _by_arm(self) -> list[list[Measurement]]:
        """Only whole repeats, if there are any."""
        runs = self._runs[: self._complete * len(self.subjects)] or self._runs
        return [[run for run in runs if run.subject is subject] for subject in self.subjects]

    def _judge(self) -> Comparison:
        results = [[run.result for run in runs] for runs in self._by_arm()]
        return judge_arms(results, len(self._looks), self._closed_loop)


def _detail(runs: Sequence[Measurement]) -> Detail:
    return of_repeats([run.detail() for run in runs], [record for run in runs for record in run.records])


def _arms(by_arm: Sequence[Sequence[Measurement]]) -> list[ComparedArm]:
    arms = [
        ComparedArm(**asdict(pooled(runs)), output_rates=[run.result.output_tokens_per_s for run in runs])
        for runs in by_arm
    ]
    for arm in arms:
        arm.goodput_per_gpu = arm.goodput_rps / arm.gpus if arm.gpus else None
    base = min(arms, key=lambda arm: arm.gpus or 0).goodput_per_gpu
    for arm in arms:
        if base and arm.goodput_per_gpu is not None:
            arm.scaling_efficiency = arm.goodput_per_gpu / base
    return arms


def _underloaded(arms: Sequence[ComparedArm]) -> list[str]:
    idle = [arm.name for arm in arms if arm.gpus and arm.attainment >= LIGHT]
    if not idle:
        return []
    return [f"{', '.join(idle)} met nearly all of the load, so goodput per GPU and scaling efficiency understate it."]
