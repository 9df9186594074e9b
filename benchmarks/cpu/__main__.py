"""weir beside vllm-router, smg and nginx: python -m benchmarks.cpu --peers VENV/bin"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from operator import truediv
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import click
import uvloop

from benchmarks.cpu import load, prompts
from benchmarks.cpu.routers import RUST, SLO, Launcher, Router
from gateway.open_files import raise_file_limit

Starter = Callable[[Launcher, Path], AbstractContextManager[Router]]
STARTERS: dict[str, Starter] = {
    "weir": lambda launcher, _: launcher.weir("weir", {}),
    "weir-slo": lambda launcher, _: launcher.weir("weir-slo", {"policy": "slack", "slo": SLO}),
    "weir-pools": lambda launcher, _: launcher.weir_with_pools("weir-pools"),
    "weir-all": lambda launcher, _: launcher.weir_with_everything("weir-all", traced=0.01, resume=False),
    "weir-worst": lambda launcher, _: launcher.weir_with_everything("weir-worst", traced=1, resume=True),
    "vllm-router": lambda launcher, peers: launcher.rust("vllm-router", peers),
    "smg": lambda launcher, peers: launcher.rust("smg", peers),
    "vllm-router-bare": lambda launcher, peers: launcher.rust("vllm-router-bare", peers),
    "smg-bare": lambda launcher, peers: launcher.rust("smg-bare", peers),
    "nginx": lambda launcher, _: launcher.nginx(),
}
KV_TOKENS = 8_000_000  # of each replica: the agents fit, and each is large enough for its session to be admitted
OTHER = "@other"  # ends the name of a row that runs another checkout
Figures = dict[str, list[float]]  # by router, one for each round


def measure(routers: list[Router], direct: Router, rounds: int, seconds: float) -> tuple[list[Figures], Figures]:
    """Rounds take the routers in turn, so that a change in the machine's speed falls on all alike."""
    tokens: Figures = defaultdict(list)
    requests: Figures = defaultdict(list)
    turns: Figures = defaultdict(list)
    added: Figures = defaultdict(list)
    for number in range(rounds):
        click.echo(f"round {number + 1} of {rounds}", err=True)
        _, floor = uvloop.run(load.per_token(direct, 200, seconds))
        for router in routers:
            cost, delay = uvloop.run(load.per_token(router, 200, seconds))
            tokens[router.name].append(cost)
            added[router.name].append((delay - floor) / 1000)
        for router in routers:
            requests[router.name].append(uvloop.run(load.per_request(router, prompts.questions, 32, seconds)))
        for router in routers:
            turns[router.name].append(uvloop.run(load.per_request(router, prompts.agent_turns, 32, seconds)))
    return [tokens, requests, turns], added


def cells(figures: Figures, name: str) -> str:
    """The median and range, and the median ratio in a round to the other checkout, or to the better Rust router."""
    own, peers = figures[name], (figures[peer] for peer in RUST if peer in figures)
    better = figures.get(name + OTHER) or min(peers, key=median, default=None)
    ratio = f"{median(map(truediv, own, better)):.2f}" if better else "-"
    return f"{median(own):.1f} ({min(own):.0f}-{max(own):.0f}) | {ratio}"


@click.command(help=__doc__)
@click.option("--peers", type=Path, default=Path(".venv-peers/bin"), show_default=True, help="Holds the Rust routers.")
@click.option("--router", "names", type=click.Choice(list(STARTERS)), multiple=True, help="Only this one; repeatable.")
@click.option(
    "--against",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Another checkout of weir. Each weir row is also run from it, and its ratios are to that.",
)
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True)
@click.option("--seconds", type=click.FloatRange(0.1), default=2.0, show_default=True, help="Of each measurement.")
@click.option("--hold", type=click.IntRange(0), default=5000, show_default=True, help="Streams for the memory figure.")
def main(peers: Path, names: tuple[str, ...], against: Path | None, rounds: int, seconds: float, hold: int) -> None:
    names = names or tuple(STARTERS)
    if against and not (against / "weir" / "__main__.py").is_file():
        raise click.BadParameter(f"{against} is not a checkout of weir", param_hint="--against")
    raise_file_limit()
    with TemporaryDirectory() as folder, ExitStack() as stack:
        launcher = Launcher(Path(folder))
        direct, second = (stack.enter_context(launcher.replica("--stamps", "--kv-tokens", KV_TOKENS)) for _ in range(2))
        launcher.backends = [direct.url, second.url]
        routers = []
        for name in names:
            routers.append(stack.enter_context(STARTERS[name](launcher, peers)))
            if against and name.startswith("weir"):
                other = stack.enter_context(STARTERS[name](replace(launcher, checkout=against), peers))
                routers.append(replace(other, name=name + OTHER))
        costs, added = measure(routers, direct, rounds, seconds)
        headings = " | ".join(f"µs per {case} | Ratio" for case in ("token", "request", "agent turn"))
        click.echo(f"| Router | {headings} | Added to the median token, ms |\n{'|---' * 8}|")
        for name, delays in added.items():
            click.echo(f"| {name} | {' | '.join(cells(figures, name) for figures in costs)} | {median(delays):.2f} |")
        launcher.backends = [stack.enter_context(launcher.replica("--stamps", "--step", 1)).url]
        if hold:
            with STARTERS["weir"](launcher, peers) as weir:
                click.echo(f"\nweir with {hold} open streams: {uvloop.run(load.holding(weir, hold)):.0f} MB resident")


if __name__ == "__main__":
    main()
