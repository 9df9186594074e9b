"""A scaler in the full twin: every request, at its own time, with replicas that start cold and leave by draining."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from gateway.core.record import Record
from loadtest.studies.autoscale.findings import Scaler
from loadtest.studies.autoscale.hpa import SYNC_S, Cluster, Hpa
from loadtest.studies.autoscale.rates import Course
from loadtest.studies.autoscale.signals import SIGNALS
from loadtest.studies.autoscale.traffic import Traffic, by_period
from loadtest.studies.autoscale.trials import Twin
from loadtest.studies.summary import judge
from loadtest.workload.model import Workload

LEAD_IN = 4  # periods that fill the fleet and teach the dispatcher, before anything counts or scales


@dataclass(frozen=True)
class Confirmed:
    course: Course
    records: list[Record]  # with times from the start of the course
    policy_errors: int


class ScalerTrial(NamedTuple):
    scaler: Scaler
    part: range
    least: float = 0.0  # the attainment that it is of no use below


def lead_in(part: range) -> range:
    return range(max(part.start - LEAD_IN, 0), part.start)


def workload_of(traffic: Traffic, part: range, retries: int) -> Workload:
    origin, end = lead_in(part).start * SYNC_S, part.stop * SYNC_S
    requests = [replace(request, arrival_s=request.arrival_s - origin) for request in traffic.between(origin, end)]
    return Workload(requests, end - origin, retries=retries)


def confirm(twin: Twin, cluster: Cluster, job: tuple[ScalerTrial, Workload, int]) -> Confirmed | None:
    """That many replicas are ready when the part begins. None as soon as it is sure to attain too little."""
    (scaler, part, least), workload, replicas = job
    hpa, lead_s = Hpa([scaler], cluster, replicas), len(lead_in(part)) * SYNC_S
    counted = sum(request.arrival_s >= lead_s for request in workload.requests)
    give_up = 1 - least * counted / len(workload.requests) + 1e-9 if least and counted else None
    simulation = twin.start(workload, int(hpa.ready[0]), give_up)
    serving = list(simulation.replicas.values())
    sizes: list[tuple[int, int]] = []

    def sync(now: float) -> None:
        if now < lead_s:
            return
        if sizes:
            hpa.sync(np.array([SIGNALS[scaler.signal].read(simulation)]))
        while len(serving) < hpa.ready[0]:
            serving.append(simulation.join(twin.replica))
        while len(serving) > hpa.ready[0]:
            simulation.drain(serving.pop())
        draining = sum(replica.draining and replica.left is None for replica in simulation.replicas.values())
        sizes.append((len(serving), int(hpa.pods[0]) + draining))

    simulation.every(SYNC_S, sync)
    records = [record for record in simulation.run() if record.arrival_s >= lead_s]
    if simulation.gave_up:
        return None
    while len(sizes) < len(part):  # the last request ended early, and the fleet is still paid for
        simulation.clock.advance()
    for record in records:
        record.arrival_s -= lead_s
    judged = judge(records, twin.settings)
    times, met = np.array([(record.arrival_s, miss is None) for record, miss in judged]).reshape(-1, 2).T
    ready, paid = np.array(sizes[: len(part)], dtype=float).T
    course = Course(part.start, by_period(times, None, len(part)), by_period(times, met, len(part)), ready, paid)
    return Confirmed(course, records, simulation.policy_errors)
