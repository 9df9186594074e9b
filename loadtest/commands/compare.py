"""`weir compare`: one workload under several policies or deployments."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import click

from gateway.core.errors import InputError
from gateway.options import POLICY, Parsed
from loadtest.commands.options import Setup, study_options, warmup_option
from loadtest.commands.output import Output, StudyResult
from loadtest.commands.values import parse_number, parse_url
from loadtest.commands.workload_options import workload_options
from loadtest.studies.compare import Compare
from loadtest.studies.measure import Subject
from loadtest.workload.spec import WorkloadSpec

DEFAULT_POLICIES = ("round-robin", "slack")
EXAMPLE = "tp2,gpus=2,backend=http://host:8000"


@dataclass(frozen=True)
class Deployment:
    name: str
    gpus: float | None
    urls: tuple[str, ...]
    backends: tuple[str, ...]
    sims: tuple[str, ...]
    model: str | None

    @classmethod
    def parse(cls, text: str) -> "Deployment":
        name, *pairs = map(str.strip, text.split(","))
        given: dict[str, list[str]] = {key: [] for key in ("gpus", "url", "backend", "sim", "model")}
        for key, _, value in (pair.partition("=") for pair in pairs):
            if key not in given or not value:
                raise InputError(f"after its name come {', '.join(given)}, each as KEY=VALUE, as in {EXAMPLE}")
            given[key].append(value)
        if not name or "=" in name or sum(bool(given[key]) for key in ("url", "backend", "sim")) != 1:
            raise InputError(f"write a name, then one kind of target (url, backend or sim), as in {EXAMPLE}")
        if given["url"] and not given["gpus"]:
            raise InputError(f"say how many GPUs are behind the URL of {name}, as in {EXAMPLE}")
        return cls(
            name=name,
            gpus=parse_number(given["gpus"][-1], 0.01) if given["gpus"] else None,
            urls=tuple(map(parse_url, given["url"])),
            backends=tuple(map(parse_url, given["backend"])),
            sims=tuple(given["sim"]),
            model=given["model"][-1] if given["model"] else None,
        )

    def subjects(self, setup: Setup, policies: Sequence[str]) -> list[Subject]:
        """A URL is measured as it is, so a policy or a cap is for the other deployments only."""
        flags = tuple(flag for flag in setup.flags if flag[0] == "slo" or not self.urls)
        model = self.model or setup.model
        own = replace(setup, urls=self.urls, backends=self.backends, sims=self.sims, model=model, flags=flags)
        subject = replace(own.subject(self.gpus or own.target.gpus), name=self.name)
        if self.urls or not policies:
            return [subject]
        several = len(policies) > 1
        return [_under(subject, policy, self.name + f"/{policy}" * several) for policy in policies]


@click.command()
@study_options
@click.option("--policy", "policies", type=POLICY, multiple=True, help="Repeat it.  [default: round-robin and slack]")
@click.option(
    "--deployment",
    "deployments",
    type=Parsed("NAME,KEY=VALUE,...", Deployment.parse),
    multiple=True,
    help=f"A named target with its GPU count, such as {EXAMPLE}. Other keys: url, sim, model.",
)
@workload_options
@click.option(
    "--repeats",
    type=click.IntRange(1, 1000),
    metavar="N",
    help="[default: 3, then more until the answer is settled: up to 6 live, 24 in the twin]",
)
@warmup_option
def command(
    setup: Setup,
    spec: WorkloadSpec,
    policies: Sequence[str],
    deployments: Sequence[Deployment],
    repeats: int | None,
    warmup_s: float | None,
) -> StudyResult:
    """Run one workload under several policies or deployments, and say which is better.

    Each run has a cold cache and follows a warm-up, by default a fifth of its length and at most 30 s.

    \b
    weir compare --sim llama-8b-h100:2 --workload chat-1k --rate 40 --slo ttft=1s,tpot=50ms \\
        --policy round-robin --policy slack
    """
    subjects = _numbered(_subjects(setup, policies, deployments))
    if len(subjects) < 2:
        raise InputError("a comparison needs two arms; repeat --policy or --deployment")
    output = Output(setup, "compare")
    study = Compare(subjects, spec, repeats, warmup_s, setup.seed, output.keep, setup.from_python, output.follow)
    return output.finish(study.run(spec.description), subjects, [spec])


def _subjects(setup: Setup, policies: Sequence[str], deployments: Sequence[Deployment]) -> list[Subject]:
    if deployments:
        if setup.urls or setup.backends or setup.sims:
            raise InputError("each --deployment has its own target; leave out --url, --backend and --sim")
        return [subject for deployment in deployments for subject in deployment.subjects(setup, policies)]
    if setup.urls:
        raise InputError(
            "weir cannot set the policy behind a --url; give its replicas with --backend,"
            " or compare URLs with --deployment NAME,gpus=N,url=URL"
        )
    return [_under(setup.subject(), policy, policy) for policy in policies or DEFAULT_POLICIES]


def _under(subject: Subject, policy: str, name: str) -> Subject:
    return replace(subject, name=name, settings=replace(subject.settings, policy=policy))


def _numbered(subjects: Sequence[Subject]) -> list[Subject]:
    """A policy against itself is a fair check of the method, so a name may come twice."""
    seen: Counter[str] = Counter()
    named = []
    for subject in subjects:
        seen[subject.name] += 1
        named.append(replace(subject, name=subject.name + f" #{seen[subject.name]}" * (seen[subject.name] > 1)))
    return named
