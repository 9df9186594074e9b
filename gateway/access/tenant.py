"""A caller, and what it is allowed."""

from dataclasses import dataclass, field
from hashlib import blake2b


@dataclass(frozen=True, slots=True)
class Tenant:
    name: str | None = None
    keys: tuple[str, ...] = field(default=(), repr=False)
    models: frozenset[str] | None = None  # None allows all
    service_class: str | None = None
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None
    max_inflight: int | None = None
    tokens_per_day: int | None = None
    tokens_per_month: int | None = None
    cache_salt: str | None = field(default=None, repr=False)
    external: bool = True  # its requests may leave the fleet
    key_id: str | None = field(default=None, compare=False)  # of the key that it was identified by
    seal_keys: tuple[bytes, ...] = field(default=(), repr=False, compare=False)  # for its ids; the first makes them
    alone: bool = field(default=True, compare=False)  # there is no other caller to keep it from

    @property
    def has_budget(self) -> bool:
        return bool(self.tokens_per_day or self.tokens_per_month)

    def allows(self, model: str) -> bool:
        return self.models is None or model in self.models

    def salt(self, client_salt: str | None) -> str | None:
        """The salt to send upstream. A client's own divides its tenant's cache further, and cannot reach another's."""
        if self.cache_salt is None:
            return client_salt
        return hex_salt(self.cache_salt + client_salt) if client_salt else self.cache_salt


def hex_salt(secret: str) -> str:
    """vLLM limits a salt's length and characters."""
    return blake2b(secret.encode(errors="replace"), digest_size=16).hexdigest()
