"""A diagnosis, what it may be told beside the records, and what to do about each cause."""

from typing import Literal, NamedTuple

from msgspec import Struct

Cause = Literal[
    "healthy",
    "no_data",
    "prefill",
    "decode",
    "kv_cache",
    "lost_prefixes",
    "slow_replica",
    "tenant_burst",
    "gateway",
    "tester",
    "unreachable_slo",
    "failures",
    "tenant_limit",
    "bad_requests",
]


class Readings(NamedTuple):
    """What records do not hold, over the same time. None is unknown."""

    kv_usage: float | None = None  # of the fullest replica at its fullest, 0 to 1
    cache_hit_rate: float | None = None  # by the engines' counters, for records without `cached_tokens`
    loop_lag_s: float | None = None  # weir_loop_lag_seconds
    tester_cpu: float | None = None  # of a core, for its busiest process
    tester_behind: bool = False  # by the tester's own account; send lag is in the records


class CommandWords(NamedTuple):
    """The options that name this traffic and this fleet in a command, quoted for a shell."""

    workload: str = "--trace LOG"
    load: str = ""  # such as `--rate 5`
    alone: str = "--concurrency 1 --limit 50"  # a load that leaves a replica idle
    fleet: str = ""  # by default `--sim PROFILE:N`, for the replicas in the records
    log: str = "LOG"


class Diagnosis(Struct, kw_only=True):
    """Every text is plain, and may hold names that callers chose."""

    cause: Cause
    finding: str  # one sentence
    evidence: list[str] = []
    advice: str = ""
    command: str = ""
    model: str | None = None  # the one with the most misses, which the rest is about
    culprit: str | None = None  # a replica or a tenant
    start: float | None = None  # of the arrivals that fared worst, by the records' `time` or else `arrival_s`
    end: float | None = None

    @property
    def fault(self) -> bool:
        return self.cause not in ("healthy", "no_data")


class Remedy(NamedTuple):
    advice: str
    command: str = ""  # with the fields of a CommandWords, and `slo`


_TUNE = "weir tune {workload} {fleet} {slo}"
_DOCTOR = "weir doctor --config weir.yaml"
_USAGE = "weir usage {log} --by tenant"

REMEDIES: dict[Cause, Remedy] = {
    "prefill": Remedy("Find a better batch size for these prompts. If there is none, add replicas.", _TUNE),
    "decode": Remedy("Find a better limit on sequences. If there is none, add replicas or shorten answers.", _TUNE),
    "kv_cache": Remedy("Make room with --kv-cache-dtype fp8, more GPUs for each replica, or more replicas.", _TUNE),
    "lost_prefixes": Remedy(
        "Route by prefix, as slack does. If it already does, enlarge the cache with vLLM's --kv-offloading-size.",
        "weir compare {workload} {load} {fleet} {slo} --policy slack --policy cache-aware --policy round-robin",
    ),
    "slow_replica": Remedy(
        "Check its GPU, its flags and any traffic that passes the gateway by, or drain it.", _DOCTOR
    ),
    "tenant_burst": Remedy(
        "Give that tenant `max_inflight`, `tokens_per_minute` or a class of lower priority.", _USAGE
    ),
    "gateway": Remedy("Raise the limit that was reached, or give the gateway more CPU or more instances.", _DOCTOR),
    "tester": Remedy(
        "Use more --processes, or a machine with idle cores.",
        "weir bench {workload} {load} {slo} --url URL --processes 4",
    ),
    "unreachable_slo": Remedy(
        "More replicas will not help. Ease the limit, let it grow with the prompt as in ttft=1s+60ms/1k, or use faster"
        " replicas. This shows what an idle one can do.",
        "weir bench {workload} {alone} {fleet} {slo}",
    ),
    "failures": Remedy("Check the replicas and their logs.", _DOCTOR),
    "tenant_limit": Remedy("Raise the tenant's limit in the configuration, or have it send less.", _USAGE),
    "bad_requests": Remedy("Check the callers' key, model name and requests against the configuration.", _DOCTOR),
}
