"""A scaler in the full twin: every request, at its own time, with replicas that start cold and leave by draining."""

from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from gateway.core.record import Record
from loadtest.studies.autoscale.hpa import SYNC_S, Cluster, Hpa, Scaler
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


def confirm(traffic: Traffic, twin: Twin, cluster: Cluster, scaler: Scaler, part: range, replicas: int) -> Confirmed:
    """`replicas` are ready when the part begins."""
    lead_s = min(LEAD_IN, part.start) * SYNC_S
    origin = part.start * SYNC_S - lead_s
    requests = [replace(r, arrival_s=r.arrival_s - origin) for r in traffic.between(origin, part.stop * SYNC_S)]
    hpa = Hpa([scaler], cluster, replicas)
    workload = Workload(requests, part.stop * SYNC_S - origin, retries=twin.retries)
    simulation = twin.start(workload, int(hpa.ready[0]))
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
    records = [record for record in twin.run(simulation) if record.arrival_s >= lead_s]
    while len(sizes) < len(part):  # the last request ended early, and the fleet is still paid for
        simulation.clock.advance()
    for record in records:
        record.arrival_s -= lead_s
    judged = judge(records, twin.settings)
    times, met = np.array([(record.arrival_s, miss is None) for record, miss in judged]).reshape(-1, 2).T
    ready, paid = np.array(sizes[: len(part)], dtype=float).T
    course = Course(part.start, by_period(times, None, len(part)), by_period(times, met, len(part)), ready, paid)
    return Confirmed(course, records)
