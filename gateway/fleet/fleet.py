"""The replicas: which there are, which are in rotation, and what the data path asks about them."""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from time import monotonic
from typing import Literal

from gateway.background import Background
from gateway.core.dispatcher import Dispatcher
from gateway.core.names import names_in
from gateway.core.request import Request
from gateway.fleet.backend import Backend, Source
from gateway.fleet.health import in_rotation
from gateway.fleet.member import Member, ReplicaStatus
from gateway.fleet.ranks import takes_rank
from gateway.fleet.relisting import Relisting
from gateway.fleet.scrape import Card
from gateway.fleet.server import Server
from gateway.fleet.stalls import Stalls
from gateway.fleet.trial import trial

log = logging.getLogger(__name__)

CHECK_INTERVAL = 0.25
TRIAL_TIMEOUT = 2.0  # a caller may be waiting for it

Failure = Literal["connect", "error", "stall", "model"]


class Fleet:
    def __init__(self, dispatcher: Dispatcher, background: Background, stall_timeout: float) -> None:
        self.abandon: Callable[[Request, str], None] = lambda request, reason: None  # the data path's
        self.stalls = Stalls(stall_timeout, self._refresh, background, lambda *args: self.abandon(*args))
        self.clock = background.clock
        self.on_departure: list[Callable[[str], None]] = []
        self.providers: dict[str, Backend] = {}  # of external pools, which are neither probed nor scraped
        self._dispatcher, self._background = dispatcher, background
        self._sources: dict[str, Source] = {}
        self._drained: Collection[str] = ()
        self._servers: dict[str, Server] = {}  # by URL
        self._members: dict[str, Member] = {}  # by name
        self._watches: dict[str, asyncio.Task[None]] = {}  # by URL
        self._trials: dict[tuple[Member, str], asyncio.Task[bool]] = {}  # under way, by model
        self._relisting = Relisting(self._servers.values())
        self._models: set[str] = set()  # of all members, in rotation or not, and those that list pools
        self._was_ready = False

    def assign(self, sources: Iterable[Source], drained: Collection[str] = ()) -> None:
        """Set the whole list. `drained` names replicas that stay listed and get no new requests."""
        self._sources = {source.backend.url: source for source in sources}
        self._drained = drained
        self._refresh()

    async def run(self) -> None:
        while True:
            for server in list(self._servers.values()):
                for member in list(server.members):
                    self.stalls.check(member, server.prober, self._members.values(), monotonic())
                server.check_silence()
            self._refresh()
            await asyncio.sleep(CHECK_INTERVAL)

    @property
    def looked_at(self) -> bool:
        return all(server.looked_at for server in self._servers.values())

    @property
    def ready(self) -> bool:
        return any(member.serving for member in self._members.values()) or bool(self.providers)

    @property
    def complete(self) -> bool:
        """Whether every replica's models are known."""
        return bool(self._servers or self.providers) and all(server.cards for server in self._servers.values())

    def knows(self, model: str) -> bool:
        return model in self._models

    def models(self) -> list[Card]:
        """Of cards with one name, that with the longest context, since a long prompt goes where it fits."""
        serving = [member for member in self._members.values() if member.serving]
        serving.sort(key=lambda member: member.replica.max_model_len or 0)
        cards = {card["id"]: card for member in serving for card in member.offered()}
        for name, spec in self._dispatcher.settings.models.items():
            if any(map(self._dispatcher.steering.is_external, (*spec.pools, *spec.overflow))):
                cards.setdefault(name, {"id": name, "object": "model", "created": 0, "owned_by": "weir"})
        return list(cards.values())

    def served(self) -> dict[str, set[str]]:
        """The names that each pool lists, if all its replicas have listed theirs."""
        names: dict[str, set[str]] = {}
        for member in self._members.values():
            names.setdefault(member.replica.pool, set()).update(member.models)
        silent = {member.replica.pool for member in self._members.values() if not member.cards}
        return {pool: listed for pool, listed in names.items() if pool not in silent}

    def status(self) -> list[ReplicaStatus]:
        resident, now = self._dispatcher.predictor.resident_sessions, monotonic()
        return [member.status(resident(member.replica, now)) for member in self._members.values()]

    def backend(self, replica: str) -> Backend:
        return self._members[replica].backend

    def takes_rank(self, replica: str, path: str) -> bool:
        return takes_rank(path, self._server_of(self._members[replica]).release)

    def engines(self, replica: str) -> int:
        """The data-parallel ranks of its server, or 0 if it is not of the fleet."""
        server = self._server_of(member) if (member := self._members.get(replica)) else None
        return max(len(server.engines), len(server.members)) if server else 0

    def generated(self, replica: str) -> float:
        """When its own counters last showed work."""
        return member.progress.generated if (member := self._members.get(replica)) else 0.0

    def succeeded(self, replica: str) -> None:
        if member := self._members.get(replica):
            member.health.succeeded()
            member.progress.advance(monotonic())

    def failed(self, replica: str, kind: Failure) -> None:
        """In a way that no request can cause."""
        if (member := self._members.get(replica)) is None:
            return
        if kind == "model":
            self._relisting.next_round()
        elif kind == "stall":
            self.stalls.stream_stalled(member, self._server_of(member).prober, monotonic())
        else:
            before = member.health.state
            member.health.failed(monotonic())
            if kind == "connect" and before == "up":
                self._server_of(member).probe_now()
            if member.health.state != before:
                self._refresh()

    def doubt(self, replica: str, model: str, *, overloaded: bool) -> bool:
        """It failed a request in a way that a bad one can cause. Whether that is noted against it."""
        member = self._members.get(replica)
        if member is None or (overloaded and _busy(member)):
            return False
        if member.health.doubted():
            self.put_on_trial(replica, model)
        return True

    def outdone(self, replica: str, by: str) -> None:
        """What it failed, another has served. That proves the request good only if the two are alike."""
        member, other = self._members.get(replica), self._members.get(by)
        if member and other:
            one, two = member.replica, other.replica
            self._confirm(member, int(one.pool == two.pool and one.max_model_len == two.max_model_len))

    def put_on_trial(self, replica: str, model: str) -> asyncio.Task[bool]:
        """Whether it serves a good request. Callers share a trial, and one that it fails confirms every doubt."""
        key = self._members[replica], model
        if key not in self._trials:
            self._trials[key] = asyncio.create_task(self._try(*key, self._server_of(key[0])))
        return self._trials[key]

    def missed(self) -> asyncio.Future[None]:
        """Done once a model that was loaded just now would be known."""
        return self._relisting.next_round()

    async def _try(self, member: Member, model: str, server: Server) -> bool:
        try:
            answer = await trial(member.backend, member.names.get(model, model), server.prober, TRIAL_TIMEOUT)
        finally:
            del self._trials[member, model]
        overloaded = answer.status in (429, 503)
        if (overloaded or answer.failed) and not (answer.inconclusive or (overloaded and _busy(member))):
            self._confirm(member, member.health.doubts)
        return answer.status == 200

    def _confirm(self, member: Member, doubts: int) -> None:
        before = member.health.state
        member.health.confirm(doubts, monotonic())
        if member.health.state != before:
            self._refresh()

    def _server_of(self, member: Member) -> Server:
        return self._servers[member.backend.url]

    def _refresh(self) -> None:
        self._enlist()
        self._rotate()
        for member in list(self._members.values()):
            if member.leaving and member.replica.draining and not member.replica.requests:
                self._remove(member)
        self._models = {model for member in self._members.values() for model in member.replica.models}
        self._models.update(
            name for name, spec in self._dispatcher.settings.models.items() if spec.pools or spec.overflow
        )

    def _enlist(self) -> None:
        listed, settings = set(), self._dispatcher.settings
        for url, source in self._sources.items():
            names = names_in(source.pool, settings.pools, settings.models)
            if url not in self._servers:
                self._servers[url] = Server(source, self._dispatcher, self.clock, self._refresh)
                self._watches[url] = self._background.start("replica", self._servers[url].watch)
            server = self._servers[url]
            server.source = source
            for backend in _replicas_of(server):
                listed.add(backend.name)
                if backend.name not in self._members:
                    self._members[backend.name] = Member(backend, self._dispatcher.add_replica(backend.name, ()))
                    server.adopt(self._members[backend.name])
                self._members[backend.name].backend = backend
                self._members[backend.name].join(source.pool, names)
        for name, member in self._members.items():
            member.leaving = name not in listed

    def _rotate(self) -> None:
        successors_known = self.looked_at  # until then those that leave keep serving, so a swap has no gap
        for name, member in self._members.items():
            gone = member.leaving and (successors_known or member.replica.draining)
            member.replica.draining = gone or name in self._drained or self._server_of(member).source.draining
        states = {name: (member.health.state, member.replica.models) for name, member in self._members.items()}
        chosen = in_rotation(states, {name for name, member in self._members.items() if member.replica.draining})
        for name, member in self._members.items():
            if name in chosen and not member.replica.usable and self._was_ready:
                member.replica.eased = monotonic()
            member.replica.usable = name in chosen
            member.announce()
        self._was_ready |= successors_known and bool(chosen)

    def _remove(self, member: Member) -> None:
        name, server = member.replica.name, self._server_of(member)
        del self._members[name]
        self._dispatcher.remove_replica(name)
        server.members.remove(member)
        self.stalls.forget(member)
        if not server.members:
            del self._servers[member.backend.url]
            self._watches.pop(member.backend.url).cancel()
        log.info("replica %s has left", name)
        for callback in self.on_departure:
            callback(name)


def _busy(member: Member) -> bool:
    """Overload is no fault in a replica that has our other requests. An empty one is paused or taken by others."""
    return len(member.replica.requests) > 1


def _replicas_of(server: Server) -> list[Backend]:
    backend, ranks = server.source.backend, server.source.ranks
    engines = server.engines if ranks == "auto" else range(ranks)
    return [replace(backend, rank=rank) for rank in engines] if len(engines) > 1 else [backend]
