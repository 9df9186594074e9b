"""Runs experiments against the clock: switches arms, tallies requests, shares the results."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from hashlib import blake2b
from itertools import chain, count
from math import inf

import msgspec

from gateway.background import Background
from gateway.core.dispatcher import Dispatcher
from gateway.core.record import Record
from gateway.core.request import Request
from gateway.experiment.history import Conflict, Experiment, History
from gateway.experiment.split import results as split
from gateway.experiment.store import Store
from gateway.experiment.switchback.plan import Plan
from gateway.live_settings import AS_CONFIGURED, LiveSettings

SYNC_INTERVAL = 0.25

log = logging.getLogger(__name__)


class Experiments:
    def __init__(
        self, dispatcher: Dispatcher, settings: LiveSettings, background: Background, store: Store | None = None
    ) -> None:
        self.history = History()
        self.latest: Experiment | None = None  # the one that requests count toward, even just after its end
        self.settings, self.background = settings, background
        self._dispatcher, self._store = dispatcher, store
        self._plan: Plan | None = None
        self._news = ""

    @property
    def cut_off(self) -> bool:
        """Whether there is a Redis that the last exchange failed to reach."""
        return self._store is not None and not self._store.reachable

    def configure(self, plan: Plan | None) -> None:
        now = time.time()
        self.history.note_routing(self.settings.configured, self.settings.configured_weights, now)
        if plan != self._plan:
            self._plan = plan
            self._follow_config(plan, now)
        self._apply(now)

    def tally(self, record: Record, offered: bool, good: bool, request: Request | None = None) -> None:
        """Name the arm under which a request arrived, or to whose pool it was assigned, and count it there."""
        experiment, arrived = self.latest, record.time
        if not experiment or arrived is None:
            return
        plan, ended = experiment.status.plan, experiment.status.ended
        if arrived < experiment.own.since or (ended is not None and arrived >= ended):
            return
        if not plan.split:
            record.arm = plan.arm_at(arrived).name
            if offered:
                experiment.own.add(plan, arrived, record, good)
        elif request and (arm := _assigned_arm(plan, request)) is not None:
            record.arm = plan.arms[arm].name
            if offered:
                split.count(experiment.own, plan, arm, arrived, record, good and request.placement.pool == record.arm)

    async def start(self, plan: Plan) -> Experiment:
        await self.sync()
        if running := self.history.running():
            raise Conflict(f"experiment {running.status.id} is running; stop or promote it first")
        experiment = self.history.begin(secrets.token_hex(4), plan, time.time())
        await self._publish()
        return experiment

    async def stop(self, experiment: Experiment) -> None:
        self.history.stop(experiment, time.time())
        await self._publish()

    async def promote(self, experiment: Experiment, arm: int) -> None:
        self.history.promote(experiment, arm, time.time())
        await self._publish()

    async def sync(self) -> None:
        """Never raises, so that the admin API can show an experiment along with what keeps it from syncing."""
        with self.background.reporting("experiment-sync"):
            latest = self.latest
            if latest and (latest.own.unfinished or latest.own.written < (latest.status.ended or inf)):
                self._count_unfinished(latest)
            if self._store:
                await self._store.exchange(self.history)
            dropped = self.history.review(time.time())
            self._apply(time.time())
            self._announce()
            if self._store and dropped:
                await self._store.drop(dropped)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self.sync()  # a restarted gateway takes up a promotion before its first request
        self.background.start("experiment-switch", self._alternate)
        self.background.start("experiment-sync", self._keep_in_sync)
        try:
            yield
        finally:
            if self.latest:
                await self.sync()

    async def _publish(self) -> None:
        self._apply(time.time())
        await self.sync()

    async def _keep_in_sync(self) -> None:
        while True:
            await asyncio.sleep(SYNC_INTERVAL)
            await self.sync()

    async def _alternate(self) -> None:
        """Apart from `_keep_in_sync`, so that a slow Redis never delays a switch."""
        while True:
            now, running = time.time(), self.history.running()
            self._apply(now)
            to_switch = -now % running.status.plan.slice_s if running else SYNC_INTERVAL
            await asyncio.sleep(min(to_switch + 0.001, SYNC_INTERVAL))

    def _apply(self, now: float) -> None:
        running, in_force = self.history.running(), self.history.in_force()
        self.latest = running or next(iter(self.history.newest_first()), None)
        if running:
            plan = running.status.plan
            running.own.slice(plan.slice_at(now) * (2 if plan.split else 1))
        policy, weights, reasons = None, self.settings.configured_weights, []
        for status in (experiment.status for experiment in in_force):
            arm, weights = status.arm_at(now), status.over(weights)
            policy = policy if status.plan.split else arm
            reasons.append(f"{f'arm {arm.name}' if arm else 'the split'} of experiment {status.id} ({status.state})")
        self.settings.override(policy, weights, "; ".join(reasons) or AS_CONFIGURED)

    def _announce(self) -> None:
        if not self.latest:
            return
        status = self.latest.status
        news = f"experiment {status.id} ({status.plan.name}): {status.state}"
        if status.ended and self.history.in_force():
            news += f"; in force instead of the configured routing: {self.settings.reason}"
        if news != self._news:
            self._news = news
            log.log(logging.WARNING if status.state == "guardrail" else logging.INFO, "%s", news)

    def _follow_config(self, plan: Plan | None, now: float) -> None:
        """The id comes from the plan, so that gateways with one config, and one restarted, share one experiment."""
        running = self.history.running()
        if running and running.status.configured and running.status.plan != plan:
            self.history.stop(running, now)
        if plan:
            ended = {id for id, experiment in self.history.experiments.items() if experiment.status.ended}
            ids = (blake2b(msgspec.json.encode([plan, run]), digest_size=4).hexdigest() for run in count())
            self.history.begin(next(id for id in ids if id not in ended), plan, now, configured=True)

    def _count_unfinished(self, experiment: Experiment) -> None:
        plan, ledger, now = experiment.status.plan, experiment.own, time.time()
        offset, until = now - time.monotonic(), experiment.status.ended or inf
        arrivals = {r: at for r in unfinished(self._dispatcher) if ledger.since <= (at := r.arrived + offset) < until}
        if plan.split:
            arms = ((_assigned_arm(plan, request), arrived) for request, arrived in arrivals.items())
            split.count_unfinished(ledger, plan, ((arm, arrived) for arm, arrived in arms if arm is not None), now)
        else:
            ledger.count_unfinished(plan, arrivals.values(), now)


def unfinished(dispatcher: Dispatcher) -> Iterator[Request]:
    return chain(dispatcher.waiting, *(replica.requests for replica in dispatcher.replicas.values()))


def _assigned_arm(plan: Plan, request: Request) -> int | None:
    """Where it went instead is part of its outcome: the other pool's answers must not hide a failing one."""
    names, pool = [arm.name for arm in plan.arms], request.placement.assigned or request.placement.home
    return names.index(pool) if request.model == plan.model and pool in names else None
