"""Requests and status look-ups for tests of a running gateway."""

import threading
import time
from collections import Counter

import httpx

from tests.processes import PATIENCE, wait_for
from tests.scripted import DONE, FINISH, ROLE, stream, token, usage_chunk

TAKE_TURNS = ("--policy", "round-robin")
ADMIN = {"authorization": "Bearer admin-secret"}


def chat(gateway, model="m", key=None, **fields):
    headers = {"authorization": f"Bearer {key}"} if key else {}
    body = {"model": model, "messages": [{"role": "user", "content": "a private question"}], **fields}
    return gateway.http.post("/v1/chat/completions", json=body, headers=headers)


def served_by(gateway, count=6, **fields):
    """The replicas that answer `count` requests, none of which may fail."""
    return {chat(gateway, **fields).raise_for_status().headers["x-weir-replica"] for _ in range(count)}


def status(gateway):
    return gateway.http.get("/admin/status", headers=ADMIN).raise_for_status().json()


def replicas(gateway):
    return {row["name"]: row for row in status(gateway)["replicas"]}


def reaches(gateway, replica, state):
    gateway.wait_for(lambda: replicas(gateway).get(replica.url, {}).get("state") == state, what=f"state {state}")


def load_page(running=0, waiting=0, engine=0):
    gauges = {"running": running, "waiting": waiting}
    return "".join(f'vllm:num_requests_{name}{{engine="{engine}"}} {n}\n' for name, n in gauges.items()).encode()


def answer_after(pause):
    """A stream that calls `pause` between its two tokens."""
    return stream(ROLE, token("one"), pause, token(" two"), FINISH, usage_chunk(), DONE)


SLOW_ANSWER = answer_after(lambda: time.sleep(0.05))


def is_whole(response):
    return response.status_code == 200 and b'" two"' in response.content and response.content.endswith(DONE)


class Unanswered(threading.Event):
    """A page that hangs until it is set."""

    def __iter__(self):
        self.wait()
        return iter((404, b""))


class Traffic:
    """Keeps streams open through the gateways. On leaving, asserts that every one was answered in whole."""

    def __init__(self, *gateways, key=None, streams=8):
        self.served = Counter()  # by replica
        self.failures = []
        self._stop = threading.Event()
        self._lock = threading.Lock()
        self._threads = [
            threading.Thread(target=self._send, args=(gateways[n % len(gateways)], key)) for n in range(streams)
        ]

    def _send(self, gateway, key):
        while not self._stop.is_set() and not self.failures:
            try:
                response = chat(gateway, key=key, stream=True)
            except httpx.HTTPError as error:
                self.failures.append(repr(error))
                continue
            if is_whole(response):
                with self._lock:
                    self.served[response.headers["x-weir-replica"]] += 1
            else:
                self.failures.append(response.text)

    def go_on(self, requests=40):
        """Wait for this many more answers, and return the replicas that gave them."""
        with self._lock:
            before = self.served.copy()
        wait_for(lambda: self.failures or self._since(before).total() >= requests, what="answers")
        assert self.failures == []
        return set(self._since(before))

    def _since(self, before):
        with self._lock:
            return self.served - before

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *error):
        self._stop.set()
        for thread in self._threads:
            thread.join(PATIENCE)
        print(f"{self.served.total()} requests answered, {len(self.failures)} failed")
        assert self.failures == []
