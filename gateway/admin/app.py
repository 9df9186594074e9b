"""Every route that is not inference."""

from typing import TYPE_CHECKING

from fastapi import FastAPI
from fastapi.responses import JSONResponse

from gateway.admin import dashboard, experiments, operations
from gateway.telemetry import exposition

if TYPE_CHECKING:
    from gateway.service import Gateway


def admin_app(gateway: "Gateway") -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> JSONResponse:
        return JSONResponse({"status": "alive"})

    @app.api_route("/ready", methods=["GET", "HEAD"])
    async def ready() -> JSONResponse:
        if gateway.proxy.draining:
            return JSONResponse({"status": "draining"}, 503)
        if not gateway.fleet.ready:
            return JSONResponse({"status": "no usable replica"}, 503)
        return JSONResponse({"status": "ready"})

    app.include_router(exposition.router(gateway.telemetry))
    app.include_router(operations.router(gateway))
    app.include_router(experiments.router(gateway.experiments, gateway.guard))
    app.include_router(dashboard.router(gateway.telemetry, gateway.experiments, gateway.fleet, gateway.guard))
    return app
