import http.client
import json
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.kubelet import Kubelet
from tests.processes import wait_for

pytestmark = pytest.mark.cluster
ANSWER_TOKENS = (8, 8, 40, 40, 200, 200, 2000, 2000)  # a caller for each; the longest outlast a gateway's preStop


def call(node, tokens, stop):
    """One caller, which keeps its connection for as long as it may, and never retries. Counts what it got."""
    body = {"model": "Qwen/Qwen3-8B", "prompt": "hello", "max_tokens": tokens, "ignore_eos": True, "stream": True}
    got, connection = Counter(), None
    while not stop.wait(0.1):
        try:
            connection = connection or http.client.HTTPConnection(random.choice(node.endpoints("w-gateway")), 8080, 60)
            connection.request("POST", "/v1/completions", json.dumps(body), {"content-type": "application/json"})
            response = connection.getresponse()
            text = response.read().decode()
            whole = '"finish_reason":"length"' in text and text.endswith("data: [DONE]\n\n") and '"error"' not in text
            got[(connection.host, response.getheader("x-weir-replica")) if whole else text[-200:]] += 1
            connection = None if response.will_close else connection
        except (OSError, IndexError, http.client.HTTPException) as error:
            got[repr(error)] += 1
            connection = None
    return got


def test_a_rolling_change_of_the_gateways_and_a_single_replica_loses_no_request(cluster, tmp_path):
    def release(version):
        change = {"podAnnotations": {"version": version}}
        cluster.release("rolling", gateway=change, vllm=change | {"replicas": 1})

    def until(condition):
        wait_for(lambda: node.check() or stop.wait(0.5) or condition(), timeout=200)

    stop = threading.Event()
    release("1")
    with Kubelet(cluster, "rolling", tmp_path) as node, ThreadPoolExecutor(len(ANSWER_TOKENS)) as threads:
        until(lambda: len(node.endpoints("w-gateway")) == 2)
        callers = [threads.submit(call, node, tokens, stop) for tokens in ANSWER_TOKENS]
        try:
            release("2")
            until(lambda: len(node.exits) == 3)
        finally:
            stop.set()
        got = sum((caller.result() for caller in callers), Counter())
    print(f"{got.total()} requests: {got}")
    assert [outcome for outcome in got if isinstance(outcome, str)] == []
    gateways, replicas = map(set, zip(*got, strict=True))
    assert len(gateways) >= 2 and len(replicas) == 2 and got.total() > 300
    assert node.fewest("w-vllm") == 1  # the stand-in loads so fast that the old pod's preStop would hide a gap
    assert list(node.exits.values()) == [0, 0, 0]
