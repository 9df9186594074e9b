"""Azure conv from callers that retry, on one replica: the load at which each setup falls below its target.

The twin places a crossing's first load, and the runs so far place each further one. Finished runs are kept in a
file, so a later command goes on from there.
"""

import subprocess
import time
from dataclasses import dataclass, field
from math import sqrt
from pathlib import Path

import click
import msgspec

from benchmarks.cases import CASES
from benchmarks.fronts import bench, in_front
from benchmarks.gpu.admission import MIDDLE_S, latencies
from benchmarks.gpu.engines import PROFILE, EngineLauncher
from gateway.core.settings import Settings
from loadtest.studies.search import find_limit
from loadtest.studies.summary import Summary, summarize
from loadtest.twin.conditions import Conditions
from loadtest.twin.fleet import parse_fleet
from loadtest.twin.simulation import simulate
from loadtest.workload.model import end_s
from loadtest.workload.records import read_records
from loadtest.workload.spec import WorkloadSpec

CASE, RETRIES = CASES["azure-conv"], 2
END_TOKEN = 1000  # an ordinary one, so that it has text
FIRST_SPEED, TOP_SPEED, STEP = 2.5, 10.0, 1.07
STARTUP_S, RUN_LIMIT_S = 4, 150


@dataclass(frozen=True)
class Crossing:
    engine: str
    front: str
    target: float
    loads: int = 3  # and one more if they all fall on one side

    def __str__(self) -> str:
        return f"{self.engine}, {self.front}, {self.target:.0%}"


DEFAULTS_99, WEIR_99 = Crossing("defaults", "direct", 0.99), Crossing("tuned", "weir", 0.99)
TUNED_90, WEIR_90 = Crossing("tuned", "direct", 0.9), Crossing("tuned", "weir", 0.9)
CROSSINGS = (DEFAULTS_99, Crossing("defaults", "weir", 0.99, loads=1), WEIR_99, TUNED_90, WEIR_90)
RATIOS = ((WEIR_99, DEFAULTS_99), (WEIR_90, TUNED_90))


class ChatRun(msgspec.Struct):
    crossing: str
    budget: int | None
    speed: float
    measured: Summary
    predicted: Summary


def bracket(runs: list[ChatRun], target: float) -> tuple[ChatRun | None, ChatRun | None]:
    """The lightest run that missed the target, after the heaviest below it."""
    ordered = sorted(runs, key=lambda run: run.speed)
    failed = next((run for run in ordered if run.measured.attainment < target), None)
    return next((run for run in reversed(ordered) if not failed or run.speed < failed.speed), None), failed


def next_speed(runs: list[ChatRun], target: float, predicted: float) -> float:
    passed, failed = bracket(runs, target)
    if passed and failed:
        return sqrt(passed.speed * failed.speed)
    step = STEP ** len(runs)
    return passed.speed * step if passed else failed.speed / step if failed else predicted


