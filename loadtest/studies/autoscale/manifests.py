"""A scaler as Kubernetes takes it: a KEDA ScaledObject, a plain HPA, and values for weir's chart.

Each has two metrics, of which one is absent while the signal is in doubt. With a metric missing, Kubernetes scales up
on the other, and never down. The chart renders the same queries.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import yaml

from loadtest.studies.autoscale.findings import Scaler
from loadtest.studies.autoscale.signals import SIGNALS

FILES = ("scaledobject.yaml", "hpa.yaml", "values.yaml")
STEADY = "weir_steady"  # an external metric that is absent while the signals are in doubt
SETTLE = 60  # seconds, which the demand gauge needs to fill


@dataclass(frozen=True)
class ScaleTarget:
    deployment: str = "weir-vllm"
    prometheus: str = "http://prometheus-operated.monitoring.svc:9090"
    # They pick this fleet's series; `model` picks one of its models.
    labels: Mapping[str, str] = field(default_factory=dict)

    @property
    def fleet_labels(self) -> dict[str, str]:
        return {name: value for name, value in self.labels.items() if name != "model"}


def manifests(scaler: Scaler, placement: ScaleTarget, comment: str) -> dict[str, str]:
    """The text of each file."""
    contents = _scaled_object(scaler, placement), _hpa(scaler, placement), _values(scaler, placement)
    return {
        name: f"# {comment}\n{yaml.safe_dump(content, sort_keys=False, width=1000)}"
        for name, content in zip(FILES, contents, strict=True)
    }


def _scaled_object(scaler: Scaler, placement: ScaleTarget) -> dict[str, Any]:
    signal = signal_query(scaler, placement)
    triggers = [
        {
            "serverAddress": placement.prometheus,
            "query": query,
            "threshold": f"{scaler.threshold:g}",
            "ignoreNullValues": "false",  # no result must not read as no load
        }
        for query in (f"{signal} unless on () ({_doubts(placement)})", signal)
    ]
    return {
        "apiVersion": "keda.sh/v1alpha1",
        "kind": "ScaledObject",
        "metadata": {"name": placement.deployment},
        "spec": {
            "scaleTargetRef": {"name": placement.deployment},
            "minReplicaCount": scaler.min_replicas,
            "maxReplicaCount": scaler.max_replicas,
            "advanced": {"horizontalPodAutoscalerConfig": {"behavior": _behavior(scaler)}},
            "triggers": [{"type": "prometheus", "metricType": "AverageValue", "metadata": each} for each in triggers],
        },
    }


def _matchers(placement: ScaleTarget) -> list[str]:
    """Without labels, series of the chart's other releases are left out."""
    if not placement.fleet_labels and placement.deployment.endswith("-vllm"):
        return [f"fleet=~{_quoted(re.escape(placement.deployment.removesuffix('-vllm')) + '|')}"]
    return [f"{name}={_quoted(value)}" for name, value in placement.fleet_labels.items()]


def signal_query(scaler: Scaler, placement: ScaleTarget) -> str:
    series, own, model = SIGNALS[scaler.signal].series, _matchers(placement), placement.labels.get("model")
    if model is None:
        return f"sum({series}{_selector(own)})"
    engines = _selector([*own, f"model_name={_quoted(model)}"])
    if scaler.signal == "demand":
        return f"sum({series}{_selector([*own, f'model={_quoted(model)}'])})"
    if scaler.signal == "inflight":  # this series names no model, but its replica is a target whose series do
        by_target = f'label_replace({series}{_selector(own)}, "instance", "$1", "replica", "https?://([^#]*).*")'
        return f"sum({by_target} and on (instance) vllm:num_requests_running{engines})"
    return f"sum({series}{engines})"


def _doubts(placement: ScaleTarget) -> str:
    """Not empty while a signal may read too low."""
    matchers = _matchers(placement)
    jobs = [] if "fleet" in placement.labels else ['job=~".*(weir|gateway|vllm).*"']
    own, up = _selector(matchers), f"up{_selector(matchers + jobs)}"
    replicas = f"weir_replica_up{own}"
    return " or ".join(
        (
            f"min_over_time({up}[{SETTLE}s]) == 0",  # a target failed a scrape,
            f"({up} unless {up} offset {SETTLE}s)",  # appeared,
            f"(last_over_time({up}[{2 * SETTLE}s]) unless {up})",  # vanished,
            f"time() - timestamp({up}) > {SETTLE * 3 // 4}",  # went unscraped
            f"(time() - process_start_time_seconds{own} < {SETTLE} and on (job, instance) {up})",  # or restarted
            f"(min_over_time({replicas}[{SETTLE}s]) == 0 unless weir_replica_draining{own} == 1)",
            # A gateway with no replica is not ready, so no load reaches it.
            f"(weir_info{own} unless on (instance) ({replicas} and on (instance) {replicas} offset {SETTLE}s))",
        )
    )


def _selector(matchers: list[str]) -> str:
    return f"{{{','.join(matchers)}}}" if matchers else ""


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _hpa(scaler: Scaler, placement: ScaleTarget) -> dict[str, Any]:
    def metric(name: str) -> dict[str, Any]:
        selector = {"selector": {"matchLabels": placement.fleet_labels}} if placement.fleet_labels else {}
        target = {"type": "AverageValue", "averageValue": f"{scaler.threshold:g}"}
        return {"type": "External", "external": {"metric": {"name": name, **selector}, "target": target}}

    return {
        "apiVersion": "autoscaling/v2",
        "kind": "HorizontalPodAutoscaler",
        "metadata": {"name": placement.deployment},
        "spec": {
            "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": placement.deployment},
            "minReplicas": scaler.min_replicas,
            "maxReplicas": scaler.max_replicas,
            "behavior": _behavior(scaler),
            "metrics": [metric(SIGNALS[scaler.signal].external), metric(STEADY)],
        },
    }


def _values(scaler: Scaler, placement: ScaleTarget) -> dict[str, Any]:
    return {
        "autoscaling": {
            "enabled": True,
            "signal": scaler.signal,
            "threshold": scaler.threshold,
            "minReplicas": scaler.min_replicas,
            "maxReplicas": scaler.max_replicas,
            "scaleDownWindowSeconds": scaler.scale_down_window_s,
            "prometheusAddress": placement.prometheus,
        }
    }


def _behavior(scaler: Scaler) -> dict[str, Any]:
    return {"scaleDown": {"stabilizationWindowSeconds": scaler.scale_down_window_s}}
