"""Decides from the standard OTEL_* variables whether OpenTelemetry is on, without importing it."""

from __future__ import annotations

import logging
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gateway.telemetry.otel import Otel

log = logging.getLogger(__name__)


def start_otel() -> Otel | None:
    if _setting("OTEL_SDK_DISABLED") == "true":
        return None
    traces, metrics = _exporters("TRACES"), _exporters("METRICS")
    if not traces and not metrics:
        return None
    from gateway.telemetry.otel import Otel

    return Otel(traces, metrics)


def _exporters(signal: str) -> list[str]:
    """Each is "console", "grpc" or "http". As the specification asks, an unknown value is reported and passed over."""
    has_endpoint = _setting("OTEL_EXPORTER_OTLP_ENDPOINT") or _setting(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT")
    chosen = _setting(f"OTEL_{signal}_EXPORTER") or ("otlp" if has_endpoint else "none")
    names = {name.strip() for name in chosen.split(",")}
    for name in names - {"otlp", "console", "none"}:
        log.warning("OTEL_%s_EXPORTER=%s is ignored; use otlp, console or none", signal, name)
    return [_protocol(signal) if name == "otlp" else name for name in names & {"otlp", "console"}]


def _protocol(signal: str) -> str:
    protocol = _setting(f"OTEL_EXPORTER_OTLP_{signal}_PROTOCOL") or _setting("OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol not in ("", "grpc", "http/protobuf"):
        log.warning("the OTLP protocol %s is not supported; sending http/protobuf", protocol)
    return "grpc" if protocol == "grpc" else "http"


def _setting(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
