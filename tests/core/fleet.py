"""A dispatcher with replicas, and jobs for it."""

from gateway.core.dispatcher import Dispatcher
from gateway.core.job import Job
from gateway.core.settings import Settings


def fleet(replicas=2, kv_tokens=100_000, seed=0, **settings):
    dispatcher = Dispatcher(Settings(**settings), seed=seed)
    for name in "abcdefgh"[:replicas]:
        dispatcher.add_replica(name, ["m"], kv_tokens)
    return dispatcher


def job(now=0.0, tokens=100, blocks=(), **fields):
    return Job(**{"model": "m", **fields}, arrived=now, prompt_tokens=tokens, blocks=list(blocks), block_tokens=100)


def arrive(dispatcher, now=0.0, **fields):
    request = job(now, **fields)
    dispatcher.arrive(request, now)
    return request


def stream(dispatcher, request, now):
    request.events += 1
    request.last_event = now
    return dispatcher.first_token(request, now) if request.events == 1 else []
