"""From the name that a caller asks for to a model, from a model to a pool, and from a replica to its server."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from math import log
from typing import Literal

from xxhash import xxh3_64_intdigest

DEFAULT_POOL = "default"  # of the top-level backends
_ADAPTER = re.compile(r"\w[\w.-]{0,127}(/\w[\w.-]{0,127})?", re.ASCII)  # vLLM joins it to a folder's path unchecked

Api = Literal["chat", "completions", "responses", "messages", "embeddings", "rerank", "audio"]


@dataclass(frozen=True, slots=True)
class PoolSpec:
    model: str | None = None  # the name to send upstream
    external: bool = False
    apis: frozenset[Api] = frozenset()  # that an external pool speaks
    max_inflight: int | None = None  # per backend
    providers: tuple[str, ...] = ()  # an external pool's backends


@dataclass(frozen=True, slots=True)
class ModelSpec:
    aliases: tuple[str, ...] = ()
    pools: Mapping[str, float] = field(default_factory=dict)  # weights; without any, the first pool that serves it
    overflow: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()  # patterns for those that its replicas load on first use


class Aliases:
    def __init__(self, models: Mapping[str, ModelSpec]) -> None:
        pairs = [(alias, name) for name, model in models.items() for alias in model.aliases]
        self.exact = {alias: name for alias, name in pairs if "*" not in alias}
        pairs.sort(key=lambda pair: -len(pair[0].replace("*", "")))  # the most specific first
        patterns = [(alias.split("*"), name) for alias, name in pairs if "*" in alias]
        self._models = models
        self._by_pattern = lru_cache(maxsize=64)(partial(_first_match, patterns))
        adapters = [(pattern, name) for name, model in models.items() for pattern in model.adapters]
        adapters.sort(key=lambda pair: -len(pair[0].replace("*", "")))
        self._adapters = [(pattern.split("*"), name) for pattern, name in adapters]

    def base_of(self, name: str) -> str | None:
        """The model whose replicas may be asked to load this adapter."""
        if not self._adapters or not _ADAPTER.fullmatch(name):
            return None
        return _first_match(self._adapters, name)

    def resolve(self, name: str, served: Callable[[str], bool]) -> str:
        """An exact alias beats a served name, which beats a pattern."""
        if name in self.exact:
            return self.exact[name]
        if name in self._models or served(name):
            return name
        return self._by_pattern(name) or name


def _first_match(patterns: list[tuple[list[str], str]], name: str) -> str | None:
    return next((model for pieces, model in patterns if _matches(pieces, name)), None)


def _matches(pieces: list[str], name: str) -> bool:
    """In one pass, where a regular expression could backtrack."""
    if len(pieces) == 1:
        return name == pieces[0]
    first, *middle, last = pieces
    at = len(first)
    for piece in middle:
        if (at := name.find(piece, at)) < 0:
            return False
        at += len(piece)
    return name.startswith(first) and name.endswith(last) and at <= len(name) - len(last)


def ranked(weights: Mapping[str, float], key: str) -> list[str]:
    """Weighted rendezvous hashing: each pool is first for its share of keys, and so is it among any that are left.

    When one weight changes, keys move only to or from that pool.
    """

    def distance(pool: str) -> float:
        return -log((xxh3_64_intdigest(f"{pool} {key}".encode()) + 1) / 2**64) / weights[pool]

    return sorted(filter(weights.__getitem__, weights), key=distance)


def names_in(pool: str, pools: Mapping[str, PoolSpec], models: Mapping[str, ModelSpec]) -> dict[str, str]:
    """The models that list a pool, each with the name that the pool knows it by."""
    own = pools[pool].model if pool in pools else None
    return {name: own or name for name, model in models.items() if pool in model.pools or pool in model.overflow}


def server_of(replica: str) -> str:
    """A replica's name without its rank."""
    return replica.partition("#")[0]
