"""A simulated fleet as the command line spells it: PROFILE[:REPLICAS][@SPEED]."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from gateway.core.errors import InputError
from loadtest.twin.profile import Profile, load_profile

MOST_REPLICAS = 1024
_SPELLING = re.compile(r"(.*?)(?::([^:@/]*))?(?:@([^:@/]*))?", re.DOTALL)


@dataclass(frozen=True)
class ReplicaSpec:
    profile: Profile
    speed: float = 1.0

    def with_flags(self, **flags: float | None) -> "ReplicaSpec":
        """The same replica, started with these fields of its profile changed. None changes nothing."""
        given = {name: value for name, value in flags.items() if value is not None}
        return ReplicaSpec(replace(self.profile, **given), self.speed)


def parse_fleet(texts: Iterable[str]) -> list[ReplicaSpec]:
    """One entry for each replica."""
    return [spec for text in texts for spec in _parse_group(text)]


def _parse_group(text: str) -> list[ReplicaSpec]:
    parts = _SPELLING.fullmatch(text)
    if parts is None or Path(text).is_file():
        return [ReplicaSpec(load_profile(text))]
    name, count, factor = parts.groups("1")
    try:
        replicas, speed = int(count), float(factor)
    except ValueError:
        raise InputError(f"{text!r} is not PROFILE[:REPLICAS][@SPEED], such as llama-8b-h100:4@1.7") from None
    if not 1 <= replicas <= MOST_REPLICAS:
        raise InputError(f"{text!r}: the number of replicas must be from 1 to {MOST_REPLICAS}")
    if not 0.001 <= speed <= 1000:
        raise InputError(f"{text!r}: the speed must be from 0.001 to 1000")
    return [ReplicaSpec(load_profile(name), speed)] * replicas
