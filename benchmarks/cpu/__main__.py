"""weir beside vllm-router, smg and nginx: python -m benchmarks.cpu --peers VENV/bin"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from operator import truediv
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import click
import uvloop

from benchmarks.cpu import load
from benchmarks.cpu.routers import RUST, SLO, Launcher, Router
from gateway.open_files import raise_file_limit

Starter = Callable[[Launcher, Path], AbstractContextManager[Router]]
STARTERS: dict[str, Starter] = {
    "weir": lambda launcher, _: launcher.weir("weir", {}),
    "weir-slo": lambda launcher, _: launcher.weir("weir-slo", {"policy": "slack", "slo": SLO}),
    "weir-all": lambda launcher, _: launcher.weir_with_everything("weir-all", traced=0.01, resume=False),
    "weir-worst": lambda launcher, _: launcher.weir_with_everything("weir-worst", traced=1, resume=True),
    "vllm-router": lambda launcher, peers: launcher.rust("vllm-router", peers),
    "smg": lambda launcher, peers: launcher.rust("smg", peers),
    "vllm-router-bare": lambda launcher, peers: launcher.rust("vllm-router-bare", peers),
    "smg-bare": lambda launcher, peers: launcher.rust("smg-bare", peers),
    "nginx": lambda launcher, _: launcher.nginx(),
}
Figures = dict[str, list[float]]  # by router, one for each round


def measure(routers: list[Router], direct: Router, rounds: int, seconds: float) -> tuple[Figures, Figures, Figures]:
    """Rounds take the routers in turn, so that a change in the machine's speed falls on all alike."""
    tokens: Figures = defaultdict(list)
    requests: Figures = defaultdict(list)
    added: Figures = defaultdict(list)
    for number in range(rounds):
        click.echo(f"round {number + 1} of {rounds}", err=True)
        _, floor = uvloop.run(load.per_token(direct, 200, seconds))
        for router in routers:
            cost, delay = uvloop.run(load.per_token(router, 200, seconds))
            tokens[router.name].append(cost)
            added[router.name].append((delay - floor) / 1000)
        for router in routers:
            requests[router.name].append(uvloop.run(load.per_request(router, 32, seconds)))
    return tokens, requests, added


def cells(figures: Figures, name: str) -> str:
    """The median and range, and the median ratio to the better Rust router's figure of the same round."""
    own = figures[name]
    better = min((figures[peer] for peer in RUST if peer in figures), key=median, default=None)
    ratio = f"{median(map(truediv, own, better)):.2f}" if better else "-"
    return f"{median(own):.1f} ({min(own):.0f}-{max(own):.0f}) | {ratio}"


@click.command(help=__doc__)
@click.option("--peers", type=Path, default=Path(".venv-peers/bin"), show_default=True, help="Holds the Rust routers.")
@click.option("--router", "names", type=click.Choice(list(STARTERS)), multiple=True, help="Only this one; repeatable.")
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True)
@click.option("--seconds", type=click.FloatRange(0.1), default=2.0, show_default=True, help="Of each measurement.")
@click.option("--hold", type=click.IntRange(0), default=5000, show_default=True, help="Streams for the memory figure.")
def main(peers: Path, names: tuple[str, ...], rounds: int, seconds: float, hold: int) -> None:
    names = names or tuple(STARTERS)
    raise_file_limit()
    with TemporaryDirectory() as folder, ExitStack() as stack:
        launcher = Launcher(Path(folder))
        direct = stack.enter_context(launcher.replica("--stamps"))
        launcher.backends = [direct.url, stack.enter_context(launcher.replica("--stamps")).url]
        routers = [stack.enter_context(STARTERS[name](launcher, peers)) for name in names]
        tokens, requests, added = measure(routers, direct, rounds, seconds)
        click.echo("| Router | µs per token | Ratio | µs per request | Ratio | Added to the median token, ms |")
        click.echo("|---|---|---|---|---|---|")
        for name in names:
            click.echo(f"| {name} | {cells(tokens, name)} | {cells(requests, name)} | {median(added[name]):.2f} |")
        launcher.backends = [stack.enter_context(launcher.replica("--stamps", "--step", 1)).url]
        if hold:
            with STARTERS["weir"](launcher, peers) as weir:
                click.echo(f"\nweir with {hold} open streams: {uvloop.run(load.holding(weir, hold)):.0f} MB resident")


if __name__ == "__main__":
    main()
