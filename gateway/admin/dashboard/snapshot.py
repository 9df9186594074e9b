"""What the page shows, put together when it asks."""

import asyncio
import shlex
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from math import inf

from gateway.admin.dashboard.models import ModelRow, model_rows, pool_rows
from gateway.core.record import SIMULATED_OWNER
from gateway.diagnosis.causes import REMEDIES, CommandWords, Diagnosis, Readings
from gateway.diagnosis.reasons import meaning
from gateway.diagnosis.rules import diagnose
from gateway.experiment.summary import summarize
from gateway.fleet.fleet import Fleet
from gateway.fleet.member import ReplicaStatus
from gateway.telemetry.recorder import Telemetry
from gateway.telemetry.trend import RECENT_STEPS, STEP, End

MOST_NAMES = 5  # of tenants or models, beside a reason
DIAGNOSE_EVERY = 5.0


class Snapshots:
    def __init__(self, telemetry: Telemetry, fleet: Fleet, status: Callable[[], dict[str, object]]) -> None:
        self._telemetry, self._fleet, self._status = telemetry, fleet, status
        self._diagnosis, self._diagnosed = Diagnosis(cause="no_data", finding=""), -inf
        self._diagnosing = asyncio.Lock()

    async def take(self) -> dict[str, object]:
        """All of /admin/status, and more."""
        await self._diagnose()
        telemetry, trend, experiments = self._telemetry, self._telemetry.trend, self._telemetry.experiments
        settings, replicas, counts = telemetry.dispatcher.settings, self._fleet.status(), trend.counts()
        models = model_rows(telemetry.dispatcher, replicas, trend, counts)
        slos = {settings.slo_for(row.model, None) for row in models if row.model}
        slo = next(iter(slos)) if len(slos) == 1 else settings.slo
        class_slos = {each.slo for each in settings.classes.values() if each.slo is not None}
        return self._status() | {
            "time": time.time(),
            "slo": slo,
            "other_slos": bool((slos | class_slos) - {slo}),
            "configured_policy": experiments.settings.configured.policy,
            "simulated": any(card.get("owned_by") == SIMULATED_OWNER for card in self._fleet.models()),
            "models": models,
            "diagnosis": self._diagnosis if self._diagnosis.fault else _outage(models, replicas) or self._diagnosis,
            "reasons": _reasons(counts.ends),
            "pools": pool_rows(settings, replicas, trend.steps),
            "recent": trend.recent(),
            "steps": list(trend.steps),
            "experiment": summarize(experiments.latest, experiments) if experiments.latest else None,
        }

    async def _diagnose(self) -> None:
        """Its cost does not grow with the number of open pages."""
        async with self._diagnosing:
            if time.monotonic() - self._diagnosed >= DIAGNOSE_EVERY:
                self._diagnosis, self._diagnosed = await self._new_diagnosis(), time.monotonic()

    async def _new_diagnosis(self) -> Diagnosis:
        """In a thread, since on the event loop it would hold up every stream."""
        telemetry, now = self._telemetry, time.time()
        symptoms = await telemetry.casebook.symptoms(now)
        usages = [each.kv_usage for each in self._fleet.status() if each.usable and each.kv_usage is not None]
        readings = Readings(kv_usage=max(usages, default=None), loop_lag_s=telemetry.background.clock.lag)
        log = shlex.quote(str(telemetry.log.path)) if telemetry.log else "LOG"
        words = CommandWords(workload=f"--trace {log}", log=log)
        return await asyncio.to_thread(diagnose, symptoms, readings, words, since=now - STEP * RECENT_STEPS)


def _outage(models: list[ModelRow], replicas: list[ReplicaStatus]) -> Diagnosis | None:
    """Records show it only once someone asks for the model."""
    down = list(dict.fromkeys(row.model for row in models if row.state == "down"))
    if models and not down:
        return None
    names = ", ".join(down[:MOST_NAMES]) + f" and {len(down) - MOST_NAMES} more" * (len(down) > MOST_NAMES)
    return Diagnosis(
        cause="failures",
        finding=f"No live replica serves {names or 'any model'}.",
        evidence=[f"{each.name} is {each.state}: {each.reason}." for each in replicas if each.reason][:MOST_NAMES],
        advice=REMEDIES["failures"].advice,
        command=REMEDIES["failures"].command,
    )


def _reasons(ends: Mapping[End, int]) -> list[dict[str, object]]:
    """The most frequent first, each with its most frequent tenants and models."""
    totals: Counter[tuple[str, str]] = Counter()
    names: defaultdict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
    for (verdict, code, model, tenant), count in ends.items():
        totals[verdict, code] += count
        if model is not None and tenant is not None:
            names[verdict, code, "models"][model] += count
            names[verdict, code, "tenants"][tenant] += count
    return [
        {"verdict": verdict, "code": code, "meaning": meaning(code), "requests": count}
        | {kind: names[verdict, code, kind].most_common(MOST_NAMES) for kind in ("tenants", "models")}
        for (verdict, code), count in totals.most_common()
    ]
