"""Whether the servers are alike enough to stand in for each other."""

from collections import defaultdict
from collections.abc import Callable

from gateway.core.pool import overlapping
from gateway.doctor.findings import Examined, Finding, Level

# check, what is compared, how bad a difference is, what to change
COMPARISONS: list[tuple[str, Callable[[Examined], object], Level, str]] = [
    (
        "same model",
        lambda server: ", ".join(sorted(server.models)),
        "warn",
        "Start them with the same --served-model-name, or a name that some lack will load only the others.",
    ),
    ("same context", lambda server: server.context, "fail", "Start them with the same --max-model-len."),
    (
        "same cache dtype",
        lambda server: server.cache_dtype,
        "warn",
        "Start them with the same --kv-cache-dtype, or answers will differ by replica.",
    ),
]


def compare(pool: list[Examined]) -> list[Finding]:
    """Servers that have no name in common never stand in for each other."""
    groups = overlapping(frozenset(server.models) for server in pool)
    findings = [
        finding for names in groups for finding in _differences([each for each in pool if names & set(each.models)])
    ]
    if len(groups) > 1:
        listed = "; ".join(", ".join(sorted(names)) for names in groups)
        findings.append(Finding("ok", "models", f"{len(groups)} models, each compared on its own: {listed}"))
    return findings


def _differences(servers: list[Examined]) -> list[Finding]:
    findings = []
    for check, read, level, change in COMPARISONS:
        holders: dict[object, list[str]] = defaultdict(list)
        for server in servers:
            if value := read(server):
                holders[value].append(server.url)
        if len(holders) > 1:
            found = "; ".join(f"{value} on {', '.join(urls)}" for value, urls in holders.items())
            findings.append(Finding(level, check, f"they differ: {found}", change))
        else:
            findings += [Finding("ok", check, str(value)) for value, urls in holders.items() if len(urls) > 1]
    return findings
