"""The sections for backends, pools and models, and the check that every name in them leads somewhere."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gateway.config.values import ConfigSection, Count, Name, OneOrMore, OptionalKey, Ranks, SloLimits
from gateway.core.errors import InputError, suggestion
from gateway.core.names import Api, ModelSpec, PoolSpec
from gateway.fleet.backend import Backend, parse_backend, parse_provider


def _pool_name(text: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,64}", text, re.ASCII):
        raise InputError("a pool's name travels in a header, so use 1 to 64 letters, digits, dots, dashes or _")
    return text


PoolName = Annotated[str, AfterValidator(_pool_name)]
Amount = Annotated[float, Field(ge=0, le=1e9)]
EqualIfListed = BeforeValidator(
    lambda given: dict.fromkeys(map(str, given), 1) if isinstance(given, list) else given,
)


class BackendConfig(ConfigSection):
    url: str
    api_key: OptionalKey = None
    ca_file: str | None = None
    ranks: Ranks | None = None
    draining: bool = False

    @model_validator(mode="after")
    def _usable(self) -> Self:
        parse_backend(self.url, ca_file=self.ca_file)
        return self


BackendEntry = Annotated[
    BackendConfig, BeforeValidator(lambda entry: {"url": entry} if isinstance(entry, str) else entry)
]
Backends = Annotated[tuple[BackendEntry, ...], OneOrMore]


class PriceConfig(ConfigSection):
    """For a million tokens."""

    input: Amount = 0.0
    cached: Amount | None = None  # None is the price of input
    output: Amount = 0.0


class PoolConfig(ConfigSection):
    backends: Backends = ()
    model: Name | None = None
    external: bool = False
    apis: Annotated[tuple[Api, ...], Field(min_length=1), OneOrMore] = ("chat",)
    max_inflight: Count | None = None
    price: PriceConfig | None = None

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        if not self.external and "apis" in self.model_fields_set:
            raise InputError("`apis` is for an external pool; add `external: true`, or remove it")
        if self.external and any(entry.ranks or parse_backend(entry.url).from_dns for entry in self.backends):
            raise InputError("an external pool takes plain URLs, without `dns+` or `ranks`")
        return self

    def spec(self, providers: Iterable[str]) -> PoolSpec:
        return PoolSpec(self.model, self.external, frozenset(self.apis), self.max_inflight, tuple(providers))


class ModelConfig(ConfigSection):
    slo: SloLimits | None = None
    aliases: Annotated[tuple[Name, ...], OneOrMore] = ()
    adapters: Annotated[tuple[Name, ...], OneOrMore] = ()
    pools: Annotated[dict[Name, Amount], EqualIfListed, OneOrMore] = Field(default_factory=dict)
    overflow: Annotated[tuple[Name, ...], OneOrMore] = ()
    price: PriceConfig | None = None

    @model_validator(mode="after")
    def _has_a_share(self) -> Self:
        if "pools" in self.model_fields_set and not any(self.pools.values()):
            raise InputError("`pools` leads nowhere; give one pool a weight above 0")
        return self

    def spec(self) -> ModelSpec:
        return ModelSpec(self.aliases, self.pools, self.overflow, self.adapters)


def providers_of(pool: str, pools: Mapping[str, PoolConfig]) -> dict[str, Backend]:
    """By name, which is the URL, and also the pool's where two have that. None gets the key of the fleet's replicas."""
    if not pools[pool].external:
        return {}
    own = [parse_provider(e.url, e.api_key, e.ca_file) for e in pools[pool].backends if not e.draining]
    others = {parse_backend(e.url).url for name, other in pools.items() if name != pool for e in other.backends}
    return {backend.url + (f"#{pool}" if backend.url in others else ""): backend for backend in own}


def check_names(pools: Mapping[str, PoolConfig], models: Mapping[str, ModelConfig]) -> None:
    owners = {name: f"models.{name}" for name in models}
    for name, model in models.items():
        for key, listed in ("pools", model.pools), ("overflow", model.overflow):
            for pool in listed:
                if pool not in pools:
                    fix = suggestion(pool, list(pools)) if pools else "add it under pools"
                    raise InputError(f"models.{name}.{key}: there is no pool {pool!r}; {fix}")
        if pools and not model.pools and all(pool.external for pool in pools.values()):
            raise InputError(f"models.{name}: no pool of the fleet could serve it; list its `pools`")
        for alias in model.aliases:
            if owners.setdefault(alias, place := f"models.{name}.aliases") != place:
                raise InputError(f"{place}: {alias!r} is also in {owners[alias]}; a name can lead to one model only")


def check_backends(pools: Mapping[str, PoolConfig], *, may_be_empty: bool) -> None:
    """Only a provider may be in two pools, for two of its models."""
    owners: dict[str, str] = {}
    for name, pool in pools.items():
        if not pool.backends and (pool.external or not may_be_empty):
            raise InputError(f"pools.{name}.backends: the pool is empty; list its servers")
        for entry in pool.backends:
            url = parse_backend(entry.url).name
            other = pools[owners.setdefault(url, name)]
            if owners[url] != name and not (pool.external and other.external and pool.model != other.model):
                raise InputError(f"pools.{name}.backends: {url} is also in the pool {owners[url]}; keep it in one")
