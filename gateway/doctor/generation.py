"""The checks that make a replica generate: a short stream, and a prompt that fills the context."""

import asyncio
import random
import re
from itertools import pairwise
from time import monotonic
from typing import Any, NamedTuple

import httpx

from gateway.doctor.findings import Finding

TOKENS = 48
TRIES = 3  # a busy machine can bunch one stream's events too
# No engine takes a step in less, so events closer than this arrived together.
SAME_BURST = 0.0005
# A whole answer this quick could not show a buffer, nor suffer from one.
TOO_QUICK = 0.05
FULL_CONTEXT_TIMEOUT = 600.0
_ERROR_EVENT = re.compile(r'data: ?\{\s*"error"')


class Failed(Exception):
    def __init__(self, found: str, status: int = 0) -> None:
        super().__init__(found)
        self.status = status


class Timed(NamedTuple):
    arrivals: list[float]  # of each event, in seconds from the request
    elapsed: float

    @property
    def bursts(self) -> int:
        return 1 + sum(later - earlier > SAME_BURST for earlier, later in pairwise(self.arrivals))

    @property
    def buffered(self) -> bool:
        return self.elapsed > TOO_QUICK and self.bursts <= max(1, len(self.arrivals) / 8)


async def check_streaming(client: httpx.AsyncClient, model: str, timeout: float, *, external: bool = False) -> Finding:
    """An external server is paid for, so it gets one request, and may bunch its events as it likes."""
    try:
        for _ in range(TRIES):
            stream = await _short_stream(client, model, timeout, external)
            if external or not stream.buffered:
                found = f"{len(stream.arrivals)} events, the first after {stream.arrivals[0] * 1000:.0f} ms"
                return Finding("ok", "streaming", found)
    except Failed as failure:
        if external:
            return Finding(
                "fail", "streaming", f"a short request failed: {failure}", "Check the pool's `model` and key."
            )
        if failure.status in (404, 405, 501):
            change = "Nothing, if it only embeds or ranks; else let /v1/chat/completions through any proxy."
            return Finding("warn", "streaming", f"has no route that generates text ({failure})", change)
        change = "Read the server's log; if it is not merely overloaded, restart it."
        return Finding("fail", "streaming", f"a short request failed: {failure}", change)
    return Finding(
        "fail",
        "streaming",
        f"buffered: {len(stream.arrivals)} events came in {stream.bursts} burst(s) over {stream.elapsed:.2f} s",
        "Turn off response buffering and compression in the proxy on the way (nginx: proxy_buffering off), "
        "and leave vLLM's --stream-interval at 1.",
    )


async def _short_stream(client: httpx.AsyncClient, model: str, timeout: float, external: bool) -> Timed:
    body = {"model": model, "max_tokens": TOKENS, "stream": True} | ({} if external else {"ignore_eos": True})
    prompt = "Count from one to a hundred."
    try:
        chat = body | {"messages": [{"role": "user", "content": prompt}]}
        return await _stream(client, "/chat/completions", chat, timeout)
    except Failed as failure:
        if external or (not 400 <= failure.status < 500 and failure.status != 501):
            raise
    return await _stream(client, "/completions", body | {"prompt": prompt}, timeout)  # a base model has no template


async def check_full_context(client: httpx.AsyncClient, model: str, context: int | None, timeout: float) -> Finding:
    if context is None or not 2 <= context <= 1 << 24:
        change = "Send a prompt of the length you need with weir bench --workload INxOUT."
        return Finding("warn", "full context", "not tried, because the context limit is unknown", change)
    # Token ids make the length exact, and random ones miss the prefix cache.
    prompt = random.choices(range(300, 1000), k=context - 1)
    body = {"model": model, "prompt": prompt, "max_tokens": 1, "stream": True}
    try:
        stream = await _stream(client, "/completions", body, max(timeout, FULL_CONTEXT_TIMEOUT))
    except Failed as failure:
        change = "Lower --max-model-len, or --gpu-memory-utilization if the server's log shows it ran out of memory."
        if failure.status == 413:
            change = "Raise the body size limit of the proxy on the way (nginx: client_max_body_size)."
        return Finding("fail", "full context", f"a prompt of {len(prompt):,} tokens failed: {failure}", change)
    return Finding("ok", "full context", f"a prompt of {len(prompt):,} tokens took {stream.elapsed:.1f} s")


async def _stream(client: httpx.AsyncClient, path: str, body: dict[str, Any], timeout: float) -> Timed:
    start, arrivals = monotonic(), []
    try:
        async with asyncio.timeout(timeout), client.stream("POST", path, json=body) as response:
            if not response.is_success:
                text = (await response.aread())[:300].decode(errors="replace")
                raise Failed(f"status {response.status_code} {text}".strip(), response.status_code)
            async for line in response.aiter_lines():
                if _ERROR_EVENT.match(line):
                    raise Failed(line[:300])
                if line.startswith("data:") and not line.endswith("[DONE]"):
                    arrivals.append(monotonic() - start)
    except TimeoutError:
        raise Failed(f"not finished in {timeout:g} s") from None
    except httpx.HTTPError as error:
        raise Failed(str(error) or "the connection was lost") from None
    if not arrivals:
        raise Failed("the answer was not a stream of events")
    return Timed(arrivals, monotonic() - start)
