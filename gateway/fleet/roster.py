"""The list of replicas, from the configuration, DNS and the admin API."""

import asyncio
import logging
import socket
from collections.abc import Iterable, Iterator
from dataclasses import replace

from gateway.background import pause
from gateway.core.errors import InputError
from gateway.core.names import server_of
from gateway.fleet.backend import Source, parse_backend
from gateway.fleet.fleet import Fleet

log = logging.getLogger(__name__)

DNS_INTERVAL = 1.0


class NoSuchReplica(InputError):
    pass


class Roster:
    """What the admin API changed outlasts a reload, but not the process."""

    def __init__(self, fleet: Fleet) -> None:
        self.resolved = False  # every name has been looked up once
        self._fleet = fleet
        self._configured: list[Source] = []
        self._added: dict[str, Source] = {}
        self._drained: set[str] = set()
        self._addresses: dict[str, list[str]] = {}  # by host name; empty if it has never resolved
        self._unresolved: set[str] = set()
        self._changed = asyncio.Event()
        fleet.on_departure.append(self._drained.discard)  # another pod may get its address

    def configure(self, sources: Iterable[Source]) -> None:
        self._configured = list(sources)
        self._publish()

    def add(self, source: Source) -> None:
        self._added[source.backend.name] = source
        self._publish()

    def remove(self, url: str) -> None:
        """Its requests in flight finish first."""
        name = parse_backend(url).name
        if name not in self._added:
            self._matching(url)
            raise InputError(f"{name} comes from the configuration or DNS; remove it there, or drain it")
        del self._added[name]
        self._publish()

    def drain(self, url: str) -> None:
        self._drained.update(self._matching(url))
        self._publish()

    def resume(self, url: str) -> None:
        self._drained.difference_update(self._matching(url))
        self._publish()

    async def run(self) -> None:
        while True:
            self._changed.clear()
            hosts = self._hosts()
            await asyncio.gather(*map(self._look_up, hosts))
            self._addresses = {host: self._addresses[host] for host in hosts}
            self.resolved = True
            self._publish(wake=False)
            await pause(DNS_INTERVAL if hosts else None, unless=self._changed)

    async def _look_up(self, host: str) -> None:
        try:
            self._addresses[host] = await asyncio.to_thread(addresses_of, host)
            self._unresolved.discard(host)
        except OSError as error:
            kept = self._addresses.setdefault(host, [])
            if host not in self._unresolved:
                self._unresolved.add(host)
                log.warning("cannot look up %s (%s); keeping its last %d addresses", host, error, len(kept))

    def _publish(self, wake: bool = True) -> None:
        # Until a new name has been looked up the old list stands, so that moving to DNS leaves no gap.
        if not self._hosts() - self._addresses.keys() or not self.resolved:
            self._fleet.assign(self._sources(), self._drained)
        if wake:
            self._changed.set()

    def _entries(self) -> list[Source]:
        return [*self._configured, *self._added.values()]

    def _hosts(self) -> set[str]:
        return {source.backend.host for source in self._entries() if source.backend.from_dns}

    def _sources(self) -> Iterator[Source]:
        """Named servers come last, so that an entry for one address overrides the DNS entry that covers it."""
        for source in self._entries():
            if source.backend.from_dns:
                for address in self._addresses.get(source.backend.host, ()):
                    yield replace(source, backend=source.backend.at(address))
        yield from (source for source in self._entries() if not source.backend.from_dns)

    def _matching(self, name: str) -> list[str]:
        """A server's URL stands for all of its ranks."""
        url, mark, rank = name.partition("#")
        wanted = parse_backend(url).name + mark + rank
        names = [row.name for row in self._fleet.status() if wanted in (row.name, server_of(row.name))]
        if not names:
            raise NoSuchReplica(f"there is no replica {wanted}; GET /admin/replicas lists them")
        return names


def addresses_of(host: str) -> list[str]:
    """IPv4 if it has any, because a dual-stack pod would otherwise count as two replicas."""
    records = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    preferred = [record for record in records if record[0] == socket.AF_INET] or records
    if not preferred:
        raise OSError("no addresses")
    return sorted({str(record[4][0]) for record in preferred})
