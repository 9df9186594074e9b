"""A candidate's replicas on this machine's GPUs, started as `weir up` starts them."""

import asyncio
import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from gateway.core.errors import InputError
from gateway.up.plan import RESERVED, deal_gpus, flag_value, gpus_per_replica, replica_ports
from gateway.up.replica import POLL, VllmProcess, find_vllm, stop, vllm_fleet
from loadtest.live.endpoint import Endpoint
from loadtest.studies.tune.candidate import BATCHING, LOSSY, Candidate

START_LIMIT_S = 3600.0  # it may have to download the weights
SECRETS = {"--api-key": "VLLM_API_KEY", "--hf-token": "HF_TOKEN"}


@dataclass(frozen=True)
class Machine:
    program: str
    flags: Sequence[str]  # the user's own, for every engine

    @classmethod
    def checked(cls, program: str | None, flags: Sequence[str], gpus: int) -> "Machine":
        """Before the search, so that a mistake costs no wait."""
        for name in (*RESERVED, *(f"--{each.replace('_', '-')}" for each in (*BATCHING, *LOSSY))):
            if flag_value(flags, name) is not None:
                raise InputError(f"weir tune sets vLLM's {name} itself; leave it out after the `--`")
        for name, variable in SECRETS.items():
            if flag_value(flags, name) is not None:
                raise InputError(f"the run folder would record {name}; set {variable} instead")
        if gpus_per_replica(1, flags) > 1:
            raise InputError("the twin has no pipeline or data parallelism, so there is no prediction for it")
        try:
            deal_gpus(gpus, 1, None)
        except InputError as error:
            raise InputError(f"--confirm cannot run here: {str(error).partition(';')[0]}") from None
        return cls(find_vllm(program), flags)

    @contextmanager
    def serving(
        self, model: str, candidate: Candidate, vllm_args: Sequence[str], logs: Sequence[Path]
    ) -> Iterator[Endpoint]:
        """A replica that dies is not restarted: its figures would be those of a cold one."""
        tp, key = candidate.tensor_parallel_size, os.environ.get("VLLM_API_KEY") or None
        devices, ports = deal_gpus(candidate.replicas, tp, None), replica_ports(candidate.replicas, None)
        fleet = vllm_fleet(self.program, model, tp, [*vllm_args, *self.flags], devices, ports, key)
        with ExitStack() as running:
            started = []
            for replica, log in zip(fleet, logs, strict=True):
                process = replica.start(running.enter_context(log.open("wb")))
                running.callback(_stop, process)
                started.append((replica, process, log))
            _wait_until_up(started)
            try:
                yield Endpoint(urls=tuple(replica.url for replica in fleet), api_key=key)
            finally:
                for each in started:
                    _check_alive(*each, "died under load")


def _stop(process: subprocess.Popen[bytes]) -> None:
    asyncio.run(stop(process))


def _wait_until_up(started: Sequence[tuple[VllmProcess, subprocess.Popen[bytes], Path]]) -> None:
    began, starting = time.monotonic(), [replica for replica, _, _ in started]
    with httpx.Client(trust_env=False, verify=False, timeout=5) as http:
        while starting:
            for each in started:
                _check_alive(*each, "did not start")
            with suppress(httpx.HTTPError):
                if http.get(f"{starting[0].url}/health").is_success:
                    del starting[0]
                    continue
            if time.monotonic() - began > START_LIMIT_S:
                raise InputError(f"vLLM's {starting[0].name} was not up after {START_LIMIT_S / 60:g} minutes")
            time.sleep(POLL)


def _check_alive(replica: VllmProcess, process: subprocess.Popen[bytes], log: Path, what: str) -> None:
    if process.poll() is not None:
        ending = log.read_bytes()[-1500:].decode(errors="replace")
        raise InputError(f"vLLM's {replica.name} {what}, and exited with {process.returncode}. From {log}:\n{ending}")
