"""What refused callers are told, and what the official SDKs make of it."""

from time import monotonic

import anthropic
import openai
import pytest

from gateway.core.jitter import jittered
from gateway.core.request import Refusal
from gateway.proxy.answers import error
from tests.proxy.rig import CHAT, HELLO
from tests.scripted import status


def ask_openai(rig, text):
    http = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{rig.url}/v1", api_key="key", http_client=http) as client:
        client.chat.completions.create(model="m", messages=[{"role": "user", "content": text}])


def ask_anthropic(rig, text):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=rig.url, api_key="key", http_client=http) as client:
        client.messages.create(model="m", max_tokens=5, messages=[{"role": "user", "content": text}])


SDKS = pytest.mark.parametrize("ask", [ask_openai, ask_anthropic])


@SDKS
def test_a_refused_request_comes_back_no_sooner_than_told(start, ask):
    rig, seen = start(), []
    arrive, dispatcher = rig.gateway.dispatcher.arrive, rig.gateway.dispatcher

    def refuse_the_first(request, now, pinned):
        seen.append((monotonic(), request.retries))
        if request.retries:
            return arrive(request, now, pinned)
        request.placement.refusal = Refusal("queue_full", "Later.", 0.7)  # the SDKs' own wait is at most 0.5 s
        return [request]

    dispatcher.arrive = refuse_the_first
    ask(rig, "hello")
    assert [retries for _, retries in seen] == [0, 1] and seen[1][0] - seen[0][0] >= 0.7
    assert [(rig.record(n).outcome, rig.record(n).client_attempts) for n in (1, 2)] == [("refused", 1), ("ok", 2)]


@SDKS
def test_a_rate_limited_request_finds_room_when_it_comes_back(start, ask):
    rig = start(tenants={"a": {"api_keys": ["key"], "requests_per_minute": 60}})
    access, admit = rig.gateway.proxy.access, rig.gateway.proxy.access.admit

    def spend_all_first(tenant, *more):
        access.admit = admit
        for _ in range(60):
            admit(tenant, *more)
        return admit(tenant, *more)

    access.admit = spend_all_first
    ask(rig, "hello")
    assert [rig.record(n).reason for n in (1, 2)] == ["request_rate_limit", None]


@SDKS
@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"tenants": {"a": {"api_keys": ["key"], "tokens_per_minute": 100}}}, "do not retry"),
        ({"limits": {"max_held_bytes": 1000}}, "retry cannot help"),
        ({"limits": {"max_attempts": 1}}, "scripted 501"),
    ],
)
def test_a_hopeless_request_is_sent_once(start, ask, settings, says):
    rig = start(status(501), **settings)
    with pytest.raises((openai.APIStatusError, anthropic.APIStatusError), match=says) as raised:
        ask(rig, "word " * 1000)
    response = raised.value.response
    assert (response.headers["x-should-retry"], response.headers.get("retry-after")) == ("false", None)
    assert response.request.headers["x-stainless-retry-count"] == "0" and rig.record().client_attempts == 1


@pytest.mark.parametrize(("wait", "seconds", "millis"), [(0.0, 1, 1), (0.25, 1, 250), (2.0001, 3, 2001)])
def test_waits_are_rounded_up(wait, seconds, millis):
    _, headers, _ = error(None, Refusal("why", "", wait), b"", jitter=False)
    assert b"retry-after: %d\r\nretry-after-ms: %d\r\n" % (seconds, millis) in headers


@pytest.mark.parametrize(("wait", "most"), [(0.1, 1.1), (10, 15), (55, 60), (60, 60), (100, 120)])
def test_jitter_only_adds_and_stays_within_what_the_sdks_obey(wait, most):
    waits = [jittered(wait) for _ in range(300)]
    assert wait <= min(waits) <= max(waits) <= most and max(waits) - min(waits) >= (most - wait) / 2


def test_the_count_of_retries_is_bounded_and_junk_is_none(start):
    rig, counts = start(), {"2": 3, "1000": 100, "9" * 5000: 1, "-1": 1, "1.5": 1, "": 1}
    for number, (offered, attempts) in enumerate(counts.items(), 1):
        rig.http.post(CHAT, json=HELLO, headers={"x-stainless-retry-count": offered})
        assert rig.record(number).client_attempts == attempts
