"""Every route that is not inference."""

from fastapi import APIRouter, FastAPI, HTTPException, Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.responses import JSONResponse

from gateway.fleet.fleet import Fleet
from gateway.proxy.proxy import Proxy


def admin_app(proxy: Proxy, fleet: Fleet, *routers: APIRouter) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> JSONResponse:
        return JSONResponse({"status": "alive"})

    @app.api_route("/ready", methods=["GET", "HEAD"])
    async def ready() -> JSONResponse:
        if proxy.draining:
            return JSONResponse({"status": "draining"}, 503)
        if not fleet.ready:
            return JSONResponse({"status": "no usable replica"}, 503)
        return JSONResponse({"status": "ready"})

    @app.exception_handler(404)
    async def not_found(request: Request, error: HTTPException) -> Response:
        if "route" not in request.scope:  # most often a client whose base URL lacks /v1
            proxy.telemetry.trend.note("invalid", "unknown_path")
        return await http_exception_handler(request, error)

    for router in routers:
        app.include_router(router)
    return app
