import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gateway.background import Background
from gateway.core.record import Record
from gateway.core.request import Request, Usage
from gateway.core.settings import Settings
from gateway.core.slo import Slo
from gateway.experiment.runner import Experiments
from gateway.live_settings import LiveSettings
from gateway.policies.loading import new_dispatcher
from gateway.telemetry.exposition import render
from gateway.telemetry.recorder import Telemetry


class Bench:
    """A dispatcher with one replica and its telemetry, without sockets."""

    def __init__(self):
        self.dispatcher = new_dispatcher(Settings(policy="round-robin", slo=Slo(ttft=1.0, tpot=0.05)))
        self.replica = self.dispatcher.add_replica("r", ["m"])
        background = Background()
        experiments = Experiments(self.dispatcher, LiveSettings(self.dispatcher), background)
        self.telemetry = Telemetry(self.dispatcher, experiments, background)

    def place(self, model="m", **fields):
        job = Request(arrived=time.monotonic(), model=model, prompt_tokens=100, **fields)
        self.dispatcher.arrive(job, job.arrived)
        return job

    def finish(self, job=None, **fields):
        job = job or self.place()
        self.dispatcher.end(job, time.monotonic(), Usage(100, 11))
        usual = {"model": job.model, "input_tokens": 100, "output_tokens": 11, "ttft_ms": 200.0, "e2e_ms": 400.0}
        self.telemetry.finish(Record(arrival_s=0.0, time=time.time(), **(usual | fields)), job)

    def page(self):
        return render(self.telemetry).decode()

    def metric(self, name, **labels):
        samples = (sample for family in text_string_to_metric_families(self.page()) for sample in family.samples)
        return sum(s.value for s in samples if s.name == f"weir_{name}" and labels.items() <= s.labels.items())


@pytest.fixture
def bench():
    return Bench()
