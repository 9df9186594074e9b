"""Chat traffic, and runs of it in the twin."""

from random import Random

from gateway.core.settings import Settings
from gateway.core.slo import Slo
from loadtest.studies.summary import summarize
from loadtest.twin.conditions import Conditions
from loadtest.twin.fleet import parse_fleet
from loadtest.twin.simulation import Simulation
from loadtest.workload.model import Arrival, Workload

CHAT = Slo(ttft=1.0, tpot=0.05)


def traffic(rate, seconds=30, seed=0, answer=4.8, **fields):
    draw, requests, now = Random(seed), [], 0.0
    while (now := now + draw.expovariate(rate)) < seconds:
        lengths = min(draw.lognormvariate(6.8, 0.8), 8000), min(draw.lognormvariate(answer, 0.7), 1000)
        requests.append(Arrival(now, *(int(length) + 1 for length in lengths), **fields))
    return Workload(requests, seconds)


def together(*workloads):
    requests = sorted((r for workload in workloads for r in workload.requests), key=lambda r: r.arrival_s)
    return Workload(requests, workloads[0].duration_s)


def simulation(workload, replicas="llama-8b-h100", conditions=None, **settings):
    specs = parse_fleet([replicas]) if isinstance(replicas, str) else replicas
    return Simulation(workload, specs, Settings(**{"slo": CHAT, **settings}), 0, conditions or Conditions())


def run(workload, *args, **settings):
    return simulation(workload, *args, **settings).run()


def attainment(records, slo=CHAT):
    return summarize(records, slo, 1.0).attainment


def served(records):
    return {record.outcome for record in records} == {"ok"}
