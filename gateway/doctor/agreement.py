"""Whether the servers are alike enough to stand in for each other."""

from collections import defaultdict
from collections.abc import Callable

from gateway.doctor.findings import Examined, Finding, Level

# check, what is compared, how bad a difference is, what to change
COMPARISONS: list[tuple[str, Callable[[Examined], object], Level, str]] = [
    (
        "same model",
        lambda server: ", ".join(sorted(server.models)),
        "fail",
        "Start them with the same model and --served-model-name. If the mix is meant, check each model's on its own.",
    ),
    ("same context", lambda server: server.context, "fail", "Start them with the same --max-model-len."),
    (
        "same cache dtype",
        lambda server: server.cache_dtype,
        "warn",
        "Start them with the same --kv-cache-dtype, or answers will differ by replica.",
    ),
]


def compare(servers: list[Examined]) -> list[Finding]:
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
