"""Chat requests and their streams, as plain data."""

import json
from contextlib import contextmanager

from tests.vllm.servers import MODEL

CHAT = "/v1/chat/completions"


def chat(text="Count.", tokens=8, **fields):
    return {"model": MODEL, "messages": [{"role": "user", "content": text}], "max_tokens": tokens, **fields}


@contextmanager
def streaming(process, body, path=CHAT, **options):
    """The response, and an iterator over its events."""
    with process.http.stream("POST", path, json=body | {"stream": True}, **options) as response:
        assert response.status_code == 200, response.read()
        lines = response.iter_lines()
        yield response, (json.loads(line[5:]) for line in lines if line.startswith("data: {"))


def whole_stream(process, body, path=CHAT):
    with streaming(process, body, path) as (_, events):
        return list(events)


def text_of(events):
    choices = [choice for event in events for choice in event.get("choices", ())]
    return "".join(choice.get("text") or choice.get("delta", {}).get("content") or "" for choice in choices)


def server_of(response, servers):
    return next(server for server in servers if server.url == response.headers["x-weir-replica"])
