"""Clients that check every answer, with no help from the gateway's own meter."""

import asyncio
import json
from dataclasses import dataclass, field
from random import Random
from typing import Any, Literal

from benchmarks.cpu.replica import MODEL, plan
from gateway.fleet.backend import Backend
from gateway.proxy.headers import Header
from gateway.proxy.upstream import ConnectionPool, request_head

PATIENCE = 60.0
ALIAS = "gpt-4o"
KV_TOKENS = 20_000  # of a replica
AGENT_BYTES = round(4 * 0.6 * KV_TOKENS)  # so that a cache has room for one agent
Ending = Literal["whole", "error event", "cancelled", "error without output", "wrong answer", "cut", "hung"]


@dataclass
class Received:
    done: asyncio.Event = field(default_factory=asyncio.Event)
    status: int = 0
    body: bytes = b""
    broken: bool = False

    def on_head(self, status: int, headers: list[Header]) -> None:
        self.status = status

    def on_data(self, data: bytes) -> None:
        self.body += data

    def on_end(self) -> None:
        self.done.set()

    def on_broken(self, reason: str) -> None:
        self.broken = True
        self.done.set()


@dataclass
class Conversation:
    """One client's. An agent's are long, and most others have a single turn. Half of those with more are named."""

    agent: bool = False
    messages: list[dict[str, str]] = field(default_factory=list)
    turns: int = 0  # left
    header: bytes = b""

    def go_on(self, random: Random) -> None:
        if self.turns:
            self.messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And then? " * 30}]
        else:
            prompt = f"Topic {random.randrange(50)}. " * 60 + f"Question {random.random()}"
            self.turns = random.choice((1, 1, 1, 1, random.randint(4, 12)))
            if self.agent:
                prompt, self.turns = prompt + " Read on." * (AGENT_BYTES // 9), random.randint(10, 30)
            self.messages = [{"role": "user", "content": prompt}]
            named = self.turns > 1 and random.random() < 0.5
            self.header = b"x-session-id: %x\r\n" % random.getrandbits(64) if named else b""
        self.turns -= 1


def draw_request(conversation: Conversation, random: Random) -> dict[str, Any]:
    conversation.go_on(random)
    model = random.choice((MODEL, ALIAS))
    request = {"model": model, "messages": conversation.messages, "max_tokens": random.randint(1, 12)}
    if random.random() < 0.7:
        request |= {"stream": True, "stream_options": {"include_usage": True}}
    if random.random() < 0.3:  # such a stream cannot be resumed
        request["tools"] = [{"type": "function", "function": {"name": "f"}}]
    return request


async def ask(
    pool: ConnectionPool, gateway: Backend, conversation: Conversation, number: int, random: Random
) -> Ending:
    request, reply = draw_request(conversation, random), Received()
    patience = random.uniform(0, 0.05) if random.random() < 0.1 else PATIENCE
    body = json.dumps(request).encode()
    headers = b"x-request-id: chaos-%d\r\n%b" % (number, conversation.header)
    head = request_head(gateway, b"POST", b"/v1/chat/completions", headers, len(body))
    upstream = pool.take(gateway, fresh=False)
    upstream.send(reply, [head, body], PATIENCE)
    try:
        async with asyncio.timeout(patience):
            await reply.done.wait()
    except TimeoutError:
        upstream.drop(reply)
        return "hung" if patience == PATIENCE else "cancelled"
    return judge(request, reply)


def judge(request: dict[str, Any], reply: Received) -> Ending:
    if reply.broken:
        return "cut"
    if reply.status != 200:
        return "error without output"
    expected = "".join(f" {number}" for number in range(request["max_tokens"]))
    if request.get("stream"):
        events = [json.loads(line[6:]) for line in reply.body.splitlines() if line.startswith(b"data: {")]
        text = "".join(choice["delta"]["content"] for event in events for choice in event.get("choices", ()))
        last = events[-1] if events else {}
        if "error" in last and expected.startswith(text):
            return "error event" if text else "error without output"
        if not reply.body.endswith(b"data: [DONE]\n\n"):
            return "cut"
    else:
        last = json.loads(reply.body)
        text = last["choices"][0]["message"]["content"]
    prompt, made = plan(request)[0], request["max_tokens"]
    usage = {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made}
    return (
        "whole" if (text, last.get("usage"), last["model"]) == (expected, usage, request["model"]) else "wrong answer"
    )
