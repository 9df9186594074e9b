"""Tokens that tenants have spent in this UTC day and month.

Each run of a gateway adds only to counts of its own, and of two copies of a count the larger is the later. So counts
may be copied between gateways, Redis and a file in any order and any number of times, and none is lost or doubled.
"""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from gateway.access.tenant import Tenant
from gateway.core.request import Refusal

BUDGET_SPENT = "token_budget"


class Account(NamedTuple):
    period: str  # 2026-03-09 or 2026-03
    tenant: str
    gateway: str


Counts = dict[Account, int]


class BudgetPeriod(NamedTuple):
    unit: str
    name: str
    end: datetime


class Budgets:
    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self.gateway = secrets.token_hex(6)
        self.counts: Counts = {}
        self.untold: Counts = {}  # to the other gateways
        self.unsaved: Counts = {}
        self.on_spent: Callable[[], None] = lambda: None  # a request has used up a budget
        self._clock = clock
        self._totals: Counter[tuple[str, str]] = Counter()  # period, tenant
        self._periods = _periods_at(clock())

    def periods(self) -> tuple[BudgetPeriod, BudgetPeriod]:
        """This day and this month. Earlier ones are forgotten."""
        if (now := self._clock()) >= self._periods[0].end.timestamp():
            self._periods = _periods_at(now)
            counts, self.counts, self._totals = self.counts, {}, Counter()
            self.merge(counts.items())
            self.untold = {account: tokens for account, tokens in self.untold.items() if account in self.counts}
        return self._periods

    def refusal(self, tenant: Tenant) -> Refusal | None:
        day, month = self.periods()
        for period, budget in (month, tenant.tokens_per_month), (day, tenant.tokens_per_day):  # the longer wait first
            if budget and self._totals[period.name, tenant.name or ""] >= budget:
                spent = f"the budget of {budget} tokens a {period.unit} is spent"
                message = f"{spent}; it renews at {period.end:%Y-%m-%dT%H:%M:%SZ}"
                return Refusal(BUDGET_SPENT, message, period.end.timestamp() - self._clock(), 429, should_retry=False)
        return None

    def spend(self, tenant: Tenant, tokens: int) -> None:
        name = tenant.name or ""
        for period in self.periods():
            own = Account(period.name, name, self.gateway)
            self.counts[own] = self.untold[own] = self.unsaved[own] = self.counts.get(own, 0) + tokens
            self._totals[period.name, name] += tokens
        if self.refusal(tenant):
            self.on_spent()

    def merge(self, counts: Iterable[tuple[Account, int]]) -> None:
        """A period that is still to come is kept, since another gateway's clock may be ahead."""
        today = self.periods()[0].name
        for account, tokens in counts:
            more = tokens - self.counts.get(account, 0)
            if more > 0 and account.period >= today[: len(account.period)]:
                self.counts[account] = tokens
                self._totals[account.period, account.tenant] += more


def _periods_at(now: float) -> tuple[BudgetPeriod, BudgetPeriod]:
    day = datetime.fromtimestamp(now, UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    next_month = (day.replace(day=1) + timedelta(days=32)).replace(day=1)
    return BudgetPeriod("day", f"{day:%Y-%m-%d}", day + timedelta(days=1)), BudgetPeriod(
        "month", f"{day:%Y-%m}", next_month
    )
