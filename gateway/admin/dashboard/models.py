"""Each model's state against its own SLO, and the pools that serve it."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, get_args

import msgspec

from gateway.core.dispatcher import Dispatcher
from gateway.core.names import ModelSpec
from gateway.core.settings import Settings
from gateway.core.slo import Slo
from gateway.diagnosis.rules import GOAL
from gateway.diagnosis.trouble import FALLEN
from gateway.experiment.switchback.tally import Figures
from gateway.fleet.member import ReplicaStatus
from gateway.telemetry.trend import Step, StepCounts, Trend

ModelState = Literal["down", "missing", "slipping", "degraded", "meeting", "no_slo", "idle"]  # the worst first
LIVE = ("up", "silent")  # a failing replica stays in rotation if it is the last, and is not live for that


class ModelRow(msgspec.Struct, kw_only=True):
    model: str  # "" for requests refused before their model was read
    service_class: str  # if it has its own SLO
    state: ModelState
    slo: Slo
    live: int
    replicas: int  # but for those being drained
    external: bool
    recent: Figures
    offered: int  # in all steps
    good: int


def model_rows(
    dispatcher: Dispatcher, replicas: list[ReplicaStatus], trend: Trend, counts: StepCounts
) -> list[ModelRow]:
    settings = dispatcher.settings
    holders: dict[str, list[ReplicaStatus]] = {name: [] for name in (*settings.models, *settings.model_slos)}
    for replica in replicas:
        for name in dispatcher.replicas[replica.name].models:
            holders.setdefault(name, []).append(replica)
    rows = []
    for model, service_class in {(name, "") for name in holders} | set(counts.offered):
        spec, slo = settings.models.get(model, ModelSpec()), settings.slo_for(model, service_class)
        pools = [*filter(spec.pools.get, spec.pools), *spec.overflow]
        own = [r for r in holders.get(model, ()) if r.state != "draining" and (r.pool in pools or not spec.pools)]
        row = ModelRow(
            model=model,
            service_class=service_class,
            state="idle",
            slo=slo,
            live=sum(replica.usable and replica.state in LIVE for replica in own),
            replicas=len(own),
            external=any(map(dispatcher.steering.is_external, pools)),
            recent=trend.recent((model, service_class)),
            offered=counts.offered.get((model, service_class), 0),
            good=counts.good.get((model, service_class), 0),
        )
        row.state = _state(row)
        rows.append(row)
    return sorted(rows, key=lambda row: (get_args(ModelState).index(row.state), row.model, row.service_class))


def _state(row: ModelRow) -> ModelState:
    attainment = row.recent.attainment
    if row.model and not (row.live or row.external):
        return "down"
    if attainment is not None and attainment < GOAL:
        return "missing" if attainment < 1 - FALLEN else "slipping"
    if row.live < row.replicas:
        return "degraded"
    return "idle" if attainment is None else "meeting" if row.slo else "no_slo"


def pool_rows(settings: Settings, replicas: list[ReplicaStatus], steps: Iterable[Step]) -> list[dict[str, object]]:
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
