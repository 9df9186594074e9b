"""A freshly started router in front of replicas, and `weir bench` run against it."""

import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec

from benchmarks.cpu.replica import MODEL
from benchmarks.cpu.routers import Launcher
from gateway.core.durations import format_wait
from gateway.core.settings import Settings
from loadtest.studies.summary import Summary

Front = str | Settings  # "direct", a Rust router's name with any flags, or weir with these settings


@contextmanager
def in_front(
    front: Front, backends: Sequence[str], folder: Path, peers: Path, gateways: int = 1
) -> Iterator[list[str]]:
    """Yields the URLs to send load to. Several gateways share a Redis of their own."""
    folder.mkdir(parents=True, exist_ok=True)
    launcher = Launcher(folder, backends)
    with ExitStack() as stack:
        if front == "direct":
            yield list(backends)
        elif isinstance(front, str):
            name, *flags = front.split()
            yield [stack.enter_context(launcher.rust(name, peers, *flags)).url]
        else:
            config: dict[str, object] = {"policy": front.policy, "slo": str(front.slo), "shedding": front.shedding}
            config["session_wait"] = format_wait(front.session_wait)
            if front.queue_timeout:
                config |= {"max_inflight": front.max_inflight, "queue_timeout": f"{front.queue_timeout}s"}
            if gateways > 1:
                config["redis"] = stack.enter_context(launcher.redis())
            yield [stack.enter_context(launcher.weir("weir", config)).url for _ in range(gateways)]


def bench(urls: Sequence[str], out: Path, *flags: object, timeout_s: float = 600) -> Summary:
    targets = [f"--url={url}" for url in urls]
    command = [sys.executable, "-m", "weir", "bench", *targets, "--model", MODEL, "--out", out, *flags]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=timeout_s)
    if done.returncode:
        raise RuntimeError(f"weir bench failed:\n{done.stderr[-2000:]}")
    (out / "terminal.txt").write_text(done.stdout)
    return msgspec.convert(json.loads((out / "summary.json").read_text()), Summary)


def cell(summary: Summary) -> str:
    """Attainment, with token attainment beside it."""
    return f"{summary.attainment:.0%} ({summary.token_attainment:.0%})"
