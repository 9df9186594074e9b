"""Whose a stored Response is, and where. vLLM keeps each in the memory of the one process that made it.

Once there are tenants, a caller gets the engine's id and its holder sealed under its own key, so any gateway can tell
both and none keeps anything. Without tenants, ids pass unchanged and their holders are remembered.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec import msgpack

from gateway.access.seal import seal, unseal
from gateway.access.tenant import Tenant
from gateway.core.names import server_of
from gateway.core.replica import Replica
from gateway.proxy.dialects.base import UNREADABLE
from gateway.proxy.limits import Rejected

CAPACITY = 100_000
LONGEST_ID = 1024
PREFIX = "resp_"
TRIES_PER_PROCESS = 16


class Holder(NamedTuple):
    replica: str | None = None  # None if it may be anywhere
    session: str | None = None
    asked: str | None = None  # the model, as its caller named it


_decode_sealed = msgpack.Decoder(tuple[str, Holder]).decode


class StoredResponses:
    def __init__(self) -> None:
        self._holders: OrderedDict[str, Holder] = OrderedDict()
        self.on_stored: Callable[[str, Holder], None] = lambda response_id, holder: None  # to tell other gateways

    def store(self, response_id: str, holder: Holder) -> None:
        """One that was made through this gateway, and is not sealed."""
        if len(response_id) <= LONGEST_ID and self._holders.get(response_id) != holder:
            self.remember(response_id, holder)
            self.on_stored(response_id, holder)

    def remember(self, response_id: str, holder: Holder) -> None:
        self._holders[response_id] = holder
        self._holders.move_to_end(response_id)
        if len(self._holders) > CAPACITY:
            self._holders.popitem(last=False)

    def find(self, response_id: str, tenant: Tenant) -> tuple[str, Holder]:
        """The engine's id, and its holder. Raises Rejected."""
        if len(response_id) <= LONGEST_ID and (contents := unseal(tenant.seal_keys, response_id.removeprefix(PREFIX))):
            with suppress(*UNREADABLE):
                return _decode_sealed(contents)
        if not tenant.alone:
            raise not_found()
        return response_id, self._holders.get(response_id, Holder())


def sealed_id(tenant: Tenant, response_id: str, holder: Holder) -> str:
    return PREFIX + seal(tenant.seal_keys[0], msgpack.encode((response_id, holder)))


def places(holder: Holder, tenant: Tenant, replicas: Mapping[str, Replica], model: str) -> list[str]:
    """Where in the fleet to look, with one replica of each server. Raises Rejected."""
    found = [r for r in replicas.values() if (model in r.models if model else any(map(tenant.allows, r.models)))]
    if holder.replica is None:
        found = [replica for replica in found if replica.usable]
    else:  # any rank of its server will do, but its own has its cache
        found = [replica for replica in found if server_of(replica.name) == server_of(holder.replica)]
        found.sort(key=lambda replica: (replica.usable, replica.name == holder.replica))
    if not found:
        raise not_found()
    return list({server_of(replica.name): replica.name for replica in found}.values())


def more_tries(engines: int) -> int:
    """After a 404. A data-parallel server has an API process for each engine, and any may take a new connection."""
    return TRIES_PER_PROCESS * engines if engines > 1 else 0


def refuse_item_references(items: Any) -> None:
    """An item's id proves no owner. vLLM looks none up, but a provider would, in the account that all tenants share."""
    for item in items if isinstance(items, list) else ():
        if (
            isinstance(item, dict)
            and "id" in item
            and (item.get("type") or item.get("role")) in (None, "item_reference")
        ):
            raise Rejected(404, "item_not_found", "Send the item itself, or use `previous_response_id`.")


def not_found() -> Rejected:
    return Rejected(404, "response_not_found", "No replica holds a response with this id.")
