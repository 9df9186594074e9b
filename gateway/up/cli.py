"""The command: replicas first, then the gateway, and the reverse at shutdown."""

import asyncio
import os
from typing import Any

import click
import uvloop

from gateway.config.reader import ConfigSource
from gateway.config.tls import server_context
from gateway.logs import start_logging
from gateway.serve import config_source, serve_options
from gateway.up.plan import HOST, deal_gpus, flag_value, gpus_per_replica, replica_ports
from gateway.up.replica import VllmProcess, find_vllm, vllm_fleet


@click.command()
@click.argument("model")
@click.argument("vllm_flags", nargs=-1, metavar="[-- VLLM_FLAGS...]")
@click.option("--replicas", type=click.IntRange(1, 256), default=1, show_default=True, help="vLLM servers to start.")
@click.option("--tp", type=click.IntRange(1, 64), default=1, show_default=True, help="Tensor-parallel GPUs for each.")
@click.option(
    "--gpus", metavar="LIST", help="The GPUs to use, such as 4,5,6,7.  [default: CUDA_VISIBLE_DEVICES, or all]"
)
@click.option(
    "--replica-port",
    type=click.IntRange(1, 65535),
    metavar="PORT",
    help="The first replica's port; the rest follow.  [default: free ones]",
)
@click.option("--vllm", metavar="PATH", help="The vllm command.  [default: on PATH, or beside weir]")
@serve_options
def command(
    model: str,
    vllm_flags: tuple[str, ...],
    replicas: int,
    tp: int,
    gpus: str | None,
    replica_port: int | None,
    vllm: str | None,
    **options: Any,
) -> None:
    """Start vLLM on this machine's GPUs, restart it if it dies, and serve in front of it.

    \b
    weir up Qwen/Qwen3-8B --replicas 2 --tp 2 --slo ttft=1s,tpot=50ms -- --max-model-len 32768
    """
    devices = deal_gpus(replicas, gpus_per_replica(tp, vllm_flags), gpus)
    ports = replica_ports(replicas, replica_port)
    urls = [f"http://{HOST}:{port}" for port in ports]
    options["backends"] += tuple(urls)
    options["backend_api_key"] = (
        flag_value(vllm_flags, "--api-key") or options["backend_api_key"] or os.environ.get("VLLM_API_KEY") or None
    )
    source = config_source(**options)
    config = source.parse(source.read())
    server_context(config)  # a bad certificate is reported before any vLLM starts

    fleet = vllm_fleet(find_vllm(vllm), model, tp, vllm_flags, devices, ports, config.backend_api_key)
    start_logging()
    uvloop.run(_run(fleet, source))


async def _run(fleet: list[VllmProcess], source: ConfigSource) -> None:
    from gateway.service import serve  # --help needs no web framework

    gateway = asyncio.create_task(serve(source))
    keepers = [asyncio.create_task(replica.keep_running()) for replica in fleet]
    all_gave_up: asyncio.Future[Any] = asyncio.gather(*keepers)
    try:
        await asyncio.wait([gateway, all_gave_up], return_when=asyncio.FIRST_COMPLETED)
        if not gateway.done():
            all_gave_up.result()
            raise click.ClickException("vLLM did not start; its own messages above say why")
        gateway.result()
    finally:
        for task in (gateway, *keepers):
            task.cancel()
        await asyncio.gather(gateway, all_gave_up, *keepers, return_exceptions=True)
