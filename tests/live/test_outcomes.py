import time

import pytest

from loadtest.workload.model import Arrival, Workload
from tests.live.stranger import Stranger


def after_two_tokens(*steps):
    def script(reply):
        reply.begin()
        reply.tokens(2)
        for step in steps:
            step(reply)

    return script


def error_event(reply):
    reply.event({"error": {"message": "engine \x1b[2J died", "code": 500}})
    reply.event("[DONE]")


def end(reply):
    reply.chunk(b"")


def status(code, **error):
    return lambda reply: reply.json({"error": {"message": "no", **error}}, code)


ENDINGS = {
    "error event": (after_two_tokens(error_event, end), "failed", "error_event"),
    "cut connection": (after_two_tokens(lambda reply: reply.cut()), "failed", "stream_cut"),
    "clean end with no finish": (after_two_tokens(end), "failed", "stream_cut"),
    "silence midway": (after_two_tokens(lambda reply: reply.hang()), "failed", "timeout"),
    "no answer at all": (lambda reply: reply.hang(), "failed", "timeout"),
    "closed without an answer": (lambda reply: reply.cut(), "failed", "connection_lost"),
    "an error with status 200": (status(200), "failed", "error_event"),
    "500": (status(500), "failed", "http_500"),
    "429": (status(429), "refused", "http_429"),
    "weir's 503": (status(503, reason="queue_full"), "refused", "queue_full"),
    "400": (status(400), "invalid", "http_400"),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_an_answer_that_is_not_whole_keeps_the_lengths_that_were_asked(send, ending):
    script, outcome, reason = ENDINGS[ending]
    with Stranger(script=script) as server:
        result = send(server, timeout_s=1.0 if reason == "timeout" else 60)
    [record] = result.records
    assert (record.outcome, record.reason, record.input_tokens, record.output_tokens) == (outcome, reason, 20, 5)
    assert len(server.received) == 1
    assert "\x1b" not in "".join(result.health.warnings())


def test_a_role_chunk_and_a_comment_are_not_output(send):
    def script(reply):
        reply.begin()
        reply.role()
        reply.chunk(b": keep-alive\n\n")
        time.sleep(0.2)
        reply.tokens(5)
        time.sleep(0.2)
        reply.conclude(5)

    with Stranger(script=script) as server:
        [record] = send(server, api="chat").records
    assert 200 <= record.ttft_ms <= record.e2e_ms <= record.total_ms
    assert record.total_ms >= 400


def test_tokens_come_from_usage_and_only_without_it_from_events(send):
    def bundled(reply):
        reply.begin()
        reply.tokens(2)
        reply.conclude(5)

    with Stranger(script=bundled) as server:
        [counted] = send(server).records
    with Stranger(script=lambda reply: reply.answer(usage=False)) as server:
        [estimated] = send(server).records
    assert (counted.output_tokens, counted.estimated) == (5, False)
    assert (estimated.input_tokens, estimated.output_tokens, estimated.estimated) == (20, 5, True)


def test_every_token_of_many_trickling_streams_is_counted(send):
    def script(reply):
        reply.begin()
        for _ in range(30):
            reply.tokens(1)
            time.sleep(0.01)
        reply.conclude(30, usage=False)

    with Stranger(script=script) as server:
        records = send(server, [Arrival(0.0, 20, 30)] * 40).records
    assert [(record.outcome, record.output_tokens) for record in records] == [("ok", 30)] * 40


def test_an_answer_without_output_is_timed_to_its_finish_unless_its_length_was_forced(send):
    with Stranger(script=lambda reply: reply.answer(0)) as server:
        [record] = send(server, [Arrival(0.0, 20, 5, body={"prompt": "a"})]).records
    assert record.outcome == "ok"
    assert record.ttft_ms == record.e2e_ms > 0


def only_usage(tokens):
    def script(reply):
        if reply.body["stream"]:
            reply.begin()
            reply.conclude(tokens, usage=tokens is not None)
        else:
            reply.json({"choices": [{"text": "", "finish_reason": "stop"}], "usage": tokens and reply.usage(tokens)})

    return script


@pytest.mark.parametrize(("tokens", "stream"), [(0, True), (None, True), (128, True), (1, False), (None, False)])
def test_no_output_where_tokens_were_forced_is_a_failure(send, tokens, stream):
    with Stranger(script=only_usage(tokens)) as server:
        result = send(server, [Arrival(0.0, 20, 128, stream=stream)])
    [record] = result.records
    assert (record.outcome, record.reason, record.output_tokens) == ("failed", "no_output", 128)
    assert "128 tokens were asked" in "".join(result.health.warnings())


def test_tokens_without_text_are_served_but_their_tpot_is_doubted(send):
    def script(reply):
        reply.begin()
        for _ in range(16):
            reply.event({"choices": [{"text": ""}]})
        reply.conclude(16)

    with Stranger(script=script) as server:
        result = send(server, [Arrival(0.0, 20, 16)])
    assert (result.records[0].outcome, result.health.bunched_starts) == ("ok", 1)


def test_one_forced_token_may_have_no_text(send):
    with Stranger(script=only_usage(1), script_probes=True) as server:
        assert send(server, [Arrival(0.0, 20, 1)]).records[0].outcome == "ok"


@pytest.mark.parametrize(
    ("chunks", "warned"),
    [([[40], [1] * 24], True), ([[1] * 40, [1] * 24], True), ([[64]], True), ([[1], [3] * 21], False)],
    ids=["one long chunk", "a buffer of chunks", "the whole answer", "speculative decoding"],
)
def test_many_tokens_that_arrive_first_and_at_once_are_warned_of(send, chunks, warned):
    def script(reply):
        reply.begin()
        for sizes in chunks:
            reply.chunk(b"".join(b'data: {"choices": [{"text": "%b"}]}\n\n' % (b" a" * size) for size in sizes))
            time.sleep(0.2)
        reply.conclude(64)

    with Stranger(script=script) as server:
        health = send(server, [Arrival(0.0, 20, 64)]).health
    assert ("TPOT reads too low" in "".join(health.warnings())) == warned


def test_short_answers_are_reported(send):
    with Stranger(script=lambda reply: reply.answer(2)) as server:
        health = send(server).health
    assert (health.short_outputs, health.missing_tokens) == (1, 3)
    assert "ignore_eos" in "".join(health.warnings())


def test_a_response_that_is_not_streamed_has_no_ttft(send):
    with Stranger() as server:
        [record] = send(server, [Arrival(0.0, 20, 5, stream=False)]).records
    assert "stream_options" not in server.received[0]
    assert (record.outcome, record.stream, record.ttft_ms, record.output_tokens) == ("ok", False, None, 5)
    assert record.e2e_ms > 0


def test_the_gateways_headers_are_recorded(send):
    headers = {"x_weir_replica": "http://a:1", "x_weir_queue_ms": "12.5", "x_request_id": "r1"}
    with Stranger(script=lambda reply: reply.answer(**headers)) as server:
        [record] = send(server).records
    assert (record.replica, record.queue_ms, record.request_id) == ("http://a:1", 12.5, "r1")


def test_a_connection_that_stays_open_after_the_last_event_is_no_failure(send):
    with Stranger(script=after_two_tokens(lambda reply: reply.event("[DONE]"), lambda reply: reply.hang())) as server:
        assert send(server).records[0].outcome == "ok"


def test_a_server_that_closes_each_connection_without_saying_so_fails_nothing(send):
    def script(reply):
        reply.answer()
        reply.cut()

    with Stranger(script=script) as server:
        records = send(server, Workload([Arrival(0.0, 20, 2)] * 10, float("inf"), concurrency=1)).records
    assert [record.outcome for record in records] == ["ok"] * len(server.received) == ["ok"] * 10


def test_a_queued_request_waits_while_the_server_serves_others(send):
    def script(reply):
        if reply.body["max_tokens"] == 2:
            reply.server.released.wait()
            reply.answer()
            return
        reply.begin()
        for _ in range(60):
            reply.tokens(1)
            time.sleep(0.05)
        reply.server.released.set()
        reply.conclude(60)

    with Stranger(script=script) as server:
        records = send(server, [Arrival(0.0, 20, 2), Arrival(0.0, 20, 60)], timeout_s=2.0).records
    assert [record.outcome for record in records] == ["ok", "ok"]
