"""The fields by which a caller could steer the engine, or reach into another caller's cache."""

from collections.abc import Iterable, Mapping

import msgspec

from gateway.access.tenant import Tenant, hex_salt
from gateway.proxy.body import Body
from gateway.proxy.dialects.base import UNREADABLE
from gateway.proxy.headers import PEER_ADDRESS
from gateway.proxy.limits import Rejected

CONTROLS = frozenset(
    """priority data_parallel_rank routed_dp_rank disagg_prefill_dp_rank kv_transfer_params ec_transfer_params
    kv_cache_report_mode bootstrap_host bootstrap_port bootstrap_room""".split()  # noqa: SIM905
)
EXTRAS = "vllm_xargs"  # the engine reads its controls from here too
SUSPECT = CONTROLS | {EXTRAS, "request_id"}


def remove_controls(body: Body) -> None:
    for name in CONTROLS:
        body.remove(name)
    if isinstance(extras := body.get(EXTRAS), dict) and not CONTROLS.isdisjoint(extras):
        body.set(EXTRAS, {name: value for name, value in extras.items() if name not in CONTROLS})
    if isinstance(own := body.get("request_id"), str) and PEER_ADDRESS.search(own.encode()):
        body.remove("request_id")


def refuse_controls(form: Mapping[str, str]) -> None:
    """A form goes on as it came."""
    try:
        extras = msgspec.json.decode(form.get(EXTRAS) or "{}", type=dict)
    except UNREADABLE:
        raise Rejected(400, "bad_form", f"`{EXTRAS}` must be a JSON object of at most 1 KiB.") from None
    if controls := CONTROLS & (form.keys() | extras.keys()):
        raise Rejected(400, "engine_control", f"Clients may not set `{min(controls)}`.")


def apply_salt(tenant: Tenant, body: Body) -> str:
    offered = body.get("cache_salt")
    salt = offered if isinstance(offered, str) else None
    if tenant.cache_salt:
        salt = tenant.salt(salt)
        body.set("cache_salt", salt)
    return salt or ""


def salt_media(salt: str, body: Body, fields: Iterable[str]) -> None:
    """vLLM caches an image or a sound under the `uuid` that its caller gives it, whatever the request's salt."""
    for name in fields:
        if _salt_parts(salt, value := body.get(name)):
            body.set(name, value)


def _salt_parts(salt: str, value: object) -> bool:
    if isinstance(value, list):
        return sum(_salt_parts(salt, item) for item in value) > 0
    if isinstance(value, dict) and isinstance(value.get("uuid"), str):
        value["uuid"] = hex_salt(salt + value["uuid"])
        return True
    return isinstance(value, dict) and _salt_parts(salt, value.get("content"))
