"""weir before real vLLM on one 80 GB GPU, in about 40 minutes: python -m benchmarks.gpu --traces DIR --out DIR

Run it where vLLM, weir, psutil and vllm-router are installed. Two rehearsals need no GPU: `--engine sim` uses
`weir sim`, and `--engine timed` the vLLM of `make test-vllm`, with a worker that sleeps as long as the GPU would work.
"""

import sys
import time
from math import inf
from pathlib import Path

import click

from benchmarks.fronts import bench
from benchmarks.gpu import admission, fleet, testers
from benchmarks.gpu.agents import AgentStudy
from benchmarks.gpu.chat import ChatStudy
from benchmarks.gpu.engines import KINDS, EngineLauncher, GpuEngines
from benchmarks.gpu.profiles import ProfileStudy
from benchmarks.gpu.shapes import write_shape

PARTS = ("testers", "mooncake-conv", "chat-defaults", "chat-tuned", "fleet", "agents", "profiles")
FOLDER = click.Path(file_okay=False, resolve_path=True, path_type=Path)


def warm_up(engines: list[EngineLauncher], out: Path) -> None:
    """An engine is slow the first time it meets a batch shape."""
    for engine in engines:
        engine.wait_until_up()
    load = ["--workload", "2000x48", "--concurrency", 32, "--limit", 64]
    bench([engine.url for engine in engines], out, *load)


@click.command(help=__doc__)
@click.option("--traces", type=FOLDER, default="traces", show_default=True)
@click.option("--sessions", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="For the agents' part.")
@click.option("--agent-seconds", type=click.FloatRange(min=1), default=70, show_default=True, help="Of each run.")
@click.option("--out", type=FOLDER, required=True)
@click.option("--models", type=FOLDER, default=".gpu/models", help="Where model shapes are written, or found.")
@click.option("--peers", type=FOLDER, default=Path(sys.executable).parent, help="Has vllm-router.")
@click.option("--part", "parts", type=click.Choice(PARTS), multiple=True, default=PARTS)
@click.option("--engine", "kind", type=click.Choice(KINDS), default="gpu")
@click.option("--rows", type=click.IntRange(min=2), default=500, show_default=True, help="In each chat run.")
@click.option("--max-num-batched-tokens", "tuned", default=1536, show_default=True, help="Of the tuned engine.")
@click.option("--seconds", type=float, default=inf, help="Begin no chat, agents' or profiles' run that ends later.")
@click.option("--keep", is_flag=True, help="Leave the 8B engine running, for a later command with the same --out.")
def main(
    traces: Path,
    sessions: Path | None,
    agent_seconds: float,
    out: Path,
    models: Path,
    peers: Path,
    parts: tuple[str, ...],
    kind: str,
    rows: int,
    tuned: int,
    seconds: float,
    keep: bool,
) -> None:
    if "agents" in parts and parts != PARTS and not sessions:
        raise click.UsageError("--part agents needs --sessions")
    if not traces.is_dir() and {"mooncake-conv", "chat-defaults", "chat-tuned", "fleet"} & set(parts):
        raise click.UsageError(f"--traces: {traces} is no folder")
    out.mkdir(parents=True, exist_ok=True)
    engines, chat = GpuEngines(kind, models, out), ChatStudy(traces, out, rows, time.monotonic() + seconds)
    if "testers" in parts or "mooncake-conv" in parts:
        with engines.alone([], keep=keep or "chat-defaults" in parts) as engine:
            study = admission.Admission(traces, peers, out) if "mooncake-conv" in parts else None
            warm_up([engine], out / "warm-8b")
            if "testers" in parts:
                testers.run(engine.url, engines.vllm, write_shape(models, "8b"), out)
            if study:
                study.run(engine.url)
    for name, budget in (("defaults", None), ("tuned", tuned)):
        if f"chat-{name}" in parts:
            with engines.alone([f"--max-num-batched-tokens={budget}"] if budget else [], keep=keep) as engine:
                chat.run(name, budget, engine)
            chat.conclude()
    if "fleet" in parts:
        engines.clear()
        with engines.launched("1b", 2, kv_gib=28) as pair:
            warm_up(pair, out / "warm-1b")
            fleet.run(pair, traces, out)
    if "agents" in parts and sessions:
        engines.clear()
        AgentStudy(sessions, peers, out, agent_seconds, chat.deadline).run(engines)
    if "profiles" in parts:
        engines.clear()
        ProfileStudy(out, chat.deadline).run(engines)


if __name__ == "__main__":
    main()
