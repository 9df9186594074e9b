"""A gateway of the study's own: the real `weir serve`, on loopback, with only the dispatcher's settings."""

import json
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import httpx
from prometheus_client.parser import text_string_to_metric_families

from gateway.core.durations import format_duration, format_wait
from gateway.core.errors import InputError
from gateway.core.settings import ServiceClass, Settings
from gateway.policies.loading import BUILT_IN
from loadtest.studies.children import started


class OwnGateway(NamedTuple):
    url: str
    api_key: str | None
    class_keys: dict[str, str]  # a class belongs to a tenant, so each class gets one
    notes: list[str]

    def policy_errors(self) -> int:
        try:
            page = httpx.get(f"{self.url}/metrics", trust_env=False, verify=False, timeout=10).text
        except httpx.HTTPError:
            return 0  # it has died, which its records show
        samples = (sample for family in text_string_to_metric_families(page) for sample in family.samples)
        return round(sum(sample.value for sample in samples if sample.name == "weir_policy_errors_total"))


@contextmanager
def own_gateway(
    backends: Sequence[str], backend_key: str | None, settings: Settings, flags: Sequence[str] = ()
) -> Iterator[OwnGateway]:
    if settings.policy.startswith("__main__:"):
        raise InputError(f"a gateway cannot import {settings.policy}; move the class into a module of its own")
    class_keys = {name: secrets.token_hex(16) for name in settings.classes}
    # Without a key of its own, it would lend the replicas' key to anyone on this machine.
    api_key = secrets.token_hex(16) if class_keys or backend_key else None
    config = settings_as_config(settings) | {
        "backends": list(backends),
        "api_keys": [api_key] if api_key else [],
        "tenants": {name: {"api_keys": [key], "class": name} for name, key in class_keys.items()},
    }
    with tempfile.NamedTemporaryFile("w", prefix="weir-", suffix=".yaml", encoding="utf-8") as file:
        json.dump(config, file, ensure_ascii=False)
        file.flush()
        env = {"WEIR_BACKEND_API_KEY": backend_key} if backend_key else {}
        if settings.policy not in BUILT_IN:  # it must find the policy where this process did
            env["PYTHONPATH"] = os.pathsep.join(sys.path)
        with started(["serve", "--port", "0", "--config", file.name, *flags], env) as child:
            url = child.addresses(1)[0]
            with httpx.Client(base_url=url, trust_env=False, verify=False, timeout=60) as http:
                replicas = child.wait_for(lambda: _probed_replicas(http))
            down = [f"{each['name']} is {each['state']} ({each['reason']})" for each in replicas if not each["usable"]]
            if len(down) == len(replicas):
                raise InputError(f"no replica is usable: {'; '.join(down)}")
            yield OwnGateway(url, api_key, class_keys, [f"Replica {each}." for each in down])


def settings_as_config(settings: Settings) -> dict[str, Any]:
    """In the keys of the configuration file. Also what a manifest records."""
    config = {
        "policy": settings.policy,
        "slo": str(settings.slo) or None,
        "shedding": settings.shedding,
        "max_inflight": settings.max_inflight,
        "max_queue": settings.max_queue,
        "queue_timeout": _duration(settings.queue_timeout),
        "session_wait": format_wait(settings.session_wait),
        "models": {name: {"slo": str(slo)} for name, slo in settings.model_slos.items()} or None,
        "classes": {name: _class_config(each) for name, each in settings.classes.items()} or None,
    }
    return _given(config)


def _class_config(service_class: ServiceClass) -> dict[str, Any]:
    slo = None if service_class.slo is None else str(service_class.slo)
    timeout = _duration(service_class.queue_timeout)
    return _given({"slo": slo, "priority": service_class.priority, "queue_timeout": timeout})


def _duration(seconds: float | None) -> str | None:
    return None if seconds is None else format_duration(seconds)


def _given(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if value is not None}


def _probed_replicas(http: httpx.Client) -> list[dict[str, Any]]:
    """Empty until every replica has been tried, since load sent earlier would all go to the first that answered."""
    try:
        replicas: list[dict[str, Any]] = http.get("/admin/status").json()["replicas"]
    except httpx.HTTPError:
        return []
    return [] if any(each["state"] == "starting" and not each["reason"] for each in replicas) else replicas
