"""Experiments in Redis.

    weir:experiments        a hash: experiment id -> {"v": 1, "data": Status}
    weir:experiments:ID     a hash: gateway id -> {"v": 1, "data": Ledger}

Tests of pools are kept likewise under weir:pool-experiments, where a release that knows no pools does not look.
Every gateway holds a copy of it all and writes back whatever Redis lacks, so an outage or an emptied Redis loses
nothing while one gateway lives.
"""

import logging
import secrets
import time
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar, cast

import msgspec

from gateway.experiment.history import Experiment, History, Status
from gateway.experiment.switchback.ledger import Ledger
from gateway.policies.loading import known_policy

if TYPE_CHECKING:
    from gateway.fleet.link import RedisLink

STATE_VERSION = 1
STRAGGLERS = 600.0  # seconds after an experiment's end for which its ledgers may still change

T = TypeVar("T")

log = logging.getLogger(__name__)


class Envelope(msgspec.Struct):
    v: int
    data: msgspec.Raw = msgspec.Raw(b"null")


class Store:
    def __init__(self, link: "RedisLink") -> None:
        self.reachable = False
        self._link = link
        self._indexes = link.key("experiments"), link.key("pool-experiments")
        self._gateway = secrets.token_hex(8)
        self._loaded: set[str] = set()
        self._unreadable: set[str] = set()

    async def exchange(self, history: History) -> None:
        try:
            stored = await self._read_statuses(history)
            for id, experiment in list(history.experiments.items()):
                if id not in self._unreadable:  # what a newer release wrote is not overwritten
                    await self._exchange_one(experiment, stored.get(id))
            self.reachable = True
        except self._link.ERRORS:
            self.reachable = False

    async def drop(self, ids: list[str]) -> None:
        self._loaded -= set(ids)
        with suppress(*self._link.ERRORS):
            client = await self._link.client()
            for index in self._indexes:
                await client.hdel(index, *ids)
                await client.delete(*(f"{index}:{id}" for id in ids))

    async def _read_statuses(self, history: History) -> dict[str, Status]:
        statuses, (policies, pools) = {}, self._indexes
        for id, row in (await self._rows(policies) | await self._rows(pools)).items():
            try:
                status = _decode(row, Status)
                for arm in () if status.plan.split else status.plan.arms:
                    known_policy(arm.policy or "")
            except ValueError as error:
                self._pass_over(id, error)
            else:
                history.merge(status, time.time())
                statuses[id] = status
                self._unreadable.discard(id)  # a reload may have brought its policy
        return statuses

    async def _exchange_one(self, experiment: Experiment, stored: Status | None) -> None:
        status, client = experiment.status, await self._link.client()
        index = self._indexes[status.plan.split is not None]
        key = f"{index}:{status.id}"
        if not stored:
            for gateway, ledger in list(experiment.others.items()):
                await client.hsetnx(key, gateway, _encode(ledger))
        if not stored or status.rank > stored.rank:
            await client.hset(index, status.id, _encode(status))
        settled = status.ended is not None and time.time() > status.ended + STRAGGLERS
        if stored and settled and status.id in self._loaded:
            return
        if experiment.own.slices:
            await client.hset(key, self._gateway, _encode(experiment.own))
        for gateway, row in (await self._rows(key)).items():
            if gateway != self._gateway:
                self._take_ledger(experiment, gateway, row)
        self._loaded.add(status.id)

    def _take_ledger(self, experiment: Experiment, gateway: str, row: bytes) -> None:
        try:
            experiment.others[gateway] = _decode(row, Ledger)
        except ValueError as error:
            self._pass_over(f"{experiment.status.id}:{gateway}", error)

    async def _rows(self, key: str) -> dict[str, bytes]:
        client = await self._link.client()
        rows = cast(dict[bytes, bytes], await client.hgetall(key))
        return {field.decode(errors="replace"): row for field, row in rows.items()}

    def _pass_over(self, name: str, error: ValueError) -> None:
        if name not in self._unreadable:
            self._unreadable.add(name)
            log.warning("experiment %s in Redis is left alone: %s", name, error)


def _encode(data: Status | Ledger) -> bytes:
    return msgspec.json.encode({"v": STATE_VERSION, "data": data})


def _decode(row: bytes, kind: type[T]) -> T:
    stored = msgspec.json.decode(row, type=Envelope)
    if stored.v > STATE_VERSION:
        raise ValueError(f"it has format version {stored.v} and this weir reads up to {STATE_VERSION}; upgrade weir")
    return msgspec.json.decode(stored.data, type=kind)
