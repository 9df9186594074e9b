"""weir before real vLLM on one 80 GB GPU, in about 30 minutes: python -m benchmarks.gpu --traces DIR --out DIR

Run it where vLLM, weir, psutil and vllm-router are installed. Two rehearsals need no GPU: `--engine sim` uses
`weir sim`, and `--engine timed` the vLLM of `make test-vllm`, with a worker that sleeps as long as the GPU would work.
"""

import sys
from pathlib import Path

import click

from benchmarks.fronts import bench
from benchmarks.gpu import admission, fleet, testers
from benchmarks.gpu.engines import KINDS, EngineLauncher, GpuEngines, write_shape

PARTS = ("azure-conv", "testers", "mooncake-conv", "fleet")
FOLDER = click.Path(file_okay=False, resolve_path=True, path_type=Path)


def warm_up(engines: list[EngineLauncher], out: Path) -> None:
    """An engine is slow the first time it meets a batch shape."""
    for engine in engines:
        engine.wait_until_up()
    load = ["--workload", "2000x48", "--concurrency", 32, "--limit", 64]
    bench([engine.url for engine in engines], out, *load)


@click.command(help=__doc__)
@click.option("--traces", type=FOLDER, required=True)
@click.option("--out", type=FOLDER, required=True)
@click.option("--models", type=FOLDER, default=".gpu/models", help="Where model shapes are written, or found.")
@click.option("--peers", type=FOLDER, default=Path(sys.executable).parent, help="Has vllm-router.")
@click.option("--part", "parts", type=click.Choice(PARTS), multiple=True, default=PARTS)
@click.option("--engine", "kind", type=click.Choice(KINDS), default="gpu")
def main(traces: Path, out: Path, models: Path, peers: Path, parts: tuple[str, ...], kind: str) -> None:
    out.mkdir(parents=True)
    engines = GpuEngines(kind, models, out)
    if alone := [part for part in parts if part != "fleet"]:
        with engines.launched("8b", 1, kv_gib=56) as (engine,):
            plans = {part: plan for part, plan in admission.PLANS.items() if part in parts}
            studies = {part: admission.Admission(plan, traces, peers, out) for part, plan in plans.items()}
            warm_up([engine], out / "warm-8b")
            for part in alone:
                if part == "testers":
                    testers.run(engine.url, engines.vllm, write_shape(models, "8b"), out)
                else:
                    studies[part].run(engine.url)
    if "fleet" in parts:
        with engines.launched("1b", 2, kv_gib=28) as pair:
            warm_up(pair, out / "warm-1b")
            fleet.run(pair, traces, out)


if __name__ == "__main__":
    main()
