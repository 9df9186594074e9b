"""The official clients, through the gateway, against real vLLM."""

import json

import anthropic
import openai
import pytest

from tests.processes import gateway
from tests.vllm.servers import CONTEXT, KEY, MODEL, REAL_VLLM, RELEASE

pytestmark = REAL_VLLM

HELLO = [{"role": "user", "content": "Say[[Grüße aus 東京]]"}]
CALL = [
    {"role": "user", "content": 'Say[[<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>]]'}
]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
OPENAI_TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
ANTHROPIC_TOOLS = [{"name": "weather", "input_schema": SCHEMA}]


@pytest.fixture(scope="module")
def weir(pair):
    with gateway("--api-key", "client-key", "--backend-api-key", KEY, backends=[s.url for s in pair]) as process:
        yield process


@pytest.fixture
def gpt(weir):
    with openai.OpenAI(base_url=f"{weir.url}/v1", api_key="client-key", max_retries=0) as client:
        yield client


@pytest.fixture
def claude(weir):
    """It sends its key as x-api-key, which vLLM itself does not accept."""
    with anthropic.Anthropic(base_url=weir.url, api_key="client-key", max_retries=0) as client:
        yield client


def test_models_are_merged(gpt):
    assert [(model.id, model.max_model_len) for model in gpt.models.list()] == [(MODEL, CONTEXT)]


def test_every_api_answers_under_an_alias(pair, serve, tmp_path):
    config = tmp_path / "weir.yaml"
    config.write_text(json.dumps({"models": {MODEL: {"aliases": ["gpt-4o", "claude-*"]}}}))
    url, said = serve(pair, "--config", config).url, "Grüße aus 東京"
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as gpt:
        assert [model.id for model in gpt.models.list()] == [MODEL, "gpt-4o"]
        assert gpt.chat.completions.create(model="gpt-4o", messages=HELLO).model == "gpt-4o"
        chunks = list(gpt.chat.completions.create(model="gpt-4o", messages=HELLO, stream=True))
        assert {chunk.model for chunk in chunks} == {"gpt-4o"}
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == said
        *_, last = gpt.responses.create(model="gpt-4o", input=HELLO, stream=True)
        assert (last.response.model, last.response.output_text) == ("gpt-4o", said)
    with (
        anthropic.Anthropic(base_url=url, api_key="none", max_retries=0) as claude,
        claude.messages.stream(model="claude-next", messages=HELLO, max_tokens=64) as events,
    ):
        message = events.get_final_message()
    assert (message.model, message.content[0].text) == ("claude-next", said)


def test_chat(gpt):
    whole = gpt.chat.completions.create(model=MODEL, messages=HELLO)
    assert whole.choices[0].message.content == "Grüße aus 東京"

    chunks = list(gpt.chat.completions.create(model=MODEL, messages=HELLO, stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Grüße aus 東京"
    assert not any(chunk.usage for chunk in chunks)

    *_, last = gpt.chat.completions.create(
        model=MODEL, messages=HELLO, stream=True, stream_options={"include_usage": True}
    )
    assert last.usage.completion_tokens == whole.usage.completion_tokens


def test_completions_with_two_choices(gpt):
    texts = ["", ""]
    for chunk in gpt.completions.create(model=MODEL, prompt="Count.", n=2, max_tokens=3, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [" one two three"] * 2


def test_openai_tool_call_and_its_result(gpt, weir):
    timed = weir.metric("weir_ttft_seconds_count")
    with gpt.chat.completions.stream(model=MODEL, messages=CALL, tools=OPENAI_TOOLS) as stream:
        streamed = stream.get_final_completion()
    assert weir.metric("weir_ttft_seconds_count") == timed + 1
    whole = gpt.chat.completions.create(model=MODEL, messages=CALL, tools=OPENAI_TOOLS)
    for choice in (streamed.choices[0], whole.choices[0]):
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
        assert json.loads(call.function.arguments) == {"city": "Oslo"}

    asked = {"role": "assistant", "content": "", "tool_calls": [call.model_dump()]}
    result = {"role": "tool", "tool_call_id": call.id, "content": "Say[[Rain.]]"}
    answer = gpt.chat.completions.create(model=MODEL, messages=[*CALL, asked, result], tools=OPENAI_TOOLS)
    assert answer.choices[0].message.content == "Rain."


def test_responses(gpt):
    assert gpt.responses.create(model=MODEL, input="Say[[Yes.]]").output_text == "Yes."
    events = list(gpt.responses.create(model=MODEL, input="Say[[Yes.]]", stream=True))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    assert events[-1].response.output_text == "Yes."


def test_anthropic_messages(claude):
    whole = claude.messages.create(model=MODEL, max_tokens=64, messages=HELLO)
    with claude.messages.stream(model=MODEL, max_tokens=64, messages=HELLO) as stream:
        assert "".join(stream.text_stream) == whole.content[0].text == "Grüße aus 東京"
    assert claude.messages.count_tokens(model=MODEL, messages=HELLO).input_tokens > len("Say")


def test_anthropic_tool_call(claude):
    request = {"model": MODEL, "max_tokens": 64, "messages": CALL, "tools": ANTHROPIC_TOOLS}
    with claude.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, claude.messages.create(**request)):
        call = message.content[-1]
        assert (message.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": "Oslo"})


def test_errors_become_the_clients_own_exceptions(gpt, claude, weir):
    too_long = [{"role": "user", "content": "word " * CONTEXT}]
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        gpt.chat.completions.create(model=MODEL, messages=too_long, stream=True)
    assert weir.metric("weir_retries_total") == 0
    as_500 = RELEASE < (0, 28)
    expected = anthropic.InternalServerError if as_500 else anthropic.BadRequestError
    for _ in range(3):
        with pytest.raises(expected, match="maximum context length") as raised:
            claude.messages.create(model=MODEL, max_tokens=8, messages=too_long)
    assert not as_500 or raised.value.response.headers["x-should-retry"] == "false"
    assert weir.metric("weir_replica_up") == 2
    with pytest.raises(openai.NotFoundError):
        gpt.chat.completions.create(model="absent", messages=HELLO)
    with pytest.raises(anthropic.AuthenticationError):
        claude.with_options(api_key=KEY).messages.create(model=MODEL, max_tokens=8, messages=HELLO)
    assert as_500 or weir.metric("weir_retries_total") == 0
