"""/metrics, in Prometheus's text format.

The lines are written here because a scrape runs on the event loop, between tokens, and prometheus_client takes many
times as long over a fleet's histograms. It does supply the process_* metrics.
"""

import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import cache
from itertools import accumulate, chain
from typing import get_args

from fastapi import APIRouter, Response
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from gateway import __version__
from gateway.config.reload import LiveConfig
from gateway.core.dispatcher import Dispatcher
from gateway.core.record import Outcome
from gateway.experiment.runner import Experiments
from gateway.telemetry.metrics import Histogram, Metrics
from gateway.telemetry.recorder import Telemetry

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Samples = Iterable[tuple[str | tuple[str, ...], float]]  # label values, and the value

# attribute of Histograms: (name, help)
HISTOGRAMS = {
    "ttft": ("ttft_seconds", "Arrival to the first generated output."),
    "tpot": ("tpot_seconds", "A whole response's mean time for each token after the first."),
    "e2e": ("e2e_seconds", "Arrival to the last output of a whole response."),
    "queue": ("queue_seconds", "Time held at the gateway by a request that was sent to a replica."),
    "max_gap": ("max_gap_seconds", "A whole response's longest pause between two outputs."),
    "predicted_ttft": ("predicted_ttft_seconds", "The TTFT predicted when the request was placed."),
    "prediction_ratio": ("ttft_prediction_ratio", "Observed over predicted TTFT."),
}
TOKENS = {
    "input_tokens": "Prompt tokens of whole responses.",
    "output_tokens": "Generated tokens of whole responses.",
    "cached_tokens": "Prompt tokens found in the prefix cache, as reported or else as estimated.",
}

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
_PROCESS = CollectorRegistry()
ProcessCollector(registry=_PROCESS)


def router(telemetry: Telemetry, live: LiveConfig) -> APIRouter:
    routes = APIRouter()

    @routes.get("/metrics")
    async def metrics() -> Response:
        return Response(render(telemetry, reloaded=live.error is None), media_type=CONTENT_TYPE)

    return routes


def render(telemetry: Telemetry, reloaded: bool = True) -> bytes:
    dropped = telemetry.log.dropped if telemetry.log else 0
    failures = [(name, failure.count) for name, failure in telemetry.background.failures.items()]
    stale = "0 while the last reload was refused, so that the old configuration is still in force."
    lag = "The longest that the event loop was late in the last minute."
    families = chain(
        _requests(telemetry.metrics),
        _by_replica(telemetry.metrics),
        _load(telemetry.dispatcher),
        _pools(telemetry.metrics, telemetry.dispatcher),
        _settings(telemetry.dispatcher),
        _experiment(telemetry.experiments),
        [_family("config_last_reload_successful", stale, "", [((), int(reloaded))])],
        [_family("loop_lag_seconds", lag, "", [((), telemetry.background.clock.lag)])],
        [_family("background_errors_total", "Failures of a background task.", "task", failures)],
        [_family("request_log_dropped_total", "Rows that the request log could not take.", "", [((), dropped)])],
    )
    return "".join(families).encode(errors="replace") + generate_latest(_PROCESS)


def _requests(metrics: Metrics) -> Iterator[str]:
    outcomes = [(outcome, sum(metrics.reasons(outcome).values())) for outcome in get_args(Outcome)]
    yield _family("requests_total", "Requests that have ended.", "outcome", outcomes)
    yield _family("offered_requests_total", "Requests that count toward attainment.", "", [((), metrics.offered())])
    yield _family("good_requests_total", "Whole responses within every limit of the SLO.", "", [((), metrics.good())])
    verdicts = metrics.verdicts.items()
    yield _family("slo_requests_total", "Offered requests: good, or why not.", "model class tenant verdict", verdicts)
    yield _family("refusals_total", "Refused requests.", "reason", metrics.reasons("refused").items())
    yield _family("failures_total", "Failed requests.", "reason", metrics.reasons("failed").items())
    yield _family(
        "retries_total", "Attempts that failed and were made again.", "replica reason", metrics.retries.items()
    )
    tokens, cached = metrics.tenant_tokens.items(), metrics.tenant_cached.items()
    yield _family("tenant_tokens_total", "Tokens of a tenant's requests.", "tenant model kind", tokens)
    # As a third kind, they would count twice in a sum over kinds.
    yield _family("tenant_cached_tokens_total", "The input tokens reported as cached.", "tenant model", cached)


