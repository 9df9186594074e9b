"""`weir tune`: from a model, its GPUs and a workload to the best deployment."""

import os
import sys
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from gateway.core.errors import InputError
from gateway.fleet.offloading import GIB
from gateway.options import DURATION, policy_option
from loadtest.commands import capacity, size
from loadtest.commands.options import Setup, study_options, warmup_option
from loadtest.commands.output import BELOW_MINIMUM, INTERRUPTED, Output
from loadtest.commands.values import number
from loadtest.commands.workload_options import workload_options
from loadtest.live.progress import Countdown
from loadtest.parallel import Workers
from loadtest.report import tune as report
from loadtest.report.folder import RESULTS, SWEEP, StoredRun
from loadtest.report.manifest import manifest
from loadtest.report.terminal import say
from loadtest.sizing.estimate import read_model
from loadtest.sizing.gpus import parse_gpu
from loadtest.sizing.launch import Flags
from loadtest.sizing.source import load_config
from loadtest.studies.capacity import Needs
from loadtest.studies.findings import EarlyEnd, fallback_notes
from loadtest.studies.goal import Goal
from loadtest.studies.measure import Measurement
from loadtest.studies.sweep import Method
from loadtest.studies.tune.confirm import Confirming
from loadtest.studies.tune.engines import Machine
from loadtest.studies.tune.files import FILES, SCRIPT, deployment_files, serve_command
from loadtest.studies.tune.findings import Tuning
from loadtest.studies.tune.hardware import ALLOWANCES, Hardware, Profiled, Sized
from loadtest.studies.tune.study import TuningBrief, TuningStudy
from loadtest.twin.conditions import Conditions
from loadtest.twin.fleet import MOST_REPLICAS, parse_fleet
from loadtest.workload.spec import WorkloadSpec

HOST_GIB = 128.0
CONFIRM_LOADS = 4
UNNAMED = "MODEL"
FROM_SIZE = (
    *("max_model_len", "gpu_memory_utilization", "kv_cache_memory_bytes", "quantization", "kv_cache_dtype"),
    *("enable_prefix_caching", "language_model_only", "trust_remote_code", "revision", "vllm_version"),
)
FROM_CAPACITY = ("attainment", "gpu_hour_price")
FOR_LIVE_TARGETS = (
    *("urls", "backends", "api_key", "extra_body", "api", "timeout_s", "max_tokens", "end_token", "max_model_len"),
    *("scrape", "processes", "speed_noise"),
)
HELP = {  # of the shared options that mean something else here
    "policy": "Fix the policy, for the baseline too.  [default: searched, from round-robin]",
    "model": "The model's name for `vllm serve`.  [default: CONFIG's, or the profile's]",
    "max_model_len": "Tokens, the same for every candidate.  [default: the model's limit]",
    "config": "A gateway's configuration, for its SLOs, limits and classes.",
    "min_attainment": "The same as --attainment.",
    "min_token_attainment": "The share of tokens that must be good too.",
}
FOR_CONFIRM = ("confirm_s", "confirm_loads", "vllm")


