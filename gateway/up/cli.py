"""The command: replicas first, then the gateway, and the reverse at shutdown."""

import asyncio
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import click
import uvloop

from gateway.config.reader import ConfigSource
from gateway.config.tls import server_context
from gateway.core.errors import InputError
from gateway.logs import start_logging
from gateway.serve import config_source, serve_options
from gateway.up.plan import HOST, deal_gpus, flag_value, gpus_per_replica, replica_ports
from gateway.up.replica import VllmProcess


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

    # The gateway's probes would fill vLLM's access log.
    start = [_find_vllm(vllm), "serve", model, "--tensor-parallel-size", str(tp), "--disable-uvicorn-access-log"]
    fleet = [
        VllmProcess(
            name=f"replica {index} (GPU {device})",
            url=url,
            command=[*start, "--host", HOST, "--port", str(port), *vllm_flags],
            environment=_environment(device, config.backend_api_key),
        )
        for index, (device, port, url) in enumerate(zip(devices, ports, urls, strict=True))
    ]
    start_logging()
    uvloop.run(_run(fleet, source))


def _find_vllm(given: str | None) -> str:
    found = (
        shutil.which(given) if given else shutil.which("vllm") or shutil.which("vllm", path=Path(sys.executable).parent)
    )
    if found is None:
        raise InputError(f"cannot find the command {given or 'vllm'}; install vLLM, or name its command with --vllm")
    return found


def _environment(devices: str, key: str | None) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("WEIR_")}
    # By default CUDA numbers GPUs by speed, not as nvidia-smi does.
    environment = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", **inherited, "CUDA_VISIBLE_DEVICES": devices}
    return environment | ({"VLLM_API_KEY": key} if key else {})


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
