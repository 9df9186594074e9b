"""A scaler as Kubernetes takes it: a KEDA ScaledObject, a plain HPA, and values for weir's chart."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import yaml

from loadtest.studies.autoscale.hpa import Scaler
from loadtest.studies.autoscale.signals import SIGNALS

FILES = ("scaledobject.yaml", "hpa.yaml", "values.yaml")


@dataclass(frozen=True)
class ScaleTarget:
    deployment: str = "weir-vllm"
    prometheus: str = "http://prometheus-operated.monitoring.svc:9090"
    labels: Mapping[str, str] = field(default_factory=dict)  # that pick this fleet's series


def manifests(scaler: Scaler, placement: ScaleTarget, comment: str) -> dict[str, str]:
    """The text of each file."""
    contents = _scaled_object(scaler, placement), _hpa(scaler, placement), _values(scaler, placement)
    return {
        name: f"# {comment}\n{yaml.safe_dump(content, sort_keys=False, width=1000)}"
        for name, content in zip(FILES, contents, strict=True)
    }


def _scaled_object(scaler: Scaler, placement: ScaleTarget) -> dict[str, Any]:
    matchers = ",".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in placement.labels.items())
    trigger = {
        "serverAddress": placement.prometheus,
        "query": f"sum({SIGNALS[scaler.signal].series}{f'{{{matchers}}}' if matchers else ''})",
        "threshold": f"{scaler.threshold:g}",
        "ignoreNullValues": "false",  # a failed scrape must not read as no load
    }
    return {
        "apiVersion": "keda.sh/v1alpha1",
        "kind": "ScaledObject",
        "metadata": {"name": placement.deployment},
        "spec": {
            "scaleTargetRef": {"name": placement.deployment},
            "minReplicaCount": scaler.min_replicas,
            "maxReplicaCount": scaler.max_replicas,
            "advanced": {"horizontalPodAutoscalerConfig": {"behavior": _behavior(scaler)}},
            "triggers": [{"type": "prometheus", "metricType": "AverageValue", "metadata": trigger}],
        },
    }


def _hpa(scaler: Scaler, placement: ScaleTarget) -> dict[str, Any]:
    metric: dict[str, Any] = {"name": SIGNALS[scaler.signal].external}
    if placement.labels:
        metric["selector"] = {"matchLabels": dict(placement.labels)}
    target = {"type": "AverageValue", "averageValue": f"{scaler.threshold:g}"}
    return {
        "apiVersion": "autoscaling/v2",
        "kind": "HorizontalPodAutoscaler",
        "metadata": {"name": placement.deployment},
        "spec": {
            "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": placement.deployment},
            "minReplicas": scaler.min_replicas,
            "maxReplicas": scaler.max_replicas,
            "behavior": _behavior(scaler),
            "metrics": [{"type": "External", "external": {"metric": metric, "target": target}}],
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