@click.command()
@click.argument("words", metavar="[CONFIG] [-- VLLM_FLAGS...]", nargs=-1)
@click.option("--gpu", help="With CONFIG: the kind, as for `weir size`.")
@click.option("--gpus", type=click.IntRange(1, MOST_REPLICAS), metavar="N", help="With CONFIG: how many.  [default: 1]")
@click.option("--allow", type=click.Choice(ALLOWANCES), multiple=True, help="Also try this, which changes answers.")
@click.option(
    "--host-memory",
    type=number("gib", 0, 8192),
    help=f"GiB a GPU that offloading may take.  [default: {HOST_GIB:g}; with --confirm, within half the host's]",
)
@click.option(
    "--demand", type=number("rps"), help="Find the fewest GPUs for this rate, or this many agents or clients."
)
@click.option("--percentile", type=number("p", 1, 100), help="Hold this percentile to each limit, not an attainment.")
@click.option("--repeats", type=click.IntRange(1, 100), default=1, metavar="N", help="At each load of the unseen half.")
@warmup_option
@click.option("--confirm", is_flag=True, help="Start the baseline and the winner on this machine, and measure them.")
@click.option("--confirm-duration", "confirm_s", type=DURATION, help="Of each load.  [default: 60s; for agents, 10m]")
@click.option("--confirm-loads", type=click.IntRange(1, 20), metavar="N", help=f"For each.  [default: {CONFIRM_LOADS}]")
@click.option("--vllm", metavar="PATH", help="The vllm command.  [default: on PATH, or beside weir]")
@study_options
@policy_option
@workload_options
def command(setup: Setup, spec: WorkloadSpec, words: tuple[str, ...], confirm: bool, **options: Any) -> None:
    """Search vLLM's flags, the fleet's shape and the policy for the most capacity, or the fewest GPUs, within the SLO.

    It searches in the twin on one half of the workload, and reports on the other. CONFIG is as for `weir size`.
    VLLM_FLAGS go to the engines of --confirm.

    \b
    weir tune --sim llama-8b-h100:2 --trace requests.log --slo ttft=1s,tpot=50ms
    weir tune meta-llama/Llama-3.1-70B --gpu h100 --gpus 8 --workload chat-s --slo ttft=2s,tpot=50ms
    """
    config = words[0] if words and not words[0].startswith("-") else None
    vllm_flags = words[config is not None :]
    if not confirm:
        _refuse(FOR_CONFIRM, "applies only with --confirm")
        if vllm_flags:
            raise InputError(f"{vllm_flags[0]!r} is not expected; vLLM's own flags go after `--`, with --confirm")
    if options["confirm_s"] == 0:
        raise InputError("--confirm-duration must be above zero")
    hardware = _hardware(setup, config, options)
    if confirm and hardware.model == UNNAMED:
        raise InputError("--confirm needs the model to serve; give --model with its folder or hub name")
    machine = Machine.checked(options["vllm"], vllm_flags, hardware.gpus) if confirm else None
    brief, output = _brief(setup, spec, hardware, confirm, options), Output(setup, "tune", SWEEP, (*RESULTS, *FILES))
    end = EarlyEnd()
    with Workers() as workers:
        with Countdown("Tuning") as countdown:
            study = TuningStudy(brief, workers, countdown)
            with end.catching(lambda: study.has_result):
                study.run()
        countdown.label = None
        found, runs = study.findings(interrupted=end.interrupted)
        stored = _store(output, study, found, runs)
        if machine and not end.interrupted and found.verdict != "none":
            output.write(stored, report.page(found, stored), quiet=True)  # so that no failure ahead can lose it
            say(found.headline, err=True)
            confirming = Confirming(study, options["confirm_s"], options["confirm_loads"] or CONFIRM_LOADS)
            with end.catching(lambda: True):
                confirming.run(machine, output.folder.path, partial(say, err=True), output.keep, output.follow)
            found.confirmation, found.interrupted = confirming.found, end.interrupted
            found.notes += ["The confirmation was cut short."] * end.interrupted + confirming.notes
            found.headline, found.notes = report.headline(found), list(dict.fromkeys(found.notes))
    output.write(stored, report.page(found, stored))
    if found.verdict != "none":
        say(f"To deploy: {', '.join(FILES)} in {output.folder.path}")
    if end.error:
        raise end.error
    if end.interrupted or found.falls_short:
        sys.exit(INTERRUPTED if end.interrupted else BELOW_MINIMUM)


command.params = [each for each in command.params if each.name not in FOR_LIVE_TARGETS]
command.params += [each for each in capacity.command.params if each.name in FROM_CAPACITY]
command.params += [copy(each) for each in size.command.params if each.name in FROM_SIZE]
for _option in command.params:
    if isinstance(_option, click.Option):
        _option.help = HELP.get(_option.name or "", _option.help)


