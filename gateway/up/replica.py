"""Keeps one vLLM server running."""

import asyncio
import ctypes
import logging
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import IO

from gateway.core.errors import InputError
from gateway.fleet.backend import parse_backend
from gateway.fleet.probe import Prober
from gateway.up.plan import HOST

log = logging.getLogger(__name__)

FIRST_START_TRIES = 3
LONGEST_PAUSE = 60.0
STOP_TIMEOUT = 20.0
POLL = 0.25
PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class VllmProcess:
    name: str
    url: str
    command: list[str] = field(repr=False)
    environment: dict[str, str] = field(repr=False)

    async def keep_running(self) -> None:
        """Returns only if it never came up, which no restart is likely to mend. Cancel it to stop the server."""
        failures, has_served = 0, False
        while True:
            started = monotonic()
            served, status = await self._run_once()
            has_served |= served
            failures = 1 if served and monotonic() - started > LONGEST_PAUSE else failures + 1
            if not has_served and failures == FIRST_START_TRIES:
                log.error("%s exited with %d and has failed to start %d times; giving up", self.name, status, failures)
                return
            pause = min(2 ** (failures - 1), LONGEST_PAUSE)
            log.warning("%s exited with %d; restarting it in %g s", self.name, status, pause)
            await asyncio.sleep(pause)

    def start(self, output: IO[bytes] | None = None) -> subprocess.Popen[bytes]:
        # Its own session keeps Ctrl-C away from it while the gateway drains, and makes its workers one group.
        return subprocess.Popen(
            self.command,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            preexec_fn=_end_with_parent(),
        )

    async def _run_once(self) -> tuple[bool, int]:
        process = self.start()
        log.info("%s is starting at %s as process %d", self.name, self.url, process.pid)
        backend, prober, served = parse_backend(self.url), Prober(), False
        try:
            while (status := process.poll()) is None:
                if not served and (served := not (await prober.ask(backend, "/health", 2)).failed):
                    log.info("%s is up", self.name)
                await asyncio.sleep(POLL)
            return served, status
        finally:
            prober.hang_up()
            await stop(process)


def vllm_fleet(
    program: str,
    model: str,
    tp: int,
    flags: Sequence[str],
    devices: Sequence[str],
    ports: Sequence[int],
    key: str | None,
) -> list[VllmProcess]:
    # The gateway's probes would fill vLLM's access log.
    start = [program, "serve", model, "--tensor-parallel-size", str(tp), "--disable-uvicorn-access-log"]
    return [
        VllmProcess(
            name=f"replica {index} (GPU {device})",
            url=f"http://{HOST}:{port}",
            command=[*start, "--host", HOST, "--port", str(port), *flags],
            environment=_environment(device, key),
        )
        for index, (device, port) in enumerate(zip(devices, ports, strict=True))
    ]


def find_vllm(given: str | None) -> str:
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


async def stop(process: subprocess.Popen[bytes]) -> None:
    deadline = monotonic() + STOP_TIMEOUT
    process.terminate()
    try:
        while process.poll() is None and monotonic() < deadline:
            await asyncio.sleep(POLL)
    finally:
        with suppress(ProcessLookupError, PermissionError):  # workers outlive a killed server, and hold its GPUs
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _end_with_parent() -> Callable[[], object] | None:
    """Has Linux stop the server even when `weir up` is killed outright."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
