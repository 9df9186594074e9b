"""Profiles against the engines that they stand for: an estimate for a 14B shape, and the built-in one of the 27B.

Every prediction is written down before an engine starts. The timings are kept as records that `weir fit` reads.
"""

import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import click
import msgspec
from msgspec.structs import asdict

from benchmarks.cpu.replica import MODEL
from benchmarks.gpu.engines import EngineLauncher, GpuEngines
from benchmarks.gpu.shapes import SHAPES
from gateway.core.errors import InputError
from gateway.core.record import Record
from gateway.core.settings import Settings
from gateway.core.slo import Slo
from loadtest.live.endpoint import Endpoint
from loadtest.live.probe import probe
from loadtest.live.run import run_load
from loadtest.sizing.estimate import estimate, read_model
from loadtest.sizing.gpus import parse_gpu
from loadtest.sizing.launch import Flags
from loadtest.sizing.roofline import estimate_profile
from loadtest.studies.summary import summarize
from loadtest.twin.fit.stretch import Row
from loadtest.twin.fleet import ReplicaSpec
from loadtest.twin.profile import Profile, load_profile
from loadtest.twin.simulation import simulate
from loadtest.workload.model import Workload, end_s
from loadtest.workload.spec import WorkloadSpec

CONTEXT = 32768
FLAGS = (f"--max-model-len={CONTEXT}", "--enable-logging-iteration-details")
FIGURES = ("TTFT p50", "TTFT p95", "TPOT p50", "TPOT p95")


def poisson(lengths: str, rate: float, seconds: float) -> tuple[str, Workload]:
    return f"poisson-{rate:g}rps-{lengths}", WorkloadSpec(name=lengths, rate=rate, duration_s=seconds).build()


def closed(lengths: str, clients: int, requests: int) -> tuple[str, Workload]:
    return f"closed-c{clients}-{lengths}", WorkloadSpec(name=lengths, concurrency=clients, limit=requests).build()


# An engine compiles kernels the first time that it meets a kind of batch.
WARM_UP = (closed("128x4", 1, 1), closed("1024x4", 1, 1), closed("1024x8", 17, 24), poisson("1024x16", 4, 2))
LONE = (closed("128x16", 1, 3), closed("1024x16", 1, 4), closed("4096x16", 1, 2))  # these show the host's speed


@dataclass(frozen=True)
class TimedShape:
    shape: str
    profile: Profile
    flags: tuple[str, ...]
    loads: dict[str, Workload]


def subjects() -> list[TimedShape]:
    """The twin puts the 14B shape's capacity for 1024x256, at a TPOT of 50 ms, between 11 and 12 requests a second."""
    model, gpu = read_model(SHAPES["14b"], None), parse_gpu("h100")
    estimated = estimate_profile("14b-h100", model, gpu, estimate(model, gpu, Flags(CONTEXT)))
    dense = [poisson("1024x256", rate, seconds) for rate, seconds in ((2, 8), (6, 12), (9, 16), (11, 24))]
    hybrid = [poisson("1024x256", rate, 24) for rate in (3, 2.5, 3.5)]
    text_only = ("--language-model-only", "--max-num-seqs=128", "--gdn-prefill-backend=triton")
    return [
        TimedShape("14b", estimated, (), dict([*dense, poisson("4096x64", 2.5, 12), *LONE])),
        TimedShape("27b", load_profile("qwen-27b-h100"), text_only, dict([*hybrid, *LONE, closed("1024x256", 32, 64)])),
    ]


def figures(records: list[Record]) -> dict[str, float]:
    found = summarize(records, Slo(), seconds := max(map(end_s, records)))
    values = (found.ttft_ms.p50, found.ttft_ms.p95, found.tpot_ms.p50, found.tpot_ms.p95)
    return {name: value or 0.0 for name, value in zip(FIGURES, values, strict=True)} | {"seconds": seconds}


def predict(subject: TimedShape) -> dict[str, dict[str, float]]:
    fleet, direct = [ReplicaSpec(subject.profile)], Settings(policy="round-robin")
    return {name: figures(simulate(workload, fleet, direct)) for name, workload in subject.loads.items()}


@dataclass
class ProfileStudy:
    out: Path
    deadline: float  # on the monotonic clock: no run begins that would end after it

    def run(self, engines: GpuEngines) -> None:
        """Each shape needs the whole GPU, so they share only the time that their imports take."""
        studied = subjects()
        predicted = {each.shape: predict(each) for each in studied}
        (self.out / "predicted.json").write_bytes(msgspec.json.format(msgspec.json.encode(predicted)))
        with ExitStack() as stack:
            launched = []
            for each in studied:
                launched.append(engines.as_profiled(each.shape, each.profile, [*FLAGS, *each.flags]))
                stack.callback(launched[-1].kill)
            for engine in launched[1:]:
                engine.hold()
            click.echo(f"| Shape | Run | Served | {' | '.join(FIGURES)} |\n" + "|---" * 7 + "|")
            for each, engine in zip(studied, launched, strict=True):
                try:
                    self._measure(each, engine, predicted[each.shape])
                except (RuntimeError, InputError) as error:
                    click.echo(f"{each.shape} failed: {error}")
                engine.kill()

    def _measure(self, subject: TimedShape, engine: EngineLauncher, predicted: dict[str, dict[str, float]]) -> None:
        engine.wait_until_up()
        server, timings = probe(Endpoint((engine.url,), MODEL, api="completions")), self.out / f"{subject.shape}.jsonl"
        timings.write_bytes(b"")
        for _, workload in WARM_UP:
            run_load(workload, server)
        for name, workload in subject.loads.items():
            twin = predicted[name]
            if time.monotonic() + twin["seconds"] > self.deadline:
                click.echo(f"{subject.shape}, {name}: no time is left for its {twin['seconds']:.0f} s")
                continue
            records = run_load(workload, server).records
            if not (served := sum(record.outcome == "ok" for record in records)):
                raise RuntimeError(f"{name}: nothing was served: {records[0].reason}")
            with timings.open("ab") as file:
                file.write(msgspec.json.Encoder().encode_lines(Row(**asdict(each), scenario=name) for each in records))
            real = figures(records)
            cells = [f"{real[figure]:,.1f} ms, {twin[figure] / real[figure] - 1:+.0%}" for figure in FIGURES]
            click.echo(f"| {subject.shape} | {name} | {served} of {len(records)} | {' | '.join(cells)} |")
