"""Sends a workload to a live server and returns its records."""

import secrets
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gateway.core.record import Record
from gateway.open_files import raise_file_limit
from loadtest.live.endpoint import ServedModel
from loadtest.live.health import TesterHealth, assess
from loadtest.live.progress import Counts, ProgressLine, Watch
from loadtest.live.schedule import Shard
from loadtest.live.workers import run_apart, run_here
from loadtest.workload.model import Workload, end_s


@dataclass(frozen=True)
class LoadResult:
    records: list[Record]  # in order of arrival
    window_s: float
    interrupted: bool
    health: TesterHealth


def run_load(
    workload: Workload, server: ServedModel, *, processes: int = 1, label: str | None = None, watch: Watch | None = None
) -> LoadResult:
    """Each call has a salt of its own, so it finds nothing in the server's cache. Progress is shown under `label`."""
    raise_file_limit()
    salt = secrets.token_hex(8).encode()
    parts = min(processes, workload.concurrency or len(workload.requests))
    shares = [Shard(workload, server, salt, part, parts) for part in range(parts)]
    progress = ProgressLine(label, workload)
    with _noting_signals() as interrupted:

        def go_on(counts: Counts, ended: list[Record]) -> bool:
            if watch:
                watch(ended)
            progress.show(counts)
            return not interrupted.is_set()

        measured = run_apart(shares, go_on) if parts > 1 else [run_here(shares[0], go_on)]
    progress.clear()
    indexed = sorted((pair for part in measured for pair in part.records), key=lambda p: (p[1].arrival_s, p[0]))
    records = [record for _, record in indexed]
    window_s, health = workload.window(records), assess(measured)
    if health.bottleneck and records:  # the server is not credited with a rate that never reached it
        window_s = max(window_s, max(record.arrival_s + (record.lag_ms or 0.0) / 1000 for record in records))
    if interrupted.is_set() and records:
        window_s = min(window_s, max(map(end_s, records)))
    return LoadResult(records, window_s, interrupted.is_set(), health)


@contextmanager
def _noting_signals() -> Iterator[threading.Event]:
    """Ctrl-C or SIGTERM ends the run at its next tick, with what was measured."""
    interrupted = threading.Event()
    stops = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {stop: signal.signal(stop, lambda *_: interrupted.set()) for stop in stops}
    try:
        yield interrupted
    finally:
        for stop, handler in before.items():
            signal.signal(stop, handler)
