"""The twin as a target."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil, inf, log2
from time import monotonic
from typing import Any

import msgspec

from gateway.core.record import Record
from gateway.core.request import Request
from gateway.core.settings import Settings
from gateway.fleet.offloading import GIB
from gateway.fleet.scrape import Scrape
from loadtest.known_error import KnownError, largest_error
from loadtest.live.progress import QUIET_S, Counts, ProgressLine, Watch
from loadtest.studies.engines import TimedScrape
from loadtest.studies.target import Run
from loadtest.twin.conditions import Conditions
from loadtest.twin.fleet import ReplicaSpec
from loadtest.twin.profile import MOST_HOST_GIB
from loadtest.twin.replica import SimReplica
from loadtest.twin.simulation import PLAIN, Simulation
from loadtest.workload.model import Workload

READINGS = 200  # in the arrival window


@dataclass(frozen=True)
class SimTarget:
    fleet: Sequence[ReplicaSpec]
    conditions: Conditions = PLAIN
    max_model_len: int | None = None
    routed = simulated = True
    live = False

    @property
    def label(self) -> str:
        kinds = [
            spec.profile.name + f"@{spec.speed:g}" * (spec.speed != 1) + " (estimated)" * bool(spec.profile.estimated)
            for spec in self.fleet
        ]
        return " + ".join(f"{kinds.count(kind)} x {kind}" for kind in dict.fromkeys(kinds))

    @property
    def model(self) -> str:
        return self.conditions.model or self.fleet[0].profile.name

    @property
    def replicas(self) -> int:
        return len(self.fleet)

    @property
    def gpus(self) -> int:
        return sum(spec.profile.gpus for spec in self.fleet)

    @property
    def estimated(self) -> KnownError | None:
        return largest_error(spec.profile.estimated for spec in self.fleet)

    @property
    def context_limit(self) -> int:
        longest = max(spec.profile.context_limit for spec in self.fleet)
        return min(longest, self.max_model_len or longest)

    def run(
        self, workload: Workload, settings: Settings, seed: int, label: str | None, watch: Watch | None = None
    ) -> Run:
        simulation = Simulation(workload, self.fleet, settings, seed, self.conditions)
        readings: list[TimedScrape] = []

        def read(now: float) -> None:
            readings.extend(TimedScrape(now, name, _page(replica)) for name, replica in simulation.replicas.items())

        simulation.every(max(workload.duration_s / READINGS, 0.05) if workload.duration_s < inf else 0.5, read)
        if watch:
            simulation.on_record.append(lambda record, *_: watch([record]))
        progress = _show_progress(simulation, label, workload)
        try:
            records = simulation.run()
        except KeyboardInterrupt:
            window_s = min(simulation.clock.now, workload.duration_s)
            return Run(
                simulation.records,
                window_s,
                interrupted=True,
                readings=readings,
                policy_errors=simulation.policy_errors,
            )
        finally:
            progress.clear()
        read(simulation.clock.now)
        return Run(records, workload.window(records), readings=readings, policy_errors=simulation.policy_errors)

    def with_host_cache(self, tokens: float) -> "tuple[SimTarget, int] | None":
        """A power of two, and at least twice what a replica holds now, since the host copies the GPU's blocks."""
        profiles = [spec.profile for spec in self.fleet]
        if not all(profile.kv_bytes_per_token for profile in profiles):
            return None
        needed = max(
            max(tokens / self.replicas, 2 * each.kv_tokens, 2 * each.host_tokens) * (each.kv_bytes_per_token or 0)
            for each in profiles
        )
        gib = min(2 ** max(ceil(log2(needed / GIB)), 0), MOST_HOST_GIB)
        return replace(self, fleet=[spec.with_flags(kv_offloading_size=gib) for spec in self.fleet]), gib

    def manifest(self) -> dict[str, Any]:
        return {
            "replicas": [{"profile": spec.profile.name, "speed": spec.speed} for spec in self.fleet],
            "profiles": {spec.profile.name: msgspec.json.decode(spec.profile.to_json()) for spec in self.fleet},
            "speed_noise": self.conditions.speed_noise,
        }


def _show_progress(simulation: Simulation, label: str | None, workload: Workload) -> ProgressLine:
    progress, counts, began = ProgressLine(label, workload), Counts(), monotonic()

    def show(record: Record, job: Request, now: float) -> None:
        counts.add(record.outcome)
        if monotonic() - began > QUIET_S:
            inflight = sum(replica.inflight for replica in simulation.replicas.values())
            counts.sent = counts.ok + counts.refused + counts.failed + inflight
            progress.show(counts, elapsed_s=now)

    if label:
        simulation.on_record.append(show)
    return progress


def _page(replica: SimReplica) -> Scrape:
    counters = replica.engine.scheduler.counters
    return Scrape(
        kv_usage=replica.engine.kv_usage,
        prompt_tokens=counters.prompt_tokens,
        generation_tokens=counters.generation_tokens,
    )
