"""A replica with vLLM's wire format and no engine, cheap enough to leave the gateway as the thing measured.

Its answer counts upward (" 0 1 2"), carrying on from a final assistant message. SIGUSR1 freezes it as vLLM freezes:
/health stays 200, it reports no work, and requests get their headers and nothing more. SIGUSR2 thaws it.
"""

import asyncio
import json
import signal
from collections.abc import Iterator
from dataclasses import dataclass, field
from time import monotonic_ns
from typing import Any, cast

import click
import httptools
import msgspec
import uvloop

MODEL = "m"
EVENT = b'data: {"id":"chatcmpl-914edafc9844973f","object":"chat.completion.chunk","created":1798215644,"model":"m",'
CHOICE = b'"choices":[{"index":0,"delta":{%b},"logprobs":null,"finish_reason":%b,"token_ids":null}]%b}\n\n'
STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream; charset=utf-8\r\ntransfer-encoding: chunked\r\n\r\n"
# As long as a real page, since the gateway pays to read it.
OTHER_METRICS = 'vllm:e2e_request_latency_seconds_bucket{engine="0",le="0.5",model_name="m"} 0.0\n' * 680


@dataclass
class StandInEngine:
    step: float
    stamps: bool
    kv_tokens: int = 0
    prefill: float = 0.0
    frozen: bool = False
    working: set["StandInConnection"] = field(default_factory=set)

    def page(self, path: bytes) -> tuple[int, str]:
        if path == b"/v1/models":
            card = {"id": MODEL, "object": "model", "owned_by": "vllm", "max_model_len": 131072}
            return 200, json.dumps({"object": "list", "data": [card]})
        if path == b"/metrics":
            running = 0 if self.frozen else len(self.working)
            gauges = {"num_requests_running": running, "num_requests_waiting": 0, "kv_cache_usage_perc": 0}
            gauges |= {f'cache_config_info{{kv_cache_size_tokens="{self.kv_tokens}"}}': 1} if self.kv_tokens else {}
            return 200, "".join(f"vllm:{name} {value}\n" for name, value in gauges.items()) + OTHER_METRICS
        if path == b"/health_generate":
            return 503 if self.frozen else 200, ""
        return 200 if path in (b"/health", b"/v1/traces", b"/v1/metrics") else 404, ""  # it is an OTLP sink too


class StandInConnection(asyncio.Protocol):
    def __init__(self, engine: StandInEngine) -> None:
        self.engine = engine
        self.parser = httptools.HttpRequestParser(self)
        self.url = self.body = b""
        self.loop = asyncio.get_running_loop()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.engine.working.discard(self)

    def data_received(self, data: bytes) -> None:
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:  # a router trying gRPC first
            self.transport.close()

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_body(self, body: bytes) -> None:
        self.body += body

    def on_message_complete(self) -> None:
        path, body, self.url, self.body = self.url.partition(b"?")[0], self.body, b"", b""
        if path != b"/v1/chat/completions":
            status, page = self.engine.page(path)
            self.transport.write(whole(status, page.encode()))
            return
        request = msgspec.json.decode(body)
        self.engine.working.add(self)
        if request.get("stream"):
            self.transport.write(STREAM_HEAD)
        writes = self.stream(request) if request.get("stream") else iter([completion(request)])
        if self.engine.prefill:
            self.loop.call_later(
                self.engine.prefill * len(request["messages"][-1]["content"]) / 4, self.advance, writes
            )
        else:
            self.advance(writes)

    def advance(self, writes: Iterator[bytes]) -> None:
        if self.transport.is_closing():
            return
        if not self.engine.frozen:
            data = next(writes)
            self.transport.write(data)
            if not data.endswith(b"\n\n\r\n"):  # all but the last write end with an event
                self.engine.working.discard(self)
                return
        self.loop.call_later(self.engine.step, self.advance, writes)

    def stream(self, request: dict[str, Any]) -> Iterator[bytes]:
        options, (prompt, numbers) = request.get("stream_options") or {}, plan(request)
        running = options.get("continuous_usage_stats")
        before = chunk(EVENT + CHOICE % (b'"role":"assistant","content":""', b"null", b""))
        for made, number in enumerate(numbers, 1):
            text = b'"content":" %d"' % (monotonic_ns() // 1000 if self.engine.stamps else number)
            yield before + chunk(EVENT + CHOICE % (text, b"null", usage(prompt, made) if running else b""))
            before = b""
        finish = chunk(EVENT + CHOICE % (b'"content":""', b'"length"', b""))
        total = chunk(EVENT + b'"choices":[]%b}\n\n' % usage(prompt, len(numbers)))
        yield finish + total * bool(options.get("include_usage")) + chunk(b"data: [DONE]\n\n") + chunk(b"")


def plan(request: dict[str, Any]) -> tuple[int, range]:
    """The prompt's tokens, and the numbers to answer with."""
    first, last = request["messages"][0], request["messages"][-1]
    said = len(last["content"].split()) if request.get("continue_final_message") else 0
    length = request.get("max_tokens") or request["max_completion_tokens"]
    counted = request["messages"] if "tools" in request else [first]
    return sum(len(message["content"]) for message in counted) // 4 + said, range(said, said + length)


def completion(request: dict[str, Any]) -> bytes:
    prompt, numbers = plan(request)
    message = b'{"role":"assistant","content":"%b"}' % b"".join(b" %d" % number for number in numbers)
    choices = b'"choices":[{"index":0,"message":%b,"logprobs":null,"finish_reason":"length"}]' % message
    return whole(200, EVENT[6:].replace(b".chunk", b"") + choices + usage(prompt, len(numbers)) + b"}")


def usage(prompt: int, made: int) -> bytes:
    return b',"usage":{"prompt_tokens":%d,"total_tokens":%d,"completion_tokens":%d}' % (prompt, prompt + made, made)


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def whole(status: int, body: bytes) -> bytes:
    return b"HTTP/1.1 %d \r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (status, len(body), body)


async def serve(port: int, engine: StandInEngine) -> None:
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGUSR1, setattr, engine, "frozen", True)
    loop.add_signal_handler(signal.SIGUSR2, setattr, engine, "frozen", False)
    server = await loop.create_server(lambda: StandInConnection(engine), "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


@click.command()
@click.option("--port", type=int, required=True)
@click.option("--step", type=float, default=0.02, help="Seconds between tokens.")
@click.option("--stamps", is_flag=True, help="Each token's text is the monotonic microsecond at which it was sent.")
@click.option("--kv-tokens", default=0, help="The cache size to report, if any.")
@click.option("--prefill", default=0.0, help="Seconds for each token of the last message; the rest is as if cached.")
def main(port: int, step: float, stamps: bool, kv_tokens: int, prefill: float) -> None:
    uvloop.run(serve(port, StandInEngine(step, stamps, kv_tokens, prefill)))


if __name__ == "__main__":
    main()
