import json
from contextlib import ExitStack

import pytest

from tests.processes import gateway
from tests.vllm.servers import KEY, servers


@pytest.fixture(scope="session")
def pair():
    """Two scripted servers, which tests leave as they found them."""
    with servers(2, "--enable-auto-tool-choice", "--tool-call-parser", "hermes") as started:
        yield started


@pytest.fixture
def serve(tmp_path):
    """Starts a gateway before these servers. Its `records(count)` waits for that many rows of its request log."""

    def start(backends, *flags, replicas=None):
        log = tmp_path / f"requests-{len(started)}.jsonl"
        urls = [server.url for server in backends]
        weir = stack.enter_context(gateway("--backend-api-key", KEY, "--request-log", log, *flags, backends=urls))
        weir.wait_for(lambda: weir.metric("weir_replica_up") == (replicas or len(urls)), what="every replica")

        def records(count):
            weir.wait_for(lambda: log.read_text().count("\n") >= count, what=f"{count} records")
            return [json.loads(line) for line in log.read_text().splitlines()]

        weir.records = records
        started.append(weir)
        return weir

    started = []
    with ExitStack() as stack:
        yield start
