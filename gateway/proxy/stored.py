"""Which replica holds a stored Response. vLLM keeps each in the memory of the one process that made it."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from gateway.access.tenant import Tenant
from gateway.core.replica import Replica
from gateway.proxy.limits import Rejected

CAPACITY = 100_000
LONGEST_ID = 256


class Holder(NamedTuple):
    replica: str
    tenant: str | None


class StoredResponses:
    def __init__(self) -> None:
        self._holders: OrderedDict[str, Holder] = OrderedDict()
        self._sessions: dict[str, str | None] = {}  # of those made through this gateway
        self._names: dict[str, str] = {}  # that their callers asked for
        self.on_stored: Callable[[str, Holder], None] = lambda response_id, holder: None  # to tell other gateways

    def store(self, response_id: str, holder: Holder, session: str | None = None, asked: str | None = None) -> None:
        """A response was made through this gateway."""
        if len(response_id) <= LONGEST_ID and self._holders.get(response_id) != holder:
            self.remember(response_id, holder)
            self.on_stored(response_id, holder)
            if self._holders[response_id] == holder:
                self._sessions[response_id] = session
                if asked:
                    self._names[response_id] = asked

    def asked(self, response_id: str) -> str | None:
        return self._names.get(response_id)

    def provider(self, response_id: str, tenant: Tenant, providers: Collection[str]) -> str | None:
        """An id that this gateway does not know is never looked for outside the fleet."""
        holder = self._holders.get(response_id)
        return holder.replica if holder and holder.tenant == tenant.name and holder.replica in providers else None

    def session(self, response_id: str) -> str | None:
        """Ask `places` first, which refuses another tenant's response."""
        return self._sessions.get(response_id)

    def remember(self, response_id: str, holder: Holder) -> None:
        # A client may choose its response's id, which must not take over another tenant's.
        if self._holders.get(response_id, holder).tenant == holder.tenant:
            self._holders[response_id] = holder
            self._holders.move_to_end(response_id)
            if len(self._holders) > CAPACITY:
                oldest, _ = self._holders.popitem(last=False)
                self._sessions.pop(oldest, None)
                self._names.pop(oldest, None)

    def places(self, response_id: str, tenant: Tenant, replicas: Mapping[str, Replica], model: str = "") -> list[str]:
        """Where to look for it. One that another gateway made, or this one before a restart, may be anywhere."""
        holder = self._holders.get(response_id)
        serving = [replica for replica in replicas.values() if not model or model in replica.models]
        if holder is None:
            found = [replica for replica in serving if replica.usable and any(map(tenant.allows, replica.models))]
        else:
            found = [replica for replica in serving if (replica.name, tenant.name) == holder and replica.models]
        if not found:
            raise Rejected(404, "response_not_found", "No replica holds a response with this id.")
        return [replica.name for replica in found]
