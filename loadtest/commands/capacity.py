"""`weir capacity`: the highest load that meets the SLO, and what it costs."""

from math import inf

import click

from gateway.core.errors import InputError
from gateway.options import Parsed, policy_option
from loadtest.commands.options import Setup, study_options, warmup_option
from loadtest.commands.output import Output, StudyResult
from loadtest.commands.values import SHARE, number, parse_number
from loadtest.commands.workload_options import workloads_options
from loadtest.report.folder import SWEEP
from loadtest.studies.capacity import Needs, find_capacity
from loadtest.studies.goal import Goal
from loadtest.studies.measure import Subject
from loadtest.studies.sweep import Method
from loadtest.workload.spec import WorkloadSpec


def _price(text: str) -> float:
    return parse_number(text.strip().removeprefix("$"))


def _api_prices(text: str) -> tuple[float, float]:
    prompt, comma, output = text.partition(",")
    return _price(prompt), _price(output if comma else prompt)


@click.command()
@study_options
@policy_option
@workloads_options
@click.option(
    "--attainment", type=SHARE, help="The share of requests that must be good.  [default: --min-attainment, else 90%]"
)
@click.option(
    "--percentile",
    type=Parsed("p", lambda text: parse_number(text.lower().removeprefix("p"), 1, 100)),
    help="Hold this percentile to each limit instead, and sweep concurrency unless --rate or --speed is given.",
)
@click.option("--max-load", type=number("load"), help="Never go above this rate, speed or number of clients.")
@click.option("--repeats", type=click.IntRange(1, 100), default=3, show_default=True, metavar="N", help="At each load.")
@warmup_option
@click.option("--gpus", type=number("n"), help="In the whole target.  [default: the profiles', or one a URL]")
@click.option("--demand", type=number("rps"), help="Count the replicas needed for this rate, or this many agents.")
@click.option("--gpu-hour-price", type=Parsed("price", _price), help="Adds the cost of a million good tokens.")
@click.option(
    "--api-price",
    type=Parsed("in,out", _api_prices),
    help="A hosted API's price for a million prompt and output tokens. Adds the break-even volume.",
)
def command(
    setup: Setup,
    specs: list[WorkloadSpec],
    attainment: float | None,
    percentile: float | None,
    max_load: float | None,
    repeats: int,
    warmup_s: float | None,
    gpus: float | None,
    demand: float | None,
    gpu_hour_price: float | None,
    api_price: tuple[float, float] | None,
) -> StudyResult:
    """Find the highest load that meets the SLO, in at most 10 load points.

    --rate, --speed, --concurrency or --agents chooses what is varied and where the search starts.

    \b
    weir capacity --sim llama-8b-h100 --workload chat,long --slo ttft=1s,tpot=50ms --gpu-hour-price 2.50
    weir capacity --url http://localhost:8000 --workload chat-s --slo ttft=5s --percentile 99
    weir capacity --sim llama-8b-h100 --workload agent --slo ttft=10s,tpot=50ms
    """
    if api_price and not gpu_hour_price:
        raise InputError("--api-price is compared with your own cost; give --gpu-hour-price too")
    subject = setup.subject(gpus or setup.target.gpus)
    goal = goal_of(setup, subject, specs[0], attainment, percentile)
    output = Output(setup, "capacity", rows=SWEEP)
    method = Method(goal, repeats, warmup_s, max_load or inf, setup.seed, setup.from_python, output.follow)
    specs = list({spec.label: spec for spec in specs}.values())
    findings, run = find_capacity(subject, specs, method, Needs(demand, gpu_hour_price, api_price), output.keep)
    if setup.target.live and not gpus:
        findings.study.notes.append("Each URL counts as one replica with one GPU; give --gpus if that is wrong.")
    output.add(run.records)
    return output.finish(findings, [subject], specs)


def goal_of(
    setup: Setup, subject: Subject, spec: WorkloadSpec, attainment: float | None, percentile: float | None
) -> Goal:
    agents = spec.by_agents
    if not subject.has_slo:
        raise InputError(f"capacity is the highest load within an SLO; {subject.slo_hint}")
    if attainment is None:
        return Goal(setup.min_attainment or Goal.attainment, percentile, setup.min_token_attainment, agents)
    if percentile or not attainment:
        raise InputError("give either --percentile or an --attainment above zero")
    return Goal(attainment, token_attainment=setup.min_token_attainment, agents=agents)