def _by_replica(metrics: Metrics) -> Iterator[str]:
    names = "model replica policy"
    labelled = [(_labels(names, values), series) for values, series in metrics.series.items()]
    for attribute, (name, text) in HISTOGRAMS.items():
        yield _heading(name, text, "histogram")
        yield from (_histogram(name, labels, getattr(series, attribute)) for labels, series in labelled)
    for attribute, text in TOKENS.items():
        totals = [(values, getattr(series, attribute)) for values, series in metrics.series.items()]
        yield _family(f"{attribute}_total", text, names, totals)


def _load(dispatcher: Dispatcher) -> Iterator[str]:
    replicas = dispatcher.replicas.values()
    loads = [(replica.name, replica.gauges.load) for replica in replicas if replica.gauges.load]
    for name, text, samples in (
        ("inflight_requests", "This gateway's requests on it.", [(r.name, len(r.requests)) for r in replicas]),
        ("replica_up", "1 if it is healthy.", [(r.name, int(r.usable)) for r in replicas]),
        ("replica_draining", "1 if it is to get no new work.", [(r.name, int(r.draining)) for r in replicas]),
        ("replica_running_requests", "Running, by its own count.", [(n, load.running) for n, load in loads]),
        ("replica_waiting_requests", "Waiting, by its own count.", [(n, load.waiting) for n, load in loads]),
    ):
        yield _family(name, text, "replica", samples)
    usage = [(name, load.kv_usage) for name, load in loads if load.kv_usage is not None]
    yield _family("replica_kv_usage_ratio", "The share of its KV cache in use.", "replica", usage)
    yield _family("queued_requests", "Requests held at this gateway.", "", [((), dispatcher.queued)])
    resident = [(r.name, dispatcher.predictor.resident_sessions(r, time.monotonic())) for r in replicas]
    yield _family("resident_sessions", "Sessions that have room in its cache.", "replica", resident)
    yield _family("waiting_sessions", "Sessions held for room in a cache.", "", [((), dispatcher.waiting_sessions)])
    demand = dispatcher.predictor.demand(dispatcher.settings, time.monotonic())
    text = "Replicas that the load offered to this gateway needs, queued and refused work included."
    yield _family("demand_replicas", text, "model", [(m, demand.get(m, 0.0)) for m in _models(dispatcher)])
    text = "Times that an outside policy failed, and least-inflight chose instead."
    yield _family("policy_errors_total", text, "policy", dispatcher.policy_errors.items())


