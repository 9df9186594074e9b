import time
from email.utils import formatdate

import pytest

from loadtest.live.advice import RetryAdvice
from loadtest.workload.model import Arrival, Workload
from tests.live.stranger import Reply, Stranger


def refuse(status, **headers):
    return lambda reply: reply.json({"error": {"message": "no"}}, status, **{"retry_after_ms": "50", **headers})


def cut_stream(reply):
    reply.begin()
    reply.tokens(1)
    reply.cut()


CASES = {
    "refused, then served": ([refuse(429), refuse(500), Reply.answer], "ok"),
    "refused each time": ([refuse(503)] * 3, "refused"),
    "told not to": ([refuse(503, x_should_retry="false")], "refused"),
    "told to": ([refuse(400, x_should_retry="true"), Reply.answer], "ok"),
    "told to wait too long": ([refuse(429, retry_after_ms="121000")], "refused"),
    "invalid": ([refuse(400)], "invalid"),
    "closed without an answer": ([Reply.cut, Reply.answer], "ok"),
    "a stream that has begun": ([cut_stream], "failed"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_request_has_one_record_timed_from_its_first_attempt(send, case):
    (steps, outcome), counts = CASES[case], []

    def script(reply):
        counts.append(int(reply.headers["x-stainless-retry-count"]))
        steps[len(counts) - 1](reply)

    with Stranger(script=script) as server:
        [record] = send(server, Workload([Arrival(0.0, 20, 5)], 1.0, retries=2)).records
    assert (record.outcome, record.client_attempts, counts) == (outcome, len(steps), list(range(len(steps))))
    assert (record.ttft_ms or record.total_ms) >= 45 * (len(steps) - 1)
    assert len(set(server.prompts)) == 1


def test_advice_is_read_in_milliseconds_then_seconds_then_as_a_date():
    def wait(headers):
        return RetryAdvice.read(headers).retry_after

    assert wait({b"retry-after-ms": b"250", b"retry-after": b"3"}) == 0.25
    assert wait({b"retry-after-ms": b"soon", b"retry-after": b"3"}) == 3
    assert 50 < wait({b"retry-after": formatdate(time.time() + 60, usegmt=True).encode()}) <= 60
    assert wait({b"retry-after": b"\xff"}) is wait({}) is None


def test_an_end_token_forces_a_length_under_a_cap_that_does_not_show_it(send):
    with Stranger(script=lambda reply: reply.answer(reply.body["min_tokens"] + 1)) as server:
        [record] = send(server, max_tokens=4096, end_token=1000).records
    [body] = server.received
    assert (record.output_tokens, body["max_tokens"]) == (5, 4096)
    assert (body["stop_token_ids"], body["logit_bias"]) == ([1000], {"1000": 100})
    assert not {"ignore_eos", "sim_output_tokens"} & set(body)