def _refuse(names: Sequence[str], why: str) -> None:
    """An option that would have no effect."""
    context = click.get_current_context()
    for each in context.command.params:
        if each.name in names and context.get_parameter_source(each.name) == click.core.ParameterSource.COMMANDLINE:
            raise InputError(f"{each.opts[0]} {why}")


def _hardware(setup: Setup, config: str | None, options: dict[str, Any]) -> Hardware:
    if bool(config) == bool(setup.sims):
        raise InputError("give either --sim PROFILE[:REPLICAS], or a model's CONFIG with --gpu and --gpus")
    if setup.max_model_len == size.AUTO:
        raise InputError("give --max-model-len as a number, since every candidate must take the same requests")
    if not config:
        _refuse(
            ("gpu", "gpus", "allow", *FROM_SIZE[1:]), "needs a model's CONFIG; a profile is of one launch on one GPU"
        )
        fleet = [spec.with_flags(max_model_len=setup.max_model_len) for spec in parse_fleet(setup.sims)]
        return Profiled(fleet, setup.model)
    if not options["gpu"]:
        raise InputError("give the kind of GPU, such as --gpu h100 --gpus 8")
    gpu, flags = parse_gpu(options["gpu"]), {name: options[name] for name in FROM_SIZE[1:]}
    raw, name = load_config(config, flags["revision"] or "main")
    model = read_model(raw, flags["quantization"])
    if not (tokens := setup.max_model_len or model.shape.max_position_embeddings):
        raise InputError("the config has no max_position_embeddings; give --max-model-len")
    return Sized(setup.model or name, model, gpu, options["gpus"] or 1, Flags(tokens, **flags), options["allow"])


def _brief(setup: Setup, spec: WorkloadSpec, hardware: Hardware, confirm: bool, options: dict[str, Any]) -> TuningBrief:
    policy, host_gib = dict(setup.flags).get("policy"), options["host_memory"]
    if host_gib is None:
        here_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / GIB
        host_gib = min(HOST_GIB, here_gib / 2 / hardware.gpus) if confirm else HOST_GIB
    brief = TuningBrief(
        hardware=hardware,
        spec=spec,
        settings=replace(setup.settings, policy=policy or "round-robin"),
        method=Method(Goal(), options["repeats"], options["warmup_s"], seed=setup.seed, quiet=True),
        fixed_policy=policy is not None,
        host_gib=host_gib,
        needs=Needs(options["demand"], options["gpu_hour_price"]),
        conditions=Conditions(model=hardware.model, named_sessions=setup.name_sessions),
        tenant_classes=setup.tenant_classes,
    )
    goal = capacity.goal_of(setup, brief.subject(brief.defaults), spec, options["attainment"], options["percentile"])
    return replace(brief, method=replace(brief.method, goal=goal))


def _store(output: Output, study: TuningStudy, found: Tuning, runs: dict[str, Measurement]) -> StoredRun:
    brief, folder = study.brief, output.folder
    found.command = serve_command(found.model, found.best.vllm_args)
    found.headline = report.headline(found)
    found.notes += fallback_notes(found) + report.cautions(found)
    if found.model == UNNAMED or (os.sep in found.model and Path(found.model).is_dir()):
        found.notes.append(f"The files name the model {found.model}; for a cluster, give --model with its hub name.")
    details = {name: run.detail() for name, run in runs.items() if run.records}
    stored = StoredRun(
        found, details, manifest([run.subject for run in runs.values()], [brief.spec], brief.method.seed)
    )
    output.add(next(iter(runs.values())).records)
    if found.verdict != "none":
        for name, text in deployment_files(found.model, study.best, found.best.vllm_args, brief.settings).items():
            folder.write(name, text)
        (folder.path / SCRIPT).chmod(0o755)
    return stored
