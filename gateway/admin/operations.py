"""Admin routes for the gateway's status, its replicas and its configuration."""

from collections.abc import Callable
from typing import Any

import msgspec
from fastapi import APIRouter, Depends, Request

from gateway.admin.guard import Guard
from gateway.admin.input import read_body, refuse_bad_input
from gateway.config.reload import LiveConfig
from gateway.config.schema import BackendConfig
from gateway.config.values import ConfigSection
from gateway.fleet.fleet import Fleet
from gateway.fleet.roster import Roster


class ReplicaUrl(ConfigSection):
    url: str


def router(status: Callable[[], object], live: LiveConfig, fleet: Fleet, roster: Roster, guard: Guard) -> APIRouter:
    routes = APIRouter(prefix="/admin", dependencies=[Depends(refuse_bad_input)])
    view, change = [Depends(guard.view)], [Depends(guard.change)]

    @routes.get("/status", dependencies=view)
    async def show_status() -> Any:
        return status()

    @routes.get("/replicas", dependencies=view)
    async def replicas() -> Any:
        return msgspec.to_builtins(fleet.status())

    @routes.post("/replicas", dependencies=change)
    async def add(request: Request) -> Any:
        roster.add(live.config.source(await read_body(request, BackendConfig)))
        return await replicas()

    @routes.post("/replicas/drain", dependencies=change)
    async def drain(request: Request) -> Any:
        roster.drain((await read_body(request, ReplicaUrl)).url)
        return await replicas()

    @routes.post("/replicas/resume", dependencies=change)
    async def resume(request: Request) -> Any:
        roster.resume((await read_body(request, ReplicaUrl)).url)
        return await replicas()

    @routes.post("/replicas/remove", dependencies=change)
    async def remove(request: Request) -> Any:
        roster.remove((await read_body(request, ReplicaUrl)).url)
        return await replicas()

    @routes.post("/reload", dependencies=change)
    async def reload() -> Any:
        await live.reload()
        return status()

    return routes
