"""A process that reads heavy JSON bodies, one at a time, so that the event loop goes on relaying tokens.

A thread would not do: the decoder holds the GIL throughout, and the loop needs it for every token.
"""

import asyncio
import logging
import os
import pickle
import sys
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from gateway.access.tenant import Tenant
from gateway.core.request import Refusal
from gateway.proxy.body import HEAVY_BYTES, Body
from gateway.proxy.limits import Limits, Rejected
from gateway.proxy.outline import LARGE, Outline
from gateway.proxy.reader import HttpRequest
from gateway.proxy.routes import INVOCATIONS, find_route, invoked
from gateway.proxy.vetting import Vetted, vet

log = logging.getLogger(__name__)

IDLE = 60.0  # seconds after which the process ends
PIECE = 1 << 20
LOST = Refusal("helper_failed", "The gateway could not read this large body.")
TOO_WIDE = Refusal("json_too_large", "The JSON body has too many top-level fields.", status=413)


class BodyJob(NamedTuple):
    """The body follows it."""

    size: int
    path: bytes
    limits: Limits
    tenant: Tenant


class BodySummary(NamedTuple):
    """The large values follow it."""

    text: bytes
    sizes: dict[bytes, int]  # by mark
    vetted: Vetted


class BodyHelper:
    def __init__(self) -> None:
        self._process: asyncio.subprocess.Process | None = None
        self._turn = asyncio.Lock()
        self._idle: asyncio.TimerHandle | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def read(self, http: HttpRequest, tenant: Tenant) -> asyncio.Task[None]:
        """Give the request its outline and what was vetted, or else its refusal."""
        self._tasks.add(task := asyncio.create_task(self._read(http, replace(tenant, keys=(), seal_keys=()))))
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        if process := self._stop():
            await process.wait()

    async def _read(self, http: HttpRequest, tenant: Tenant) -> None:
        async with self._turn:
            if not http.body:  # its client has left
                return
            if self._idle:
                self._idle.cancel()
            try:
                await self._converse(http, tenant)
            except Exception as error:  # the pipes are then in no known state
                log.warning("the process that reads large bodies failed (%r); is memory short?", error)
                http.refusal = LOST
                self._stop()
            self._idle = asyncio.get_running_loop().call_later(IDLE, self._stop)

    async def _converse(self, http: HttpRequest, tenant: Tenant) -> None:
        if not self._process or self._process.returncode is not None:
            self._process = await _start()
        pipe, replies, body = self._process.stdin, self._process.stdout, memoryview(http.body)
        assert pipe and replies
        pipe.write(pickle.dumps(BodyJob(len(body), http.path, http.gate.limits, tenant)))
        for start in range(0, len(body), PIECE):
            pipe.write(body[start : start + PIECE])
            await pipe.drain()
        summary = pickle.loads(await replies.readexactly(int.from_bytes(await replies.readexactly(8))))
        if isinstance(summary, Refusal):
            http.refusal = summary
            return
        outline = Outline()
        for mark, size in summary.sizes.items():
            outline.values[mark] = [await replies.readexactly(min(PIECE, size - at)) for at in range(0, size, PIECE)]
        if http.body:
            http.body, http.outline, http.vetted = bytearray(summary.text), outline, summary.vetted

    def _stop(self) -> asyncio.subprocess.Process | None:
        process, self._process = self._process, None
        if process:
            with suppress(ProcessLookupError):
                process.kill()
        return process


async def _start() -> asyncio.subprocess.Process:
    """In its own session, out of reach of Ctrl-C. It ends by itself when the gateway does."""
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-c", f"import {__name__} as helper; helper.main()"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,
        limit=PIECE,
    )


def main() -> None:
    with suppress(EOFError, BrokenPipeError):
        while True:
            _answer(pickle.load(sys.stdin.buffer))


def _answer(job: BodyJob) -> None:
    summary: BodySummary | Refusal
    try:
        outline, vetted = _summarize(job, sys.stdin.buffer.read(job.size))
        values = [value for (value,) in outline.values.values()]
        summary = BodySummary(outline.text, dict(zip(outline.values, map(len, values), strict=True)), vetted)
    except Rejected as rejected:
        summary, values = rejected.refusal, []
    head = pickle.dumps(summary)
    sys.stdout.buffer.writelines([len(head).to_bytes(8), head, *values])
    sys.stdout.buffer.flush()


def _summarize(job: BodyJob, data: bytes) -> tuple[Outline, Vetted]:
    body, route = Body(data, job.limits), find_route(job.path)
    assert route
    prompt, salt = vet(body, invoked(body.fields, ()) if route is INVOCATIONS else route, job.tenant)
    outline = Outline.of_json(body.encode())
    if len(outline.text) > HEAVY_BYTES // 4 or len(outline.values) > 256:
        raise Rejected.of(TOO_WIDE)
    return outline, (prompt, salt[:LARGE])
