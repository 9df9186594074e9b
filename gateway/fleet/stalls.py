"""Replicas that hold our requests and do nothing, which /health does not show.

One is frozen when nothing has advanced for the stall timeout, and it reports no work or fails /health_generate.
A long prefill and a long response that is not streamed are work, and pass both tests.
"""

import asyncio
from collections.abc import Callable
from time import monotonic

import msgspec

from gateway.core.job import Job
from gateway.fleet.member import Member
from gateway.fleet.probe import Prober

RECHECK = 1.0
MOST_PATIENCE = 5.0
# The least work that each kind of model accepts. A route that the model lacks answers 4xx.
TRIALS: dict[str, dict[str, object]] = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "ping"}], "max_tokens": 1},
    "/v1/completions": {"prompt": "ping", "max_tokens": 1},
    "/v1/embeddings": {"input": "ping"},
}


def held_jobs(member: Member) -> list[Job]:
    """Those that wait on the engine. One whose client has stopped reading waits on the client."""
    return [job for job in member.replica.jobs if not job.weightless and not job.owner.paused]


def stalled_for(member: Member, now: float) -> float:
    progress = member.progress
    if not member.replica.jobs:
        progress.hold(None)
        return 0.0
    if now - progress.advanced < 0.4:  # spares a pass over thousands of streams
        return 0.0
    jobs = held_jobs(member)
    progress.advance(max((job.last_event for job in jobs if job.events), default=0.0))
    progress.hold(jobs[0].sent if jobs else None)
    return progress.stalled_for(now)


async def examine(member: Member, prober: Prober, stall_timeout: float, froze: Callable[[], None]) -> None:
    """Decide on a replica that has stalled for the timeout. If it is frozen, stay until it thaws or dies."""
    health, advanced = member.health, member.progress.advanced
    patience = min(max(stall_timeout / 4, 1.0), MOST_PATIENCE)
    evidence = "it reports no work" if member.idle_scrapes >= 2 else await _fails_to_generate(member, prober, patience)
    stalled_for(member, monotonic())
    if not evidence or member.progress.advanced > advanced:
        await asyncio.sleep(RECHECK)
        return
    health.froze(f"nothing advanced for {stall_timeout:g} s and {evidence}")
    froze()
    while health.state == "frozen":
        status = 0 if await _fails_to_generate(member, prober, patience) else await _trial(member, prober, patience)
        if 400 <= status < 500:  # it takes none of the trials, so only real requests can tell
            await asyncio.sleep(stall_timeout)
        if 0 < status < 500:
            health.thawed()
        else:
            await asyncio.sleep(RECHECK)


async def _fails_to_generate(member: Member, prober: Prober, patience: float) -> str | None:
    answer = await prober.ask(member.backend, f"/health_generate?timeout_s={patience:g}", patience + 1)
    return f"/health_generate failed ({answer})" if answer.failed else None


async def _trial(member: Member, prober: Prober, patience: float) -> int:
    """The status of a one-token request. Not every engine has /health_generate, and a client would wait long."""
    for path, body in TRIALS.items():
        request = msgspec.json.encode({"model": member.models[0], **body})
        answer = await prober.ask(member.backend, path, patience + 1, request)
        if answer.failed or answer.status == 200:
            return answer.status
    return 404
