"""A simulated fleet as the command line spells it: PROFILE[:REPLICAS][@SPEED][+HOSTGiB]."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from gateway.core.errors import InputError
from loadtest.twin.profile import MOST_HOST_GIB, Profile, load_profile

MOST_REPLICAS = 1024
_SPELLING = re.compile(r"(.*?)(?::([^:@/]*?))?(?:@([^:@/]*?))?(?:\+([^:@/+]*)GiB)?", re.DOTALL)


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
    name, count, factor, size = parts.groups("1")
    try:
        replicas, speed, host_gib = int(count), float(factor), None if parts[4] is None else float(size)
    except ValueError:
        spelling = "PROFILE[:REPLICAS][@SPEED][+HOSTGiB], such as llama-8b-h100:4@1.7 or llama-8b-h100:4+128GiB"
        raise InputError(f"{text!r} is not {spelling}") from None
    if not 1 <= replicas <= MOST_REPLICAS:
        raise InputError(f"{text!r}: the number of replicas must be from 1 to {MOST_REPLICAS}")
    if not 0.001 <= speed <= 1000:
        raise InputError(f"{text!r}: the speed must be from 0.001 to 1000")
    if not 0 <= (host_gib or 0) <= MOST_HOST_GIB:
        raise InputError(f"{text!r}: the host's cache must be from 0 to {MOST_HOST_GIB} GiB")
    return [ReplicaSpec(load_profile(name), speed).with_flags(kv_offloading_size=host_gib)] * replicas
