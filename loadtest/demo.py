"""`weir demo`: the real gateway and load tester over HTTP, in front of simulated replicas."""

import random
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count
from math import ceil
from pathlib import Path

import click

from gateway.core.record import Record
from gateway.core.settings import Settings
from gateway.core.slo import Slo
from loadtest.commands.options import Setup
from loadtest.commands.output import Output, interrupt_on_signals
from loadtest.live.endpoint import Endpoint
from loadtest.live.run import run_load
from loadtest.report.folder import RESULTS
from loadtest.report.tables import agent_tables
from loadtest.report.terminal import say, show_table
from loadtest.studies.children import started
from loadtest.studies.compare import Compare
from loadtest.studies.live import LiveTarget
from loadtest.studies.measure import Subject
from loadtest.studies.own_gateway import own_gateway
from loadtest.studies.results import Study
from loadtest.workload.generated import AGENT
from loadtest.workload.model import Arrival, Workload
from loadtest.workload.records import write_records
from loadtest.workload.spec import WorkloadSpec

PROFILE, REPLICAS = "llama-8b-h100", 3
POLICIES = ("round-robin", "lmetric", "slack")
SLO = Slo(ttft=1.0, tpot=0.05)
TRACE = "trace.jsonl"
WINDOW_S, WARMUP_S = 12.0, 2.0
EXPERIMENT = ("--experiment", "round-robin,slack", "--slice", "10s")
AGENTS, AGENT_MINUTES, AGENT_POLICIES, AGENTS_FOLDER = 14, 20, ("lmetric", "slack"), "agents"

# Conversations about a document, after a system prompt that all of them share.
CONVERSATIONS_PER_S = 10.0
TURNS, PAUSE_S = (2, 4), (0.8, 1.6)
DOCUMENT_TOKENS, QUESTION_TOKENS, ANSWER_TOKENS = (200, 9000), (50, 2000), (20, 80)
BLOCK_TOKENS = 512


@click.command()
@click.option("--out", type=click.Path(path_type=Path), metavar="DIR", help="[default: a new folder in runs/]")
@click.option("--stay", is_flag=True, help="Keep traffic flowing through an experiment, to watch on the dashboard.")
def command(out: Path | None, stay: bool) -> None:
    """Compare routing policies on a simulated fleet. It needs no GPU and takes about a minute."""
    if stay and out:
        raise click.UsageError("--stay writes no run folder; leave out --out")
    output = None if stay else Output(Setup(out=out), "demo", files=(*RESULTS, TRACE))
    say(f"Starting {REPLICAS} simulated replicas of {PROFILE}. No model runs; the gateway is real.", err=True)
    with started(["sim", f"{PROFILE}:{REPLICAS}", "--port", "0"]) as fleet:
        target = LiveTarget(Endpoint(urls=tuple(fleet.addresses(REPLICAS))), routed=True)
        if output:
            _compare(target, output)
        else:
            _stay(target)


def _compare(target: LiveTarget, output: Output) -> None:
    say(f"Replaying {WINDOW_S:g} s of conversations under {', '.join(POLICIES)}.", err=True)
    subjects = [Subject(policy, target, Settings(policy=policy, slo=SLO)) for policy in POLICIES]
    rows = [_row(request) for request in conversations(CONVERSATIONS_PER_S, WINDOW_S, seed=0, rising=True).requests]
    with tempfile.TemporaryDirectory(prefix="weir-") as scratch:
        spec = WorkloadSpec(trace=Path(scratch, TRACE))
        write_records(Path(scratch, TRACE), rows)
        findings = Compare(subjects, spec, repeats=1, warmup_s=WARMUP_S, keep=output.keep, follow=output.follow).run(
            "A rising multi-turn trace"
        )
    findings.study.target = f"{REPLICAS} simulated replicas of {PROFILE}, over HTTP"
    output.folder.append(TRACE, rows)
    agents = None if findings.study.interrupted else _agents(output.folder.path / AGENTS_FOLDER)
    if agents:
        findings.study.notes.append(
            f"{AGENTS_FOLDER}/report.html compares coding agents in the twin. {agents.headline}"
        )
    trace = output.folder.path / TRACE
    output.finish(findings, subjects, [replace(spec, trace=trace)])
    if agents:
        say("")
        say(f"Coding agents, {AGENT_MINUTES} simulated minutes on one replica:", bold=True)
        show_table(agent_tables(agents.arms)[0])
        say("")
    say(f"With intervals: weir compare --sim {PROFILE}:{REPLICAS} --trace {shlex.quote(str(trace))} --slo {SLO}")
    say("On a live dashboard: weir demo --stay")


def _agents(out: Path) -> Study:
    """In the twin, since sessions take minutes to outgrow a cache."""
    say(f"Simulating {AGENTS} coding agents under {', '.join(AGENT_POLICIES)}.", err=True)
    setup = Setup(sims=[PROFILE], out=out, from_python=True)
    subjects = [Subject(policy, setup.target, Settings(policy=policy)) for policy in AGENT_POLICIES]
    spec = WorkloadSpec(name=AGENT, agents=AGENTS, think_cap_s=10.0, duration_s=60.0 * AGENT_MINUTES)
    output = Output(setup, "compare")
    findings = Compare(subjects, spec, repeats=1, keep=output.keep, quiet=True).run(spec.description)
    output.finish(findings, subjects, [spec])
    return findings.study


def _stay(target: LiveTarget) -> None:
    interrupt_on_signals()
    with suppress(KeyboardInterrupt), own_gateway(target.endpoint.urls, None, Settings(slo=SLO), EXPERIMENT) as gateway:
        server = replace(target.server, endpoint=Endpoint(urls=(gateway.url,)))
        say(f"Dashboard: {gateway.url}/dashboard", bold=True)
        say("The simulated fleet alternates between round-robin and slack. Ctrl-C stops it.")
        for seed in count():
            if run_load(conversations(CONVERSATIONS_PER_S, 600.0, seed), server).interrupted:
                return


def conversations(per_s: float, seconds: float, seed: int, *, rising: bool = False) -> Workload:
    """Some began before the start. A rising load passes each policy's limit in turn, and so tells them apart."""
    rng = random.Random(seed)
    lead_s = TURNS[1] * PAUSE_S[1]
    span_s = lead_s + seconds
    starts = [span_s * rng.random() ** (0.5 if rising else 1) - lead_s for _ in range(round(per_s * span_s))]
    turns = [turn for number, start in enumerate(starts, 1) for turn in _conversation(number, start, rng)]
    inside = [turn for turn in turns if 0 <= turn.arrival_s < seconds]
    return Workload(sorted(inside, key=lambda turn: turn.arrival_s), seconds)


def _conversation(number: int, time_s: float, rng: random.Random) -> Iterator[Arrival]:
    tokens = BLOCK_TOKENS + round(rng.triangular(*DOCUMENT_TOKENS, DOCUMENT_TOKENS[0]))
    for _ in range(rng.randint(*TURNS)):
        answer = rng.randint(*ANSWER_TOKENS)
        own_blocks = (number * 1000 + block for block in range(1, ceil(tokens / BLOCK_TOKENS)))
        yield Arrival(round(time_s, 4), tokens, answer, (0, *own_blocks), BLOCK_TOKENS)
        tokens += answer + rng.randint(*QUESTION_TOKENS)
        time_s += rng.uniform(*PAUSE_S)


def _row(request: Arrival) -> Record:
    return Record(
        arrival_s=request.arrival_s,
        input_tokens=request.input_tokens,
        output_tokens=request.output_tokens,
        hash_ids=list(request.hash_ids),
        simulated=True,
    )
