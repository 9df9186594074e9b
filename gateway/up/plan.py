"""Which GPUs and which port each replica gets."""

import os
import socket
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack

from gateway.core.errors import InputError

HOST = "127.0.0.1"
# vLLM's flags that `weir up` sets itself, and its own option for each.
RESERVED = {
    "--host": "--host, for the gateway",
    "--port": "--replica-port",
    "--uds": "--replica-port",
    "--tensor-parallel-size": "--tp",
    "-tp": "--tp",
}


def flag_value(flags: Sequence[str], *names: str) -> str | None:
    """The last value of a vLLM flag, written `--a-b 1`, `--a_b 1` or `--a-b=1`."""
    found = None
    for flag, following in zip(flags, [*flags[1:], ""], strict=False):
        name, equals, value = flag.partition("=")
        if name.replace("_", "-") in names:
            found = value if equals else following
    return found


def gpus_per_replica(tp: int, flags: Sequence[str]) -> int:
    for name, instead in RESERVED.items():
        if flag_value(flags, name) is not None:
            raise InputError(f"weir up sets vLLM's {name} itself; before the `--`, use {instead}")
    count = tp
    for names in (("--pipeline-parallel-size", "-pp"), ("--data-parallel-size", "-dp")):
        size = flag_value(flags, *names) or "1"
        if not size.isdecimal() or not 0 < int(size) <= 64:
            raise InputError(f"{names[0]} must be a whole number from 1 to 64")
        count *= int(size)
    return count


def deal_gpus(replicas: int, each: int, chosen: str | None) -> list[str]:
    """Each replica's CUDA_VISIBLE_DEVICES. Neighbours stay together, as they usually share the fastest link."""
    needed = replicas * each
    listed = chosen or os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed == "":  # the GPUs were hidden on purpose
        return [""] * replicas
    gpus = [gpu.strip() for gpu in listed.split(",") if gpu.strip()] if listed else _installed(needed)
    if len(set(gpus)) < len(gpus):
        raise InputError(f"a GPU is listed twice in {listed}")
    if len(gpus) < needed:
        raise InputError(
            f"{replicas} replica(s) of {each} GPU(s) need {needed} GPUs, but only {len(gpus)} can be used "
            f"({', '.join(gpus)}); lower --replicas or --tp"
        )
    return [",".join(gpus[first : first + each]) for first in range(0, needed, each)]


def _installed(needed: int) -> list[str]:
    """Without nvidia-smi the GPUs cannot be counted, and it is left to vLLM to miss one."""
    try:
        listing = subprocess.run(
            ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"], capture_output=True, text=True, timeout=60
        )
        count = len(listing.stdout.strip().splitlines()) if listing.returncode == 0 else 0
    except (OSError, subprocess.TimeoutExpired):
        count = 0
    return [str(index) for index in range(count or needed)]


def replica_ports(replicas: int, first: int | None) -> list[int]:
    """Found free now, so that a clash is reported before any model is loaded."""
    ports = []
    with ExitStack() as held:
        for port in range(first, first + replicas) if first else [0] * replicas:
            try:
                ports.append(held.enter_context(socket.create_server((HOST, port))).getsockname()[1])
            except (OSError, OverflowError) as error:
                raise InputError(f"a replica cannot use port {port} ({error}); change --replica-port") from None
    return ports
