"""Admin routes for the gateway's status, its replicas and its configuration."""

from collections.abc import Callable
from typing import Any

import msgspec
from fastapi import APIRouter, Depends, Request

from gateway.admin.guard import Guard
from gateway.admin.input import read_body, refuse_bad_input
from gateway.config.pools import BackendConfig
from gateway.config.reload import LiveConfig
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

    def alter(action: Callable[[str], None]) -> Callable[[Request], Any]:
        async def route(request: Request) -> Any:
            action((await read_body(request, ReplicaUrl)).url)
            return await replicas()

        return route

    for name, action in ("drain", roster.drain), ("resume", roster.resume), ("remove", roster.remove):
        routes.post(f"/replicas/{name}", dependencies=change)(alter(action))

    @routes.post("/reload", dependencies=change)
    async def reload() -> Any:
        await live.reload()
        return status()

    return routes
