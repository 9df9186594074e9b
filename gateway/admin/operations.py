"""Admin routes for the gateway's status, its replicas and its configuration."""

from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from fastapi import APIRouter, Depends, HTTPException, Request
from pydantic import ValidationError

from gateway import __version__
from gateway.config.document import dotted
from gateway.config.reader import problems
from gateway.config.schema import BackendConfig
from gateway.config.values import ConfigSection
from gateway.core.errors import InputError
from gateway.fleet.roster import NoSuchReplica

if TYPE_CHECKING:
    from gateway.service import Gateway

Body = TypeVar("Body", bound=ConfigSection)


class ReplicaUrl(ConfigSection):
    url: str


def router(gateway: "Gateway") -> APIRouter:
    routes = APIRouter(prefix="/admin")
    view, change = [Depends(gateway.guard.view)], [Depends(gateway.guard.change)]

    @routes.get("/status", dependencies=view)
    async def status() -> Any:
        return _status(gateway)

    @routes.get("/replicas", dependencies=view)
    async def replicas() -> Any:
        return msgspec.to_builtins(gateway.fleet.status())

    @routes.post("/replicas", dependencies=change)
    async def add(request: Request) -> Any:
        gateway.roster.add(gateway.live.config.source(await _read(request, BackendConfig)))
        return await replicas()

    async def apply(action: Callable[[str], None], request: Request) -> Any:
        try:
            action((await _read(request, ReplicaUrl)).url)
        except InputError as error:
            raise HTTPException(404 if isinstance(error, NoSuchReplica) else 400, str(error)) from None
        return await replicas()

    @routes.post("/replicas/drain", dependencies=change)
    async def drain(request: Request) -> Any:
        return await apply(gateway.roster.drain, request)

    @routes.post("/replicas/resume", dependencies=change)
    async def resume(request: Request) -> Any:
        return await apply(gateway.roster.resume, request)

    @routes.post("/replicas/remove", dependencies=change)
    async def remove(request: Request) -> Any:
        return await apply(gateway.roster.remove, request)

    @routes.post("/reload", dependencies=change)
    async def reload() -> Any:
        try:
            await gateway.live.reload()
        except InputError as error:
            raise HTTPException(400, str(error)) from None
        return _status(gateway)

    return routes


def _status(gateway: "Gateway") -> dict[str, Any]:
    dispatcher, live, link = gateway.dispatcher, gateway.live, gateway.link
    return {
        "version": __version__,
        "draining": gateway.proxy.draining,
        "policy": dispatcher.settings.policy,
        "slo": asdict(dispatcher.settings.slo),
        "queued": len(dispatcher.queue),
        "redis": "off" if link is None else "up" if link.up else "down",
        "peers": len(dispatcher.peers),
        "config": {
            "path": live.source.path,
            "reloads": live.reloads,
            "error": live.error,
            "needs_restart": live.needs_restart,
        },
        "replicas": msgspec.to_builtins(gateway.fleet.status()),
    }


async def _read(request: Request, shape: type[Body]) -> Body:
    """After the key is checked, and whatever the content type, so that a plain `curl -d` works."""
    try:
        return shape.model_validate_json(await request.body())
    except ValidationError as invalid:
        causes = [f"{dotted(place) or 'body'}: {message}" for place, message in problems(invalid)]
        raise HTTPException(400, "; ".join(causes)) from None