def _pools(metrics: Metrics, dispatcher: Dispatcher) -> Iterator[str]:
    settings, providers, now = dispatcher.settings, dispatcher.steering.providers, time.monotonic()
    up, inflight, queued = (dict.fromkeys(settings.pools, 0) for _ in range(3))
    replicas = [replica for replica in dispatcher.replicas.values() if replica.pool in up]
    for replica in replicas:
        up[replica.pool] += replica.usable and not replica.draining
        inflight[replica.pool] += len(replica.requests)
    for provider in providers.by_name.values():
        up[provider.pool] += now >= provider.closed_until
        inflight[provider.pool] += provider.inflight
    for request in dispatcher.waiting if queued else ():
        queued[request.placement.pool] = queued.get(request.placement.pool, 0) + 1
    local = [pool for pool, spec in settings.pools.items() if not spec.external]
    demand = [(pool, sum(dispatcher.predictor.demand(settings, now, pool).values())) for pool in local]
    weights = [
        ((model, pool), weight) for model, spec in settings.models.items() for pool, weight in spec.pools.items()
    ]
    verdicts, overflows = metrics.pool_verdicts.items(), metrics.overflows.items()
    yield _family("pool_requests_total", "Offered requests by pool: good, or why not.", "model pool verdict", verdicts)
    yield _family("overflow_requests_total", "Requests that left their home pool.", "model home pool", overflows)
    yield _family("pool_weight", "The weight in force.", "model pool", weights)
    yield _family("pool_backends_up", "Its backends that take requests.", "pool", up.items())
    yield _family("pool_inflight_requests", "This gateway's requests in it.", "pool", inflight.items())
    yield _family("pool_queued_requests", "Requests held for it.", "pool", queued.items())
    yield _family("pool_demand_replicas", "Replicas that it needs, for work that overflowed too.", "pool", demand)
    yield _family(
        "pool_replica", "1 for each replica's pool.", "pool replica", [((r.pool, r.name), 1) for r in replicas]
    )


def _settings(dispatcher: Dispatcher) -> Iterator[str]:
    settings = dispatcher.settings
    slos = {model: asdict(settings.slo_for(model, None)) for model in _models(dispatcher)}
    limits = [((model, name), limit) for model, slo in slos.items() for name, limit in slo.items() if limit]
    yield _family("slo_seconds", "The SLO's limits.", "model limit", limits)
    yield _family(
        "info", "The release, and the policy in force.", "version policy", [((__version__, settings.policy), 1)]
    )


def _experiment(experiments: Experiments) -> Iterator[str]:
    if not experiments.latest:
        return
    status, names = experiments.latest.status, "experiment arm policy"
    plan, weights = status.plan, experiments.settings.weights.get(status.plan.model or "", {})
    arms = [((plan.name, arm.name, arm.policy or ""), arm) for arm in plan.arms]
    in_force = [(values, int(arm == experiments.settings.arm or weights.get(arm.name, 0) > 0)) for values, arm in arms]
    yield _family("experiment_arm", "1 for an arm in force.", names, in_force)
    for count in "offered", "good":
        tallies = zip(arms, experiments.latest.own.arms, strict=True)
        samples = [(values, getattr(tally, count)) for (values, _), tally in tallies]
        yield _family(
            f"experiment_{count}_requests_total", f"An arm's {count} requests, where measured.", names, samples
        )


def _models(dispatcher: Dispatcher) -> list[str]:
    return sorted({model for replica in dispatcher.replicas.values() for model in replica.models})


def _family(name: str, text: str, label_names: str, samples: Samples) -> str:
    lines = [_heading(name, text, "counter" if name.endswith("_total") else "gauge")]
    for values, value in samples:
        labels = f"{{{_labels(label_names, values)}}}" if label_names else ""
        lines.append(f"weir_{name}{labels} {value}\n")
    return "".join(lines)


def _histogram(name: str, labels: str, histogram: Histogram) -> str:
    counts = list(accumulate(histogram.counts))
    start = f'weir_{name}_bucket{{{labels},le="'
    lines = [f'{start}{bound}"}} {count}\n' for bound, count in zip(_bounds(histogram.bounds), counts, strict=True)]
    lines.append(f"weir_{name}_sum{{{labels}}} {histogram.total}\nweir_{name}_count{{{labels}}} {counts[-1]}\n")
    return "".join(lines)


@cache
def _bounds(bounds: tuple[float, ...]) -> list[str]:
    return [*map(str, bounds), "+Inf"]


def _heading(name: str, text: str, kind: str) -> str:
    return f"# HELP weir_{name} {text}\n# TYPE weir_{name} {kind}\n"


def _labels(names: str, values: str | tuple[str, ...]) -> str:
    pairs = zip(names.split(), (values,) if isinstance(values, str) else values, strict=True)
    return ",".join(f'{name}="{value.translate(_ESCAPES)}"' for name, value in pairs)