@dataclass
class ChatStudy:
    traces: Path
    out: Path
    rows: int
    deadline: float  # on the monotonic clock: no run begins that would end after it
    _placed: dict[Crossing, float] = field(default_factory=dict)

    def run(self, name: str, budget: int | None, engine: EngineLauncher) -> None:
        """The twin works while the engine starts."""
        crossings = [crossing for crossing in CROSSINGS if crossing.engine == name]
        for crossing in crossings:
            self._place(crossing, budget)
        engine.wait_until_up()
        self._warm_up(engine.url, self.out / f"warm-{name}")
        columns = "Attainment (by tokens) | Served | Retried | TTFT p50 / p95 | TPOT p50 / p95"
        click.echo(f"| Crossing | Speed | Source | {columns} |\n" + "|---" * 8 + "|")
        for spare in (0, 1):  # spare loads come last, so that they take no time from another crossing's
            for crossing in crossings:
                for _ in range(crossing.loads + spare - len(self._runs(crossing))):
                    runs = self._runs(crossing)
                    if not engine.running or (spare and (crossing.loads == 1 or all(bracket(runs, crossing.target)))):
                        break
                    speed = round(next_speed(runs, crossing.target, self._placed[crossing]), 2)
                    self._measure(engine.url, crossing, budget, speed)

    def conclude(self) -> None:
        found = {}
        for crossing in CROSSINGS:
            passed, failed = bracket(runs := self._runs(crossing), crossing.target)
            sides = [f"{run.speed:g}x" if run else "no load tried" for run in (passed, failed)]
            line = f"{crossing}: met at {sides[0]}, missed at {sides[1]}, of {len(runs)} loads"
            if passed and failed:
                high, low = passed.measured.attainment, failed.measured.attainment
                found[crossing] = passed.speed + (failed.speed - passed.speed) * (high - crossing.target) / (high - low)
                line += f"; interpolated {found[crossing]:.2f}x"
            click.echo(line)
        for ours, theirs in RATIOS:
            ratio = f"{found[ours] / found[theirs]:.2f}" if {ours, theirs} <= set(found) else "not bracketed"
            click.echo(f"({ours}) over ({theirs}): {ratio}")

    def _place(self, crossing: Crossing, budget: int | None) -> None:
        def margin(speed: float) -> float:
            return self._predict(crossing, budget, speed)[0].attainment - crossing.target

        limit = find_limit(margin, FIRST_SPEED, ceiling=TOP_SPEED)
        self._placed[crossing] = limit.load or limit.failed
        click.echo(f"{crossing}: the twin expects {self._placed[crossing]:.2f}x")

    def _warm_up(self, url: str, folder: Path) -> None:
        """Also the check that hidden lengths hold, before runs are spent on answers of the wrong length."""
        load = ["--workload", "2000x48", "--concurrency", 32, "--limit", min(64, self.rows)]
        bench([url], folder, *load, "--max-tokens", 256, "--end-token", END_TOKEN, timeout_s=RUN_LIMIT_S)
        if (lengths := {(record.outcome, record.output_tokens) for record in read_records(folder)}) != {("ok", 48)}:
            raise RuntimeError(f"answers were to have 48 tokens, and had {lengths}; see {folder}")

    def _measure(self, url: str, crossing: Crossing, budget: int | None, speed: float) -> None:
        predicted, seconds = self._predict(crossing, budget, speed)
        if time.monotonic() + STARTUP_S + seconds > self.deadline:
            click.echo(f"{crossing} at {speed:g}x: no time is left for its {seconds:.0f} s")
            return
        _show(crossing, speed, "twin", predicted)
        folder = self.out / f"chat-{crossing.engine}-{crossing.front}-{crossing.target}-{speed}"
        load = ["--trace", self._trace, "--start", f"{MIDDLE_S}s", "--limit", self.rows, "--speed", speed]
        load += ["--retries", RETRIES, "--slo", CASE.slo]
        load += ["--max-tokens", Conditions.max_tokens, "--end-token", END_TOKEN]
        try:
            with in_front(_settings(crossing) if crossing.front == "weir" else "direct", [url], folder, Path()) as urls:
                measured = bench(urls, folder / "run", *load, timeout_s=RUN_LIMIT_S)
            if not measured.served_share:
                raise RuntimeError(f"nothing was served: {measured.reasons}")
        except (RuntimeError, subprocess.TimeoutExpired) as error:
            click.echo(f"{crossing} at {speed:g}x failed: {error}")
            return
        with self._file.open("ab") as file:
            file.write(msgspec.json.encode(ChatRun(str(crossing), budget, speed, measured, predicted)) + b"\n")
        _show(crossing, speed, "run", measured)

    def _predict(self, crossing: Crossing, budget: int | None, speed: float) -> tuple[Summary, float]:
        """With the seconds that the run lasts."""
        spec = WorkloadSpec(trace=self._trace, start_s=MIDDLE_S, limit=self.rows, speed=speed, retries=RETRIES)
        workload, settings = spec.build(), _settings(crossing)
        fleet = [replica.with_flags(max_num_batched_tokens=budget) for replica in parse_fleet([PROFILE])]
        records = simulate(workload, fleet, settings)
        return summarize(records, settings, workload.duration_s), max(map(end_s, records))

    def _runs(self, crossing: Crossing) -> list[ChatRun]:
        runs = msgspec.json.Decoder(ChatRun).decode_lines(self._file.read_bytes() if self._file.exists() else b"")
        return [run for run in runs if run.crossing == str(crossing)]

    @property
    def _file(self) -> Path:
        return self.out / "chat.jsonl"

    @property
    def _trace(self) -> Path:
        return self.traces / str(CASE.trace)


def _settings(crossing: Crossing) -> Settings:
    """To the twin, round-robin over one replica is a direct run."""
    return Settings(slo=CASE.slo) if crossing.front == "weir" else Settings(policy="round-robin", slo=CASE.slo)


def _show(crossing: Crossing, speed: float, source: str, found: Summary) -> None:
    shares = [f"{found.attainment:.1%} ({found.token_attainment:.1%})", f"{found.served_share:.1%}"]
    cells = [str(crossing), f"{speed:g}x", source, *shares, str(found.retried), *latencies(found)]
    click.echo("| " + " | ".join(cells) + " |")
