"""Every configuration key, and what the gateway's parts are given for it."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ByteSize, Field, field_validator, model_validator

from gateway.access.keys import configured_digest
from gateway.access.tenant import Tenant
from gateway.config.experiment import ExperimentSpec
from gateway.config.pools import (
    BackendConfig,
    Backends,
    ModelConfig,
    PoolConfig,
    PoolName,
    PriceConfig,
    check_backends,
    check_names,
    providers_of,
)
from gateway.config.tenants import TenantConfig
from gateway.config.values import (
    BlankIsUnset,
    ConfigSection,
    Count,
    Duration,
    Keys,
    Name,
    OneOrMore,
    OptionalKey,
    Origins,
    PolicyName,
    Ranks,
    RedisUrl,
    Size,
    SloLimits,
    Timeout,
    Wait,
)
from gateway.core.errors import InputError, suggestion
from gateway.core.names import DEFAULT_POOL, ModelSpec
from gateway.core.settings import ServiceClass, Settings, Shedding
from gateway.experiment.switchback.plan import Plan
from gateway.fleet.backend import Backend, Source, parse_backend
from gateway.proxy.limits import Limits

CONFIG_VERSION = 1
STATE_FILE = Path("weir-state.json")
_SETTINGS, _LIMITS = Settings(), Limits()


class ClassConfig(ConfigSection):
    slo: SloLimits | None = None
    priority: int = 0
    queue_timeout: Duration | None = None


class LimitsConfig(ConfigSection):
    max_body_bytes: Size = ByteSize(_LIMITS.max_body_bytes)
    max_held_bytes: Size = ByteSize(_LIMITS.max_held_bytes)
    max_header_bytes: Size = ByteSize(_LIMITS.max_header_bytes)
    max_queued_bytes: Size = ByteSize(_SETTINGS.max_queued_bytes)
    max_json_depth: Count = Field(default=_LIMITS.max_json_depth, le=256)
    max_json_nodes: Count = _LIMITS.max_json_nodes
    max_json_values: Count = _LIMITS.max_json_values
    max_attempts: Count = _LIMITS.max_attempts
    receive_timeout: Timeout = _LIMITS.receive_timeout
    send_timeout: Timeout = _LIMITS.send_timeout
    idle_timeout: Timeout = _LIMITS.idle_timeout
    connect_timeout: Timeout = _LIMITS.connect_timeout
    hold_timeout: Timeout = _LIMITS.hold_timeout


class Config(ConfigSection):
    version: Count = CONFIG_VERSION
    host: Name = "127.0.0.1"
    port: int = Field(8080, ge=0, le=65535)
    tls_cert: Annotated[Path | None, BlankIsUnset] = None
    tls_key: Annotated[Path | None, BlankIsUnset] = None
    cors_origins: Origins = ()
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    request_log: Annotated[Path | None, BlankIsUnset] = None
    grace_period: Duration = 30.0
    linger: Duration = 0.0

    backends: Backends = ()
    pools: dict[PoolName, PoolConfig] = Field(default_factory=dict)
    backend_api_key: OptionalKey = None
    backend_ca_file: str | None = None
    ranks: Ranks = 1
    stall_timeout: Timeout = _LIMITS.stall_timeout
    resume_streams: bool = False
    limits: LimitsConfig = LimitsConfig()

    policy: PolicyName = _SETTINGS.policy
    policies: Annotated[tuple[PolicyName, ...], OneOrMore] = ()  # loaded, so that the admin API may name them
    slo: SloLimits = _SETTINGS.slo
    shedding: Shedding = _SETTINGS.shedding
    max_inflight: Count = _SETTINGS.max_inflight
    max_queue: int = Field(_SETTINGS.max_queue, ge=0)
    queue_timeout: Duration | None = None
    session_wait: Wait = _SETTINGS.session_wait
    session_table: Count = _SETTINGS.session_table
    models: dict[Name, ModelConfig] = Field(default_factory=dict)
    classes: dict[Name, ClassConfig] = Field(default_factory=dict)
    experiment: ExperimentSpec | None = None

    api_keys: Keys = ()
    tenants: dict[Name, TenantConfig] = Field(default_factory=dict)
    admin_key: OptionalKey = None
    state_file: Annotated[Path, BeforeValidator(lambda path: path or STATE_FILE)] = STATE_FILE

    redis: Annotated[RedisUrl | None, BlankIsUnset] = Field(None, repr=False)
    redis_prefix: Name = "weir"
    prefix_hash_key: OptionalKey = None

    @model_validator(mode="before")
    @classmethod
    def _not_newer(cls, given: Any) -> Any:
        """Checked first, because a newer file's keys would otherwise be reported as unknown."""
        version = str(given.get("version")) if isinstance(given, dict) else ""
        if version.isdecimal() and int(version) > CONFIG_VERSION:
            raise InputError(f"version: this weir reads version {CONFIG_VERSION}, not {version}; upgrade weir")
        return given

    @field_validator("backend_ca_file")
    @classmethod
    def _certificates_load(cls, path: str) -> str:
        parse_backend("https://host", ca_file=path)
        return path

    @model_validator(mode="after")
    def _tls_is_a_pair(self) -> Self:
        if (self.tls_cert is None) != (self.tls_key is None):
            raise InputError("tls_cert, tls_key: give both (as flags, --tls-cert and --tls-key) or neither")
        return self

    @model_validator(mode="after")
    def _classes_exist(self) -> Self:
        for name, tenant in self.tenants.items():
            if tenant.service_class is not None and tenant.service_class not in self.classes:
                fix = suggestion(tenant.service_class, list(self.classes)) if self.classes else "add it under classes"
                raise InputError(f"tenants.{name}.class: there is no class {tenant.service_class!r}; {fix}")
        return self

    @model_validator(mode="after")
    def _keys_differ(self) -> Self:
        places = {"api_keys": self.api_keys}
        places |= {f"tenants.{name}.api_keys": tenant.api_keys for name, tenant in self.tenants.items()}
        places["admin_key"] = (self.admin_key,) if self.admin_key else ()
        owners: dict[bytes, str] = {}
        for place, keys in places.items():
            for key in keys:
                try:
                    digest = configured_digest(key)
                except InputError as error:
                    raise InputError(f"{place}: {error}") from None
                if owners.setdefault(digest, place) != place:
                    raise InputError(f"{place}: the same key is in {owners[digest]}; give each its own")
        return self

    @model_validator(mode="after")
    def _names_lead_somewhere(self) -> Self:
        pools = self.all_pools()
        if DEFAULT_POOL in pools and pools[DEFAULT_POOL].external:
            raise InputError(f"pools.{DEFAULT_POOL}: this is the pool of `backends`; give an external one another name")
        if self.pools:
            check_backends(pools, may_be_empty=bool(self.admin_key))
        check_names(pools, self.models)
        try:
            self.plan()
        except InputError as error:
            raise InputError(f"experiment: {error}") from None
        return self

    def plan(self) -> Plan | None:
        weights = {name: model.pools for name, model in self.models.items()}
        return self.experiment.plan(weights) if self.experiment else None

    def all_pools(self) -> dict[str, PoolConfig]:
        """With that of the top-level `backends` first."""
        if not self.backends and not (self.admin_key and "backends" in self.model_fields_set):
            return self.pools
        own = self.pools.get(DEFAULT_POOL, PoolConfig())
        default = {DEFAULT_POOL: own.model_copy(update={"backends": self.backends + own.backends})}
        return default | self.pools | default

    def price(self, model: str | None, pool: str | None) -> PriceConfig | None:
        """The pool's own, else the model's."""
        return self.pools.get(pool or "", PoolConfig()).price or self.models.get(model or "", ModelConfig()).price

    def settings(self) -> Settings:
        pools = self.all_pools() if self.pools else {}
        return Settings(
            policy=self.policy,
            slo=self.slo,
            model_slos={name: model.slo for name, model in self.models.items() if model.slo is not None},
            models={name: m.spec() for name, m in self.models.items() if m.spec() != ModelSpec()},
            pools={name: pool.spec(providers_of(name, pools)) for name, pool in pools.items()},
            classes={name: ServiceClass(**dict(entry)) for name, entry in self.classes.items()},
            shares={name: tenant.share for name, tenant in self.tenants.items() if tenant.share != 1},
            shedding=self.shedding,
            max_inflight=self.max_inflight,
            max_queue=self.max_queue,
            max_queued_bytes=self.limits.max_queued_bytes,
            queue_timeout=self.queue_timeout,
            session_wait=self.session_wait,
            session_table=self.session_table,
        )

    def proxy_limits(self) -> Limits:
        limits = self.limits.model_dump(exclude={"max_queued_bytes"})
        limits["cors_origins"] = frozenset(map(str.encode, self.cors_origins))
        return Limits(**limits, stall_timeout=self.stall_timeout, resume_streams=self.resume_streams)

    def callers(self) -> list[Tenant]:
        """The holders of `api_keys` are one caller without a name or limits."""
        return [Tenant(keys=self.api_keys), *(entry.tenant(name) for name, entry in self.tenants.items())]

    def providers(self) -> dict[str, Backend]:
        return {name: backend for pool in self.pools for name, backend in providers_of(pool, self.pools).items()}

    def sources(self) -> list[Source]:
        """The fleet's own."""
        pools = self.all_pools().items()
        return [self.source(entry, name) for name, pool in pools if not pool.external for entry in pool.backends]

    def source(self, entry: BackendConfig, pool: str = DEFAULT_POOL) -> Source:
        backend = parse_backend(entry.url, entry.api_key or self.backend_api_key, entry.ca_file or self.backend_ca_file)
        return Source(backend, entry.ranks or self.ranks, entry.draining, pool)
