"""A tenant's configuration keys."""

from typing import Annotated

from pydantic import Field

from gateway.access.tenant import Tenant, hex_salt
from gateway.config.values import ConfigSection, Count, Key, Keys, Name, OneOrMore


class TenantConfig(ConfigSection):
    api_keys: Annotated[Keys, Field(min_length=1)]
    models: Annotated[tuple[Name, ...], Field(min_length=1), OneOrMore] | None = None
    service_class: Name | None = Field(None, alias="class")
    share: float = Field(1.0, ge=0.001, le=1e6)
    requests_per_minute: float | None = Field(None, ge=1)
    tokens_per_minute: float | None = Field(None, ge=1)
    max_inflight: Count | None = None
    tokens_per_day: Count | None = None
    tokens_per_month: Count | None = None
    cache_salt: Key | None = Field(None, repr=False)
    external: bool = True

    def tenant(self, name: str) -> Tenant:
        return Tenant(
            name=name,
            keys=self.api_keys,
            models=None if self.models is None else frozenset(self.models),
            service_class=self.service_class,
            requests_per_minute=self.requests_per_minute,
            tokens_per_minute=self.tokens_per_minute,
            max_inflight=self.max_inflight,
            tokens_per_day=self.tokens_per_day,
            tokens_per_month=self.tokens_per_month,
            cache_salt=self.cache_salt and hex_salt(self.cache_salt),
            external=self.external,
        )
