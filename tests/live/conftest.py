import pytest

from loadtest.live.endpoint import Endpoint
from loadtest.live.probe import probe
from loadtest.live.run import run_load
from loadtest.workload.model import Arrival, Workload


@pytest.fixture
def send():
    """Probe a server and run a workload, or a list of requests, against it."""

    def send(server, load=None, processes=1, **endpoint):
        load = load or [Arrival(0.0, 20, 5)]
        workload = load if isinstance(load, Workload) else Workload(load, 1.0)
        found = probe(Endpoint(**{"urls": (server.url,), **endpoint}))
        return run_load(workload.within(found.max_model_len), found, processes=processes)

    return send
