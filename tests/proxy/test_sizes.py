"""Prompts' sizes, from the body to what `usage` teaches."""

from base64 import b64encode
from random import Random

import pytest

from gateway.core.request import Usage
from gateway.core.settings import Settings
from gateway.core.sizes import VOTES, Correction, text_parts
from gateway.policies.loading import new_dispatcher
from tests.proxy.rig import CHAT
from tests.proxy.test_parsers import call_for

ENGLISH = "The gateway holds a request until some replica has room for it, and then sends it on. " * 50
CHINESE = "网关会暂存请求直到某个副本有空位再把它发送出去。" * 60
CODE = "def f(x):\n    return {k: v[0] + 1 for k, v in x.items()}\n" * 70
BASE64 = b64encode(Random(0).randbytes(3000)).decode()
TOKENS = {ENGLISH: 950, CHINESE: 2600, CODE: 1700, BASE64: 3200}


def chat(content, **more):
    return {"model": "m", "messages": [{"role": "user", "content": content}]} | more


def images(count, size):
    return [{"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * size}}] * count


@pytest.fixture
def send():
    """`send(body, tokens that usage shows)` gives the estimate that was made before."""
    dispatcher = new_dispatcher(Settings(policy="round-robin"))
    dispatcher.add_replica("r", ["m", "other"], max_model_len=2048)

    def send(body, tokens=0, path=CHAT):
        request = call_for(body, path, dispatcher).request
        dispatcher.arrive(request, 0.0)
        dispatcher.end(request, 0.0, Usage(tokens, 1))
        return request.prompt_tokens

    return send


def test_kinds_of_text_are_told_apart():
    texts = [*TOKENS, "Шлюз" * 900, "द्वार" * 900]
    kinds = [[kind for kind, _ in text_parts(text.encode())] for text in texts]
    assert kinds == [["prose"], ["cjk"], ["code"], ["dense"], ["alphabet"], ["indic"]]


def test_each_kind_is_sensible_at_first_and_right_after_a_few(send):
    for text, tokens in TOKENS.items():
        assert tokens / 2 < send(chat(text)) < tokens * 1.5
    for text, tokens in list(TOKENS.items()) * 3:
        send(chat(text), tokens)
    assert [send(chat(text)) for text in TOKENS] == pytest.approx(list(TOKENS.values()), rel=0.01)
    assert send(chat(ENGLISH + CHINESE)) == pytest.approx(950 + 2600, rel=0.1)


def test_images_are_priced_by_usage_for_each_model_and_size(send):
    small, large, text = chat(images(64, 500)), chat(images(1, 400_000)), send(chat(ENGLISH))
    assert send(small) == pytest.approx(64 * 64, rel=0.01)
    for _ in range(3):
        send(small, 64 * 6 + 20)
        send(large, 3000)
    assert (send(small), send(large), send(chat(ENGLISH))) == (404, 3000, text)
    assert send(chat(images(32, 500))) == pytest.approx(32 * 6 + 20, abs=2)
    assert send(small | {"model": "other"}) > 4000
    assert send(chat([{"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}])) > 768


def test_audio_is_priced_by_its_length(send):
    def audio(size):
        return chat([{"type": "input_audio", "input_audio": {"data": "A" * size, "format": "wav"}}])

    for _ in range(3):
        send(audio(400_000), 270)
    assert send(audio(1_200_000)) == pytest.approx(770, rel=0.02)


def test_truncation_caps_each_prompt(send):
    huge = ENGLISH * 100
    assert [send(chat(huge, truncate_prompt_tokens=cap)) for cap in (100, -1)] == [100, 2048]
    assert send(chat(ENGLISH, truncate_prompt_tokens=5000)) == send(chat(ENGLISH))
    assert send({"model": "m", "input": [huge] * 3, "truncate_prompt_tokens": 100}, path="/v1/embeddings") == 300
    assert not call_for(chat(huge, truncate_prompt_tokens=100)).request.blocks


@pytest.mark.parametrize(
    ("body", "tokens", "path", "times"),
    [
        (chat(ENGLISH * 100, truncate_prompt_tokens=100), 100, CHAT, 5),
        ({"model": "m", "input": ENGLISH, "previous_response_id": "resp_1"}, 90_000, "/v1/responses", 5),
        ({"model": "m", "prompt": ["a few words"] * 500}, 9000, "/v1/completions", 5),
        (chat("hi"), 36, CHAT, 5),
        (chat(ENGLISH * 100), 10, CHAT, 1),
        (chat(ENGLISH), 1_000_000, CHAT, 1),
    ],
)
def test_odd_requests_leave_others_estimates_alone(send, body, tokens, path, times):
    before = send(chat(ENGLISH))
    for _ in range(times):
        send(body, tokens, path)
    assert send(chat(ENGLISH)) == pytest.approx(before, rel=0.02)


def test_a_correction_follows_a_change_of_model():
    correction = Correction()
    for factor in [2.0] * 100 + [0.5] * (VOTES // 2 + 1):
        correction.vote(factor)
    assert correction.factor == 0.5
