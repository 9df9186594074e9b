"""A Response with `background: true` runs on without its client, so its holder is asked about it until it ends."""

import asyncio
from contextlib import suppress
from time import monotonic

from gateway.core.request import Refusal, Usage
from gateway.fleet.probe import Prober, ProbeResult
from gateway.proxy.dialects.base import UNREADABLE
from gateway.proxy.dialects.responses import UNFINISHED, status_of
from gateway.proxy.ending import end, tell
from gateway.proxy.exchange import Call, Exchange, Phase, ProxyParts
from gateway.proxy.routes import GET_RESPONSE, RESPONSES, stored_path
from gateway.proxy.stored import more_tries

SHORTEST_PAUSE, LONGEST_PAUSE = 0.1, 1.0
PAUSE_SHARE = 0.05  # of its age
ASK_TIMEOUT = 10.0
MOST_FAILURES = 10  # in a row
LONGEST_LIFE = 3600.0  # vLLM leaves one `queued` for ever if its task raises
CANCELLED = Refusal("response_cancelled", "The response was cancelled.", status=409, should_retry=False)
FAILED = Refusal("replica_error", "The response failed at its replica.", status=502)
LOST = Refusal("response_lost", "The response's replica no longer tells of it.", status=502)


def follow(exchange: Exchange, call: Call) -> None:
    following = exchange.proxy.following
    following[exchange] = task = asyncio.create_task(_follow(exchange, call))
    task.add_done_callback(lambda _: following.pop(exchange))


def stop_following(proxy: ProxyParts) -> None:
    """The replicas finish them unseen."""
    for exchange, task in proxy.following.items():
        task.cancel()
        end(exchange, "cancelled", "draining")


async def _follow(exchange: Exchange, call: Call) -> None:
    prober, failures = Prober(exchange.proxy.fleet.clock), 0
    try:
        while failures < MOST_FAILURES and not (exchange.detached and monotonic() > exchange.arrived + LONGEST_LIFE):
            await asyncio.sleep(min(max(PAUSE_SHARE * (monotonic() - exchange.arrived), SHORTEST_PAUSE), LONGEST_PAUSE))
            if exchange.phase is Phase.ENDED:
                return
            replica, attempt = call.request.placement.replica, exchange.attempt
            if not (replica and (response_id := call.running or (exchange.meter and exchange.meter.id))):
                continue
            answer = await _ask(exchange.proxy, prober, replica, response_id)
            if exchange.attempt is not attempt:
                continue
            status = status_of(answer.body) if answer.status == 200 else None
            failures = 0 if status else MOST_FAILURES if answer.status == 404 else failures + 1
            if not exchange.detached and status not in ("cancelled", "failed"):
                failures = 0  # its stream will tell
            elif status and status not in UNFINISHED:
                _conclude(exchange, replica, status, answer.body)
    finally:
        prober.hang_up()
        end(exchange, "failed", LOST.reason)


async def _ask(proxy: ProxyParts, prober: Prober, replica: str, response_id: str) -> ProbeResult:
    """The prober keeps the connection that reaches the right process."""
    fleet, answer = proxy.fleet, ProbeResult(404)
    backend = fleet.backend(replica) if replica in proxy.dispatcher.replicas else fleet.providers.get(replica)
    if backend and (path := stored_path(GET_RESPONSE, response_id)):
        for _ in range(1 + more_tries(fleet.engines(replica))):
            if (answer := await prober.ask(backend, path.decode(), ASK_TIMEOUT)).status != 404:
                break
            prober.hang_up()
    return answer


def _conclude(exchange: Exchange, replica: str, status: str, body: bytes) -> None:
    if exchange.phase is Phase.ENDED:
        return
    if refusal := {"cancelled": CANCELLED, "failed": FAILED}.get(status):
        if not exchange.detached:  # vLLM leaves its stream open
            tell(exchange, refusal)
        end(exchange, "cancelled" if refusal is CANCELLED else "failed", refusal.reason)
        return
    usage = None
    with suppress(*UNREADABLE):
        usage = RESPONSES.read_whole(body).usage
    exchange.proxy.fleet.succeeded(replica)
    end(exchange, "ok", usage=usage or Usage(0, exchange.meter.outputs if exchange.meter else 0))
