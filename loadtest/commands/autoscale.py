"""`weir autoscale`: the signal, threshold, minimum and scale-down window that hold the SLO on the fewest GPU-hours."""

import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import click

from gateway.core.errors import InputError
from gateway.options import DURATION, Parsed, policy_option
from loadtest.commands.options import Setup, study_options
from loadtest.commands.output import INTERRUPTED, Output, exit_below_minimum
from loadtest.commands.values import SHARE, URL, number
from loadtest.commands.workload_options import workload_options
from loadtest.report import autoscale as report
from loadtest.report.folder import RESULTS, StoredRun
from loadtest.report.manifest import manifest
from loadtest.report.terminal import say
from loadtest.studies.autoscale.days import Days
from loadtest.studies.autoscale.hpa import Cluster
from loadtest.studies.autoscale.manifests import FILES, ScaleTarget, manifests, signal_query
from loadtest.studies.autoscale.signals import SIGNALS
from loadtest.studies.autoscale.study import MOST_REPLICAS, Brief, recommend
from loadtest.studies.autoscale.traffic import open_loop, recorded
from loadtest.studies.autoscale.trials import Twin
from loadtest.studies.findings import fallback_notes
from loadtest.studies.live import LiveTarget
from loadtest.studies.simulated import SimTarget
from loadtest.twin.fit.calibration import Calibration
from loadtest.twin.fit.procedure import fit
from loadtest.twin.fleet import ReplicaSpec
from loadtest.workload.spec import WorkloadSpec

PROFILE = "profile.json"
LONGEST_WAIT_S = 4 * 3600.0


def _label(text: str) -> tuple[str, str]:
    if model := re.fullmatch(r"model=([!-~]{1,256})", text):  # for Prometheus alone, so it may have a slash
        return "model", model[1]
    if not (parts := re.fullmatch(r"([A-Za-z][\w]{0,62})=([A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?)", text, re.ASCII)):
        raise InputError(f"{text!r} is not NAME=VALUE as both Prometheus and Kubernetes take it, such as fleet=weir")
    return parts[1], parts[2]


def _name(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,52}[a-z0-9])?", text):  # KEDA puts 9 more characters before it
        raise InputError(f"{text!r} is not a Deployment's name: up to 54 lower-case letters, digits, '-' and '.'")
    return text


AMOUNT, REPLICAS = number("number", 1e-3, 1e5), click.IntRange(1, MOST_REPLICAS)
option = partial(click.option, show_default=True)


