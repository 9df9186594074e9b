"""/dashboard: one self-contained page, and the snapshot that it polls."""

import time
from base64 import b64encode
from collections import Counter
from collections.abc import Iterable
from hashlib import sha256
from importlib.resources import files

import msgspec
from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import HTMLResponse

from gateway import __version__
from gateway.admin.guard import Guard
from gateway.core.names import ModelSpec
from gateway.core.record import SIMULATED_OWNER
from gateway.core.settings import Settings
from gateway.experiment.runner import Experiments
from gateway.experiment.summary import summarize
from gateway.fleet.fleet import Fleet
from gateway.fleet.member import ReplicaStatus
from gateway.telemetry.recorder import Telemetry
from gateway.telemetry.trend import Step


def router(telemetry: Telemetry, experiments: Experiments, fleet: Fleet, guard: Guard) -> APIRouter:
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
        content = msgspec.json.encode(_snapshot(telemetry, experiments, fleet))
        return Response(content, headers={"cache-control": "no-store"}, media_type="application/json")

    return routes


def _assemble() -> tuple[str, dict[str, str]]:
    """The page with its style and scripts inline, and a policy under which nothing else can load or run."""

    def read(name: str) -> str:
        return (files(__name__) / name).read_text("utf-8")

    def digest(text: str) -> str:
        return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"

    style = read("style.css")
    script = "".join(map(read, ("elements.js", "charts.js", "experiment.js", "fleet.js", "page.js")))
    html = read("page.html").replace("/* style */", style).replace("/* script */", script)
    policy = (
        f"default-src 'none'; style-src {digest(style)}; script-src {digest(script)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return html, {"content-security-policy": policy, "cache-control": "no-store"}


def _snapshot(telemetry: Telemetry, experiments: Experiments, fleet: Fleet) -> dict[str, object]:
    now, settings, replicas = time.time(), telemetry.dispatcher.settings, fleet.status()
    slos = {settings.slo_for(model, None) for replica in replicas for model in replica.models}
    slo = next(iter(slos)) if len(slos) == 1 else settings.slo
    class_slos = {each.slo for each in settings.classes.values() if each.slo is not None}
    return {
        "version": __version__,
        "time": now,
        "policy": settings.policy,
        "slo": slo,
        "other_slos": bool((slos | class_slos) - {slo}),
        "simulated": any(card.get("owned_by") == SIMULATED_OWNER for card in fleet.models()),
        "queued": telemetry.dispatcher.queued,
        "waiting_sessions": telemetry.dispatcher.waiting_sessions,
        "replicas": replicas,
        "pools": _pools(settings, replicas, telemetry.trend.steps),
        "background_errors": list(experiments.background.failures.values()),
        "recent": telemetry.trend.recent(),
        "steps": list(telemetry.trend.steps),
        "experiment": summarize(experiments.latest, experiments) if experiments.latest else None,
    }


def _pools(settings: Settings, replicas: list[ReplicaStatus], steps: Iterable[Step]) -> list[dict[str, object]]:
    """A row for each model and each pool that it lists or has lately used."""
    sent = {name: Counter(dict.fromkeys([*spec.pools, *spec.overflow], 0)) for name, spec in settings.models.items()}
    for step in steps:
        for model, pools in step.sent.items():
            sent.setdefault(model, Counter()).update(pools)
    rows: list[dict[str, object]] = []
    for model, counts in sorted(sent.items()) if settings.pools else ():
        spec = settings.models.get(model, ModelSpec())
        rows += (
            {
                "model": model,
                "pool": pool,
                "external": pool in settings.pools and settings.pools[pool].external,
                "usable": sum(replica.usable for replica in replicas if replica.pool == pool),
                "weight": spec.pools[pool] / sum(spec.pools.values()) if pool in spec.pools else None,
                "overflow": pool in spec.overflow,
                "requests": requests,
                "share": requests / counts.total() if counts.total() else None,
            }
            for pool, requests in counts.items()
        )
    return rows
