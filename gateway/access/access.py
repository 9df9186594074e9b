"""From a key to a tenant, and whether the tenant's limits let a request in. No I/O, and the time is passed in."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import msgspec

from gateway.access.bucket import Bucket
from gateway.access.budgets import Budgets
from gateway.access.inflight import Inflight
from gateway.access.keys import configured_digest, digest, key_id
from gateway.access.seal import seal_key
from gateway.access.tenant import Tenant
from gateway.core.request import Refusal

ANYONE = Tenant()
NO_KEY = Refusal("missing_api_key", "an API key is needed, as 'Authorization: Bearer KEY' or 'x-api-key'", status=401)
WRONG_KEY = Refusal("invalid_api_key", "the API key is not valid", status=401)


class Spending(msgspec.Struct, frozen=True):
    """What each tenant took from one gateway's buckets since that gateway last told the others."""

    requests: dict[str, int]
    tokens: dict[str, int]


def presented_key(authorization: bytes | None, x_api_key: bytes | None) -> bytes | None:
    scheme, _, token = (authorization or b"").strip().partition(b" ")
    bearer = token.strip() if scheme.lower() == b"bearer" else b""
    return bearer or (x_api_key or b"").strip() or None


class Access:
    def __init__(self, tenants: Iterable[Tenant] = ()) -> None:
        self._requests = _Limit()
        self._tokens = _Limit()
        self.inflight = Inflight()
        self.budgets = Budgets()
        self.configure(tenants)

    def configure(self, tenants: Iterable[Tenant], secret: str | None = None) -> None:
        """What tenants have spent carries over. `secret` goes into the keys' ids, and seals tenants' Responses."""
        tenants = [tenant for tenant in tenants if tenant.keys]
        alone, named = len(tenants) == 1, any(tenant.name for tenant in tenants)
        self._by_key = {}
        for tenant in tenants:
            for key in tenant.keys:
                seal_keys = _seal_keys(tenant, key, secret) if named else ()
                caller = replace(tenant, key_id=key_id(key, secret), alone=alone, seal_keys=seal_keys)
                self._by_key[configured_digest(key)] = caller
        self.salted = any(tenant.cache_salt for tenant in tenants)
        self._requests.configure({tenant.name: tenant.requests_per_minute for tenant in tenants})
        self._tokens.configure({tenant.name: tenant.tokens_per_minute for tenant in tenants})

    def identify(self, key: bytes | None) -> Tenant | Refusal:
        if not self._by_key:
            return ANYONE
        return self._by_key.get(digest(key), WRONG_KEY) if key else NO_KEY

    def admit(self, tenant: Tenant, model: str, prompt_tokens: int, now: float) -> Refusal | None:
        """Charge one request and its prompt, or refuse it and charge nothing.

        Only a call that gives an engine no work has no prompt tokens, and no limit applies to it.
        """
        if not tenant.allows(model):
            allowed = ", ".join(sorted(tenant.models or ()))
            return Refusal("model_not_allowed", f"this key may only use these models: {allowed}", status=403)
        if tenant.name is None or not prompt_tokens:
            return None
        if tenant.has_budget and (spent := self.budgets.refusal(tenant)):
            return spent
        if tenant.tokens_per_minute and prompt_tokens > tenant.tokens_per_minute:
            limit = f"the limit of {tenant.tokens_per_minute:.0f} tokens a minute"
            message = f"the prompt alone, about {prompt_tokens} tokens, is over {limit}, so do not retry it"
            return Refusal("token_rate_limit", message, status=429, should_retry=False)
        if tenant.max_inflight and self.inflight.count(tenant.name, now) >= tenant.max_inflight:
            return Refusal("tenant_inflight", f"at the limit of {tenant.max_inflight} requests in flight", status=429)
        request_wait = self._requests.wait(tenant.name, 1, now)
        token_wait = self._tokens.wait(tenant.name, prompt_tokens, now)
        if token_wait > request_wait:
            return _too_fast("token", tenant.tokens_per_minute, token_wait)
        if request_wait:
            return _too_fast("request", tenant.requests_per_minute, request_wait)
        self._requests.take(tenant.name, 1, now)
        self._tokens.take(tenant.name, prompt_tokens, now)
        if tenant.max_inflight:
            self.inflight.begin(tenant.name)
        return None

    def settle(self, tenant: Tenant, charged_tokens: int, used_tokens: int, now: float) -> None:
        """Replace the estimate that `admit` charged with what the request used. One that used nothing is free.

        `tenant` is the one that was admitted, whatever a reload has made of it since.
        """
        if tenant.name is None or not charged_tokens:
            return
        if tenant.max_inflight:
            self.inflight.end(tenant.name)
        self._tokens.take(tenant.name, used_tokens - charged_tokens, now)
        if not used_tokens:
            self._requests.take(tenant.name, -1, now)
        elif tenant.has_budget:
            self.budgets.spend(tenant, used_tokens)

    def report(self) -> Spending | None:
        requests, tokens = self._requests.report(), self._tokens.report()
        return Spending(requests, tokens) if requests or tokens else None

    def hear(self, spending: Spending, now: float) -> None:
        self._requests.hear(spending.requests, now)
        self._tokens.hear(spending.tokens, now)


class _Limit:
    """One kind of limit, for the tenants that have it."""

    def __init__(self) -> None:
        self._buckets: dict[str, Bucket] = {}
        self._untold: Counter[str] = Counter()

    def configure(self, rates: dict[str | None, float | None]) -> None:
        earlier, self._buckets = self._buckets, {}
        for name, rate in rates.items():
            if name and rate:
                self._buckets[name] = earlier.get(name) or Bucket(rate)
                self._buckets[name].per_minute = rate

    def wait(self, name: str, amount: int, now: float) -> float:
        bucket = self._buckets.get(name)
        return bucket.wait(amount, now) if bucket else 0.0

    def take(self, name: str, amount: int, now: float) -> None:
        if bucket := self._buckets.get(name):
            bucket.take(amount, now)
            self._untold[name] += amount

    def report(self) -> dict[str, int]:
        told, self._untold = self._untold, Counter()
        return dict(told)

    def hear(self, amounts: dict[str, int], now: float) -> None:
        for name in amounts.keys() & self._buckets.keys():
            self._buckets[name].take(amounts[name], now)


def _seal_keys(tenant: Tenant, key: str, secret: str | None) -> tuple[bytes, ...]:
    secrets = [secret.encode()] if secret else map(configured_digest, dict.fromkeys((key, *tenant.keys)))
    return tuple(seal_key(each, tenant.name) for each in secrets)


def _too_fast(unit: str, per_minute: float | None, wait: float) -> Refusal:
    return Refusal(f"{unit}_rate_limit", f"over the limit of {per_minute:.0f} {unit}s a minute", wait, 429)
