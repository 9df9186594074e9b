"""The time and memory of `weir report` on a made-up night of two gateways, and whether its counts are the logs' own."""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import click

from gateway.core.record import Record
from loadtest.workload.records import write_records

MIDNIGHT, NIGHT_S = 1_772_323_200, 8 * 3600  # 2026-03-01
BURST = (0.5, 0.55)  # of the night


def night(rows: int, gateway: int) -> Iterator[Record]:
    """Rows as a gateway writes them, of 40 tenants on 50 replicas. One tenant bursts, and many are late or refused."""
    random, now = Random(gateway), 0.0
    for number in range(rows):
        busy = BURST[0] <= now / NIGHT_S < BURST[1]
        now += random.expovariate(rows / NIGHT_S / 1.1 * (3 if busy else 1))
        session, prompt, output = random.randrange(20_000), random.randint(200, 16_000), random.randint(20, 400)
        row = Record(
            arrival_s=now,
            time=MIDNIGHT + now,
            input_tokens=prompt,
            hash_ids=[hash((session, block)) >> 11 for block in range(prompt // 512)],
            request_id=f"{gateway:08x}{number:024x}",
            route="/v1/chat/completions",
            policy="slack",
            model="llama",
            requested_model="llama",
            tenant="batch" if busy and random.random() < 2 / 3 else f"team-{random.randrange(39)}",
            session=f"{session:016x}",
            user_agent="OpenAI/Python 2.0.0",
            slo="ttft=1s,tpot=50ms",
        )
        if busy and random.random() < 0.3:
            row.outcome, row.reason, row.status, row.total_ms = "refused", "no_slack", 429, 900.0
        else:
            row.status, row.output_tokens, row.cached_tokens = 200, output, prompt // 2
            row.replica, row.queue_ms = f"http://vllm-{random.randrange(50)}:8000", random.uniform(0, 1500 * busy)
            row.ttft_ms = row.queue_ms + 20 + prompt * random.uniform(0.02, 0.03)
            row.e2e_ms = row.total_ms = row.ttft_ms + (output - 1) * random.uniform(15, 30)
        yield row


def counted(logs: list[Path]) -> Counter[str]:
    """Without weir's code."""
    counts = Counter[str]()
    for log in logs:
        with log.open() as lines:
            for row in map(json.loads, lines):
                counts.update(filter(None, ("requests", row["outcome"], row["tenant"], row["replica"])))
                if row["outcome"] == "ok":
                    tpot_ms = (row["e2e_ms"] - row["ttft_ms"]) / (row["output_tokens"] - 1)
                    counts["good"] += row["ttft_ms"] <= 1000 and tpot_ms <= 50
    return counts


@click.command()
@click.option("--rows", default=1_000_000, show_default=True)
def main(rows: int) -> None:
    with TemporaryDirectory() as folder:
        logs = [Path(folder, f"gateway-{number}.log") for number in range(2)]
        for number, log in enumerate(logs):
            write_records(log, night(rows // 2, number))
        began = time.monotonic()
        report = subprocess.Popen([sys.executable, "-m", "weir", "report", *map(str, logs), "--out", folder])
        _, report.returncode, used = os.wait4(report.pid, 0)
        wall_s, began = time.monotonic() - began, time.process_time()
        expected, peer_s = counted(logs), time.process_time() - began
        summary = json.loads(Path(folder, "summary.json").read_text())
        shown = {each["name"]: each["requests"] for each in summary["tenants"] + summary["replicas"]}
        shown |= summary["outcomes"] | {name: summary[name] for name in ("requests", "good")}
        cpu_s, size = used.ru_utime + used.ru_stime, sum(log.stat().st_size for log in logs)
    click.echo(f"{rows:,} rows, {size / 1e6:,.0f} MB: {wall_s:.1f} s, {cpu_s:.1f} s of CPU")
    click.echo(f"Peak memory: {used.ru_maxrss * 1024 / 1e6:.0f} MB")
    click.echo(f"{cpu_s / peer_s:.1f} times the CPU of counting with `json`; counts equal: {shown == expected}")
    sys.exit(shown != expected)


if __name__ == "__main__":
    main()
