"""`weir bench`: one workload, once."""

import click
from msgspec.structs import asdict

from gateway.options import policy_option
from loadtest.commands.options import Setup, study_options, warmup_option
from loadtest.commands.output import Output, StudyResult
from loadtest.commands.workload_options import workload_options
from loadtest.studies.findings import Diagnosed, Findings, context_of
from loadtest.studies.measure import measure
from loadtest.studies.offloading import offloading_notes
from loadtest.studies.results import Study
from loadtest.workload.spec import WorkloadSpec


@click.command()
@study_options
@policy_option
@workload_options
@warmup_option
def command(setup: Setup, spec: WorkloadSpec, warmup_s: float | None) -> StudyResult:
    """Send a workload to a target and measure goodput.

    \b
    weir bench --url http://localhost:8000 --workload chat --rate 5 --slo ttft=1s,tpot=50ms
    weir bench --sim llama-8b-h100:4 --trace trace.csv --speed 10 --slo ttft=1s,tpot=50ms
    weir bench --sim llama-8b-h100 --workload agent --agents 12 --duration 1h
    """
    subject, output = setup.subject(), Output(setup, "bench")
    label = None if setup.from_python else spec.label
    run = measure(subject, spec.build(setup.seed), setup.seed, warmup_s or 0.0, label, watch=output.follow())
    run.require_records()
    output.add(run.records)
    study = Study(**asdict(run.result), **context_of(subject, spec.description, [run], run.interrupted))
    study.notes += offloading_notes(run)
    findings = Findings(study, {subject.name: run.detail()}, diagnosed=Diagnosed(run, spec))
    return output.finish(findings, [subject], [spec])
