"""A dispatcher with replicas, and requests for it."""

from string import ascii_lowercase

from gateway.core.request import Request
from gateway.core.settings import Settings
from gateway.policies.loading import new_dispatcher


def fleet(replicas=2, kv_tokens=100_000, seed=0, **settings):
    dispatcher = new_dispatcher(Settings(**settings), seed=seed)
    for name in ascii_lowercase[:replicas]:
        dispatcher.add_replica(name, ["m"], kv_tokens)
    return dispatcher


def job(now=0.0, tokens=100, blocks=(), **fields):
    return Request(**{"model": "m", **fields}, arrived=now, prompt_tokens=tokens, blocks=list(blocks), block_tokens=100)


def arrive(dispatcher, now=0.0, pinned=None, **fields):
    request = job(now, **fields)
    dispatcher.arrive(request, now, pinned)
    return request


def stream(dispatcher, request, now):
    request.progress.events += 1
    request.progress.last_event = now
    return dispatcher.first_token(request, now) if request.progress.events == 1 else []


def timeline_of(dispatcher, name="a"):
    return dispatcher.predictor.outlook(dispatcher.replicas[name]).timeline
