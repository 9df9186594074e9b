"""`weir sim`: simulated vLLM replicas over HTTP."""

import asyncio
import gc
import signal
from functools import partial

import click
import uvloop

from gateway.core.errors import InputError
from gateway.open_files import raise_file_limit
from loadtest.known_error import largest_error
from loadtest.twin.fleet import MOST_REPLICAS, ReplicaSpec, parse_fleet
from loadtest.twin.profile import MOST_WINDOW
from loadtest.twin.server.connection import Connection
from loadtest.twin.server.routes import Routes

LAST_PORT = 65535
AS_IN_VLLM = "As in vLLM.  [default: the profile's]"


@click.command()
@click.argument("profiles", metavar="PROFILE[:REPLICAS][@SPEED][+HOSTGiB]...", nargs=-1, required=True)
@click.option("--replicas", type=click.IntRange(1, MOST_REPLICAS), default=1, help="How many of each.  [default: 1]")
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option(
    "--port",
    type=click.IntRange(0, LAST_PORT),
    default=8000,
    show_default=True,
    help="The first replica's; the others follow it. 0 takes free ones.",
)
@click.option("--model", help="The model's name.  [default: the first profile's]")
@click.option("--max-num-batched-tokens", type=click.IntRange(min=1), help=AS_IN_VLLM)
@click.option("--max-num-queued-tokens", type=click.IntRange(min=1), help=AS_IN_VLLM)
@click.option("--cache-aware-admission-window", type=click.IntRange(0, MOST_WINDOW), help=AS_IN_VLLM)
def command(
    profiles: tuple[str, ...], replicas: int, host: str, port: int, model: str | None, **flags: int | None
) -> None:
    """Serve simulated vLLM replicas over HTTP, and print their URLs.

    PROFILE is built in, such as llama-8b-h100, or a file from `weir fit` or `weir size`. An ending such as
    +128GiB turns on KV offloading, as vLLM's --kv-offloading-size does.
    """
    fleet = [spec.with_flags(**flags) for spec in parse_fleet(profiles)] * replicas
    if port + len(fleet) - 1 > LAST_PORT:
        raise InputError(f"{len(fleet)} replicas from port {port} would pass port {LAST_PORT}")
    raise_file_limit()
    uvloop.run(_serve(fleet, model or fleet[0].profile.name, host, port))


async def _serve(fleet: list[ReplicaSpec], model: str, host: str, port: int) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop.set)
    servers = []
    for index, spec in enumerate(fleet):
        protocol = partial(Connection, Routes(spec, model).handle)
        servers.append(await loop.create_server(protocol, host, port and port + index, backlog=4096))
    click.echo(f"Simulated replicas of {model}; no model runs here. Ctrl-C stops them.", err=True)
    if estimated := largest_error(spec.profile.estimated for spec in fleet):
        click.echo(estimated.caveat, err=True)
    for server in servers:
        click.echo(f"http://{f'[{host}]' if ':' in host else host}:{server.sockets[0].getsockname()[1]}")
    gc.freeze()
    await stop.wait()
    for server in servers:
        server.close()
