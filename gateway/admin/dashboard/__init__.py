"""/dashboard: one self-contained page, and the snapshot that it polls."""

from base64 import b64encode
from hashlib import sha256
from importlib.resources import files

import msgspec
from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import HTMLResponse

from gateway.admin.dashboard.snapshot import Snapshots
from gateway.admin.guard import Guard

SCRIPTS = ("elements.js", "charts.js", "experiment.js", "overview.js", "fleet.js", "page.js")


def router(snapshots: Snapshots, guard: Guard) -> APIRouter:
    routes = APIRouter()
    html, headers = _assemble()

    @routes.get("/dashboard")
    async def page(request: Request) -> Response:
        """A browser cannot send the key when it navigates, so the 401 carries the page, which holds no data."""
        try:
            await guard.view(request)
        except HTTPException as refusal:
            if refusal.status_code != 401:
                raise
            return HTMLResponse(html, 401, {**headers, **(refusal.headers or {})})
        return HTMLResponse(html, headers=headers)

    @routes.get("/admin/dashboard", dependencies=[Depends(guard.view)])
    async def snapshot() -> Response:
        content = msgspec.json.encode(await snapshots.take() | {"keyed": guard.key is not None}, enc_hook=str)
        return Response(content, headers={"cache-control": "no-store"}, media_type="application/json")

    return routes


def _assemble() -> tuple[str, dict[str, str]]:
    """The page with its style and scripts inline, and a policy under which nothing else can load or run."""

    def read(name: str) -> str:
        return (files(__name__) / name).read_text("utf-8")

    def digest(text: str) -> str:
        return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"

    style = read("style.css")
    script = "".join(map(read, SCRIPTS))
    html = read("page.html").replace("/* style */", style).replace("/* script */", script)
    policy = (
        f"default-src 'none'; style-src {digest(style)}; script-src {digest(script)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return html, {"content-security-policy": policy, "cache-control": "no-store"}
