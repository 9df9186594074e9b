"""Names in the configuration that lead to no replica, which only the replicas can tell."""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from gateway.config.schema import Config
from gateway.core.errors import suggestion
from gateway.core.names import Aliases

log = logging.getLogger(__name__)

INTERVAL = 0.5

Served = Mapping[str, Collection[str]]  # the names that a pool lists, if all its replicas have answered


class DeadEnd(NamedTuple):
    found: str
    change: str


def dead_ends(config: Config, served: Served) -> Iterator[DeadEnd]:
    pools = config.all_pools()
    for name, pool in pools.items():
        if pool.model and name in served and pool.model not in served[name]:
            yield _unserved(f"pools.{name}.model", "the pool does not serve", pool.model, served[name])
    for name, model in config.models.items():
        for key, listed in ("pools", model.pools), ("overflow", model.overflow):
            for each in listed:
                if each in served and not pools[each].model and name not in served[each]:
                    end = _unserved(f"models.{name}.{key}", f"the pool {each} does not serve", name, served[each])
                    yield end._replace(change=f"Correct the name, or set pools.{each}.model to the pool's own.")
    if any(not pool.external and name not in served for name, pool in pools.items()):
        return
    names = {name for listed in served.values() for name in listed}
    aliases, callable_names = Aliases(config.settings().models), set(names)
    for name, model in config.models.items():
        if model.pools or name in names:
            callable_names |= {name, *model.aliases}
        elif aliases.base_of(name) is None:
            place = f"models.{name}, and so its aliases" if model.aliases else f"models.{name}"
            yield _unserved(place, "no replica serves", name, names)
    for tenant, entry in config.tenants.items():
        for name in entry.models or ():
            if aliases.resolve(name, names.__contains__) not in callable_names and aliases.base_of(name) is None:
                yield _unserved(f"tenants.{tenant}.models", "no replica serves", name, callable_names)


def _unserved(place: str, words: str, name: str, known: Collection[str]) -> DeadEnd:
    found = f"{place}: {words} {name!r}; {suggestion(name, sorted(known))[:300]}"
    return DeadEnd(found, "Correct the name, or start a replica with it as --served-model-name.")


async def warn_of_dead_ends(config: Callable[[], Config], served: Callable[[], Served]) -> None:
    """Of each once, until the configuration changes."""
    judged: tuple[Config, Served] | None = None
    told: set[DeadEnd] = set()
    while True:
        if (now := (config(), served())) != judged:
            if judged and now[0] is not judged[0]:
                told.clear()
            judged = now
            for end in dead_ends(*now):
                if end not in told:
                    told.add(end)
                    log.warning("%s", end.found)
        await asyncio.sleep(INTERVAL)
