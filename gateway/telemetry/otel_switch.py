"""Decides from the standard OTEL_* variables whether and how OpenTelemetry exports, without importing it."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

from gateway.core.errors import InputError

if TYPE_CHECKING:
    from gateway.telemetry.otel import Otel

log = logging.getLogger(__name__)


def start_otel() -> Otel | None:
    traces, metrics = exporters("TRACES", os.environ), exporters("METRICS", os.environ)
    if not traces and not metrics:
        return None
    from gateway.telemetry.otel import Otel

    deltas = _variable(os.environ, "EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE") in ("delta", "lowmemory")
    aggregation = _variable(os.environ, "EXPORTER_OTLP_METRICS_DEFAULT_HISTOGRAM_AGGREGATION")
    try:
        return Otel(traces, metrics, deltas, exponential=aggregation == "base2_exponential_bucket_histogram")
    except ValueError as error:
        raise InputError(f"an OTEL_* variable has a bad value: {error}") from None


def exporters(signal: str, environment: Mapping[str, str]) -> list[str]:
    """Each is "console", "grpc" or "http". An unknown value is reported and passed over: it must not stop a gateway."""
    variable = partial(_variable, environment)

    def otlp(name: str) -> str:
        return variable(f"EXPORTER_OTLP_{signal}_{name}") or variable(f"EXPORTER_OTLP_{name}")

    if variable("SDK_DISABLED") == "true":
        return []
    chosen = variable(f"{signal}_EXPORTER") or ("otlp" if otlp("ENDPOINT") else "none")
    names = {name.strip() for name in chosen.split(",")}
    for name in names - {"otlp", "console", "none"}:
        log.warning("OTEL_%s_EXPORTER=%s is ignored; use otlp, console or none", signal, name)
    return [_transport(otlp("PROTOCOL")) if name == "otlp" else name for name in sorted(names & {"otlp", "console"})]


def _variable(environment: Mapping[str, str], name: str) -> str:
    return environment.get(f"OTEL_{name}", "").strip().lower()


def _transport(protocol: str) -> str:
    if protocol not in ("", "grpc", "http/protobuf"):
        log.warning("the OTLP protocol %s is not supported; sending http/protobuf", protocol)
    return "grpc" if protocol == "grpc" else "http"