@click.command()
@option("--cold-start", type=DURATION, help="From asking for a replica until it serves.  [default: the profile's]")
@option("--attainment", type=SHARE, help="The share of requests that must be good.  [default: 95%]")
@option("--day-peak", type=AMOUNT, metavar="RPS", help="Build two day-shaped days from the workload, with this peak.")
@option("--day-swing", type=AMOUNT, default="5", help="Their peak over their trough.")
@option("--signal", "signals", type=click.Choice(list(SIGNALS)), multiple=True, help="Search only these.")
@option("--min-replicas", type=REPLICAS, default=1, metavar="N", help="The lowest minimum to consider.")
@option("--max-replicas", type=REPLICAS, metavar="N", help="[default: half as many again as the peak needs]")
@option("--gpus-per-replica", type=AMOUNT, help="For GPU-hours.  [default: the profile's]")
@option("--scrape-delay", type=DURATION, default="15s", help="The age of a metric when the autoscaler reads it.")
@option("--confirm", type=DURATION, default="1h", help="The stretch to run in the full twin; 0 runs none.")
@option("--deployment", type=Parsed("name", _name), default=ScaleTarget.deployment, help="What the manifests scale.")
@option("--prometheus", type=URL, default=ScaleTarget.prometheus, help="Its address, for the manifests.")
@option("--label", "labels", type=Parsed("name=value", _label), multiple=True, help="Picks this fleet's series.")
@study_options
@policy_option
@workload_options
def command(
    setup: Setup,
    spec: WorkloadSpec,
    cold_start: float | None,
    attainment: float | None,
    day_peak: float | None,
    day_swing: float,
    signals: Sequence[str],
    min_replicas: int,
    max_replicas: int | None,
    gpus_per_replica: float | None,
    scrape_delay: float,
    confirm: float,
    deployment: str,
    prometheus: str,
    labels: Sequence[tuple[str, str]],
) -> None:
    """Calibrate an autoscaler on the first half of a workload, and report how it does on the second.

    The target is one kind of replica: a profile, or a live one, which is measured and fitted first.
    """
    output = Output(setup, "autoscale", files=(*RESULTS, *FILES, *([] if setup.sims else [PROFILE])))
    target = max(0.95, setup.min_attainment or 0.0) if attainment is None else attainment
    if not 0 < target < 1:
        raise InputError("--attainment must be above 0 and below 100%")
    if setup.min_token_attainment is not None:
        raise InputError("autoscale counts requests, not tokens; leave out --min-token-attainment")
    if min_replicas > (max_replicas or MOST_REPLICAS) or day_swing < 1:
        raise InputError("--min-replicas must not be above --max-replicas, nor --day-swing below 1")
    cluster = _cluster(setup, cold_start, scrape_delay)
    subject = setup.subject()
    workload = spec.build(setup.seed).within(setup.target.context_limit).classed(subject.tenant_classes)
    open_loop(workload)  # a closed loop is refused before a live replica is loaded
    replica, notes = _replica(setup, output)
    gpus_per_replica = gpus_per_replica or replica.profile.gpus
    settings = replace(setup.settings, slo=subject.slo, model_slos={})
    if day_peak:
        traffic = Days(workload, day_peak, day_swing, setup.seed).traffic(replica)
        described = f"Two days built from {spec.label} ({day_peak / day_swing:.3g} to {day_peak:g} requests/s)"
        described += spec.callers
    else:
        traffic, described = recorded(workload, replica), spec.description
    twin, searched = Twin(replica, settings, setup.seed, spec.retries), tuple(dict.fromkeys(signals or SIGNALS))
    brief = Brief(traffic, twin, cluster, target, searched, min_replicas, max_replicas, confirm)
    answer = recommend(brief, "Autoscaling")
    context = {"target": SimTarget([replica]).label.removeprefix("1 x "), "workload": described}
    counts = {"dropped": workload.dropped, "drawn": workload.drawn}
    found = report.summary(brief, answer, gpus_per_replica, notes=[*notes, *workload.notes], **context, **counts)
    found.policy_errors, found.interrupted = answer.policy_errors, answer.interrupted
    if answer.interrupted:
        found.notes.insert(0, "Stopped early: this is the best found by then, and the full twin has not confirmed it.")
    found.notes[:0] = fallback_notes(found)
    if estimated := setup.target.estimated:
        found.estimated = estimated
        found.notes.insert(0, estimated.caveat)
    placement = ScaleTarget(deployment, prometheus, dict(labels))
    found.query, found.failed_gates = signal_query(answer.scaler, placement), output.failed_gates(found)
    stored = StoredRun(found, report.details(answer, gpus_per_replica), manifest([subject], [spec], setup.seed))
    output.add(answer.confirmed.records if answer.confirmed else [])
    for name, text in manifests(answer.scaler, placement, f"From weir autoscale (simulated). {found.headline}").items():
        output.folder.write(name, text)
    output.write(stored, report.page(found, stored))
    say(f"Manifests: {', '.join(FILES)} in {output.folder.path}")
    if answer.interrupted:
        sys.exit(INTERRUPTED)
    if found.failed_gates:
        exit_below_minimum(found)


def _cluster(setup: Setup, cold_start: float | None, scrape_delay: float) -> Cluster:
    if not (subject := setup.subject()).has_slo:
        raise InputError(f"an autoscaler needs an SLO to hold; {subject.slo_hint}")
    if cold_start is None and isinstance(setup.target, SimTarget):
        cold_start = setup.target.fleet[0].profile.cold_start_s
    if cold_start is None:
        raise InputError("give --cold-start: the time from asking for a replica until it serves, such as 152s")
    if max(cold_start, scrape_delay) > LONGEST_WAIT_S:
        raise InputError("--cold-start and --scrape-delay may be at most 4h")
    return Cluster(cold_start, scrape_delay)


def _replica(setup: Setup, output: Output) -> tuple[ReplicaSpec, list[str]]:
    """What each replica is like, and what the user should know of that."""
    target = setup.target
    if isinstance(target, SimTarget):
        if len(set(target.fleet)) > 1:
            raise InputError("an autoscaler adds replicas of one kind; give one --sim")
        return target.fleet[0], ["The number in --sim is not used; see --max-replicas."] * (target.replicas > 1)
    assert isinstance(target, LiveTarget)
    server = target.server
    calibration = Calibration(replace(server, endpoint=replace(server.endpoint, urls=server.endpoint.urls[:1])))
    rows = calibration.run()
    result = fit(server.model, rows, calibration.limits(), label="Fitting")
    output.folder.write(PROFILE, result.profile.to_json().decode())
    if result.interrupted:
        sys.exit(INTERRUPTED)
    worst = max(result.misses, key=lambda miss: abs(miss.error))
    note = (
        f"{calibration.server.endpoint.urls[0]} was measured as one replica and fitted ({PROFILE}); "
        f"the largest error on held-out requests was {worst.error:+.0%} ({worst.label})."
    )
    return ReplicaSpec(result.profile), [note]
