import threading
import time
from contextlib import contextmanager
from itertools import cycle

import httpx
import pytest

from tests.scripted import ScriptedReplica, answer

CHAT = {"model": "m", "stream": True, "messages": [{"role": "user", "content": "hi"}]}


@pytest.fixture
def uneven_fleet():
    """Flags for two replicas, of which one is too slow for the SLO. A policy that sees load avoids it."""
    with ScriptedReplica() as quick, ScriptedReplica() as slow:
        slow.default = lambda turn: (time.sleep(0.6), answer(turn))
        yield ["--backend", quick.url, "--backend", slow.url, "--slo", "ttft=500ms"]


@pytest.fixture
def traffic():
    """`with traffic(gateway, ...) as answers`: steady requests, and each one's status and whether it was whole."""

    @contextmanager
    def send_to(*gateways):
        answers, stop, senders = [], threading.Event(), []

        def send(url):
            try:
                response = client.post(f"{url}/v1/chat/completions", json=CHAT)
                answers.append((response.status_code, response.text.endswith("[DONE]\n\n")))
            except httpx.HTTPError as error:
                answers.append((error, False))

        def arrive():
            for gateway in cycle(gateways):
                if stop.wait(0.025):
                    return
                senders.append(threading.Thread(target=send, args=(gateway.url,)))
                senders[-1].start()

        limits = httpx.Limits(max_keepalive_connections=0)
        with httpx.Client(timeout=60, limits=limits, trust_env=False) as client:
            arrivals = threading.Thread(target=arrive)
            arrivals.start()
            try:
                yield answers
            finally:
                stop.set()
                arrivals.join()
                for sender in senders:
                    sender.join()

    return send_to
