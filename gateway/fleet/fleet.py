"""The replicas: which there are, which are in rotation, and what the data path asks about them."""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from time import monotonic
from typing import Literal

from gateway.core.dispatcher import Dispatcher
from gateway.core.replica import Replica
from gateway.fleet.backend import Backend, Source
from gateway.fleet.health import in_rotation
from gateway.fleet.member import Member, ReplicaStatus
from gateway.fleet.scrape import Card
from gateway.fleet.server import Server
from gateway.fleet.stalls import examine, held_jobs, stalled_for

log = logging.getLogger(__name__)

CHECK_INTERVAL = 0.25
RESCUE_AFTER = 2.0  # of quiet on a replica that is down; one that shuts down gracefully keeps advancing
RELIST_WAIT = 1.0
RELIST_GAP = 0.02  # for each server, so that requests for unknown models cannot flood the fleet

Failure = Literal["connect", "reset", "error", "overload", "stall", "model"]


class Fleet:
    def __init__(self, dispatcher: Dispatcher, stall_timeout: float = 30.0) -> None:
        self.stall_timeout = stall_timeout
        self.on_departure: list[Callable[[str], None]] = []
        self._dispatcher = dispatcher
        self._sources: dict[str, Source] = {}
        self._drained: Collection[str] = ()
        self._servers: dict[str, Server] = {}  # by URL
        self._members: dict[str, Member] = {}  # by name
        self._tasks = asyncio.TaskGroup()
        self._running: dict[Server | Member, asyncio.Task[None]] = {}  # watches and examinations
        self._relisting: asyncio.Task[None] | None = None
        self._next_relisting = 0.0
        self._was_ready = False

    def assign(self, sources: Iterable[Source], drained: Collection[str] = ()) -> None:
        """Set the whole list. `drained` names replicas that stay listed and get no new requests."""
        self._sources = {source.backend.url: source for source in sources}
        self._drained = drained
        self._refresh()

    async def run(self) -> None:
        async with self._tasks:
            while True:
                self._check(monotonic())
                await asyncio.sleep(CHECK_INTERVAL)

    @property
    def looked_at(self) -> bool:
        return all(server.looked_at for server in self._servers.values())

    @property
    def ready(self) -> bool:
        return any(member.serving for member in self._members.values())

    @property
    def complete(self) -> bool:
        """Whether every replica's models are known."""
        return bool(self._servers) and all(server.cards for server in self._servers.values())

    def knows(self, model: str) -> bool:
        return any(model in member.replica.models for member in self._members.values())

    def models(self) -> list[Card]:
        """Of cards with one name, that with the longest context, since a long prompt goes where it fits."""
        serving = [member for member in self._members.values() if member.serving]
        serving.sort(key=lambda member: member.replica.max_model_len or 0)
        return list({card["id"]: card for member in serving for card in member.cards}.values())

    def status(self) -> list[ReplicaStatus]:
        return [member.status() for member in self._members.values()]

    def backend(self, replica: Replica) -> Backend:
        return self._members[replica.name].backend

    def succeeded(self, replica: Replica) -> None:
        if member := self._members.get(replica.name):
            member.health.succeeded()
            member.progress.advance(monotonic())

    def failed(self, replica: Replica, kind: Failure) -> None:
        member = self._members.get(replica.name)
        # Overload is no fault in a replica that has our other requests. An empty one is paused or taken by others.
        if member is None or (kind == "overload" and len(replica.jobs) > 1):
            return
        if kind == "model":
            self.missed("")
        elif kind == "stall":
            self._suspect_stall(member)
        else:
            before = member.health.state
            member.health.failed(monotonic())
            if kind == "connect" and before == "up":
                self._servers[member.backend.url].probe_now()
            if member.health.state != before:
                self._refresh()

    def missed(self, model: str) -> asyncio.Future[None]:
        """List the models again, in case an adapter was just loaded. Callers share one round."""
        if self._relisting is None:
            self._relisting = self._tasks.create_task(self._relist())
        return asyncio.shield(self._relisting)

    async def _relist(self) -> None:
        await asyncio.sleep(self._next_relisting - monotonic())
        self._relisting = None  # a later miss needs a listing that starts after it
        self._next_relisting = monotonic() + min(RELIST_GAP * len(self._servers), RELIST_WAIT / 2)
        reachable = [s for s in self._servers.values() if any(member.replica.usable for member in s.members)]
        if reachable:
            await asyncio.wait([self._tasks.create_task(s.list_models()) for s in reachable], timeout=RELIST_WAIT / 2)

    def _check(self, now: float) -> None:
        for server in self._servers.values():
            if server not in self._running:
                self._running[server] = self._tasks.create_task(server.watch())
        for member in list(self._members.values()):
            stalled = stalled_for(member, now)
            if stalled > RESCUE_AFTER and member.health.state == "down":
                self._rescue(member)
            if stalled > self.stall_timeout:
                self._examine(member)
        for server in self._servers.values():
            server.check_silence()
        self._refresh()

    def _suspect_stall(self, member: Member) -> None:
        """The stream that timed out is gone, but it was held for the whole timeout."""
        now = monotonic()
        stalled_for(member, now)
        if now - member.progress.advanced > self.stall_timeout - 2 * CHECK_INTERVAL:
            self._examine(member)

    def _examine(self, member: Member) -> None:
        def froze() -> None:
            self._refresh()
            for job in held_jobs(member):
                if not job.events:
                    job.owner.abandon("replica_frozen")

        if member not in self._running or self._running[member].done():
            prober = self._servers[member.backend.url].prober
            self._running[member] = self._tasks.create_task(examine(member, prober, self.stall_timeout, froze))

    def _rescue(self, member: Member) -> None:
        elsewhere = {model for other in self._members.values() if other.serving for model in other.replica.models}
        for job in list(member.replica.jobs):
            if not job.events and not job.pinned and job.model in elsewhere:
                job.owner.abandon("replica_dead")

    def _refresh(self) -> None:
        self._enlist()
        self._rotate()
        for member in list(self._members.values()):
            if member.leaving and member.replica.draining and not member.replica.jobs:
                self._remove(member)

    def _enlist(self) -> None:
        listed = set()
        for url, source in self._sources.items():
            server = self._servers.get(url) or Server(source, self._dispatcher, self._refresh)
            self._servers[url], server.source = server, source
            for backend in _replicas_of(server):
                listed.add(backend.name)
                if backend.name not in self._members:
                    self._members[backend.name] = Member(backend, self._dispatcher.add_replica(backend.name, ()))
                    server.adopt(self._members[backend.name])
                self._members[backend.name].backend = backend
        for name, member in self._members.items():
            member.leaving = name not in listed

    def _rotate(self) -> None:
        successors_known = self.looked_at  # until then those that leave keep serving, so a swap has no gap
        for name, member in self._members.items():
            gone = member.leaving and (successors_known or member.replica.draining)
            member.replica.draining = gone or name in self._drained or self._servers[member.backend.url].source.draining
        states = {name: (member.health.state, member.replica.models) for name, member in self._members.items()}
        chosen = in_rotation(states, {name for name, member in self._members.items() if member.replica.draining})
        for name, member in self._members.items():
            if name in chosen and not member.replica.usable and self._was_ready:
                member.replica.eased = monotonic()
            member.replica.usable = name in chosen
            member.announce()
        self._was_ready |= successors_known and bool(chosen)

    def _remove(self, member: Member) -> None:
        name, server = member.replica.name, self._servers[member.backend.url]
        del self._members[name]
        self._dispatcher.remove_replica(name)
        server.members.remove(member)
        self._stop_watching(member)
        if not server.members:
            self._stop_watching(self._servers.pop(member.backend.url))
        log.info("replica %s has left", name)
        for callback in self.on_departure:
            callback(name)

    def _stop_watching(self, watched: Server | Member) -> None:
        if task := self._running.pop(watched, None):
            task.cancel()


def _replicas_of(server: Server) -> list[Backend]:
    backend, ranks = server.source.backend, server.source.ranks
    engines = server.engines if ranks == "auto" else range(ranks)
    return [replace(backend, rank=rank) for rank in engines] if len(engines) > 1 else [backend]
