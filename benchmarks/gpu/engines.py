"""vLLM replicas with random weights on one GPU, or stand-ins for a rehearsal."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import httpx
import msgspec
import psutil

from benchmarks.cpu.replica import MODEL
from benchmarks.cpu.routers import free_port
from benchmarks.gpu.shapes import write_shape
from gateway.fleet.offloading import GIB
from loadtest.twin.profile import Profile

KINDS = ("gpu", "timed", "sim")
CHECKOUT = Path(__file__).parents[2]
PROFILE = "llama-8b-h100"
SPEEDS = {"8b": 1, "1b": 2}  # of a stand-in, against the profile
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
}
START_LIMIT_S = 420
IMPORTED = b"Initializing a V1 LLM engine"  # logged before an engine takes any of the GPU's memory
WHOLE_KV_GIB = 56
KEPT = "engine.json"


@dataclass
class EngineLauncher:
    """Names its process by id and birth, so that a later command can take it over."""

    url: str
    pid: int
    born: float
    log: str
    flags: list[str]

    @property
    def running(self) -> bool:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(self.pid)
            return abs(process.create_time() - self.born) < 2 and process.status() != psutil.STATUS_ZOMBIE
        return False

    @property
    def up(self) -> bool:
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/health", trust_env=False).is_success
        return False

    def kill(self) -> None:
        """Waits for its workers too, which hold the GPU's memory."""
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            family = []
            if self.running:
                family = [leader := psutil.Process(self.pid), *leader.children(recursive=True)]
            elif psutil.pid_exists(self.pid) and psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE:
                return  # the id is another process's by now
            os.killpg(self.pid, signal.SIGKILL)
            psutil.wait_procs(family, timeout=5)

    def hold(self) -> None:
        """Stops it once it has done its imports, until `wait_until_up`, so that another can have the GPU first."""
        deadline = time.monotonic() + START_LIMIT_S
        while self.running and time.monotonic() < deadline:
            if IMPORTED in Path(self.log).read_bytes() or self.up:
                break
            time.sleep(0.1)
        self._signal(signal.SIGSTOP)

    def _signal(self, number: int) -> None:
        if self.running:
            os.killpg(self.pid, number)

    def wait_until_up(self) -> None:
        self._signal(signal.SIGCONT)
        deadline = time.monotonic() + START_LIMIT_S
        while self.running and time.monotonic() < deadline:
            if self.up:
                return
            time.sleep(0.5)
        raise RuntimeError(f"a replica did not start:\n{Path(self.log).read_text()[-3000:]}")


@dataclass
class GpuEngines:
    kind: str
    models: Path  # where the model shapes are kept
    logs: Path

    @property
    def vllm(self) -> list[str]:
        python = sys.executable if self.kind == "gpu" else str(CHECKOUT / ".venv-vllm/bin/python")
        return [python, "-m", "vllm.entrypoints.cli.main"]

    def launched(self, shape: str, count: int, kv_gib: int) -> AbstractContextManager[list[EngineLauncher]]:
        """Not yet up, so that the caller can work meanwhile."""
        return _killed_after(self._launch(shape, index, kv_gib) for index in range(count))

    def like(self, profiles: Sequence[Profile]) -> AbstractContextManager[list[EngineLauncher]]:
        """8B replicas with the caches and the context of these."""
        return _killed_after(self._launch_like(profile, index) for index, profile in enumerate(profiles))

    def as_profiled(self, shape: str, profile: Profile, flags: Sequence[str]) -> EngineLauncher:
        """With this profile's cache. The caller kills it."""
        kv_gib = profile.kv_tokens * (profile.kv_bytes_per_token or 0) / GIB
        if self.kind != "gpu":
            (file := self.logs / f"{shape}.json").write_bytes(profile.to_json())
            return replace(self, kind="sim")._launch(shape, 0, kv_gib, profile=str(file))
        return self._launch(shape, 0, kv_gib, flags)

    @contextmanager
    def alone(self, flags: list[str], *, keep: bool) -> Iterator[EngineLauncher]:
        """An 8B replica with the whole GPU: the one that an earlier command kept, if it has these flags."""
        engine = self._kept()
        if not (engine and engine.running and engine.flags == flags):
            self.clear()
            engine = self._launch("8b", 0, WHOLE_KV_GIB, flags)
            (self.logs / KEPT).write_bytes(msgspec.json.encode(engine))
        try:
            yield engine
        finally:
            if not keep:
                self.clear()

    def clear(self) -> None:
        if engine := self._kept():
            engine.kill()
            (self.logs / KEPT).unlink()

    def _kept(self) -> EngineLauncher | None:
        file = self.logs / KEPT
        return msgspec.json.decode(file.read_bytes(), type=EngineLauncher) if file.exists() else None

    def _launch_like(self, profile: Profile, index: int) -> EngineLauncher:
        kv_gib, flags = profile.kv_tokens >> 13, [f"--max-model-len={profile.max_model_len}"]
        if self.kind == "sim":
            (file := self.logs / f"profile-{index}.json").write_bytes(profile.to_json())
            return self._launch("8b", index, kv_gib, profile=str(file))
        if profile.kv_offloading_size:
            flags += [f"--kv-offloading-size={profile.kv_offloading_size:g}", "--kv-offloading-backend=native"]
        return self._launch("8b", index, kv_gib, flags)

    def _launch(
        self, shape: str, index: int, kv_gib: float, flags: Sequence[str] = (), profile: str = PROFILE
    ) -> EngineLauncher:
        port = free_port()
        log = self.logs / f"{shape}-{index}-{port}.log"
        environment = os.environ | ENVIRONMENT | {"VLLM_CACHE_ROOT": str(self.logs / "cache" / f"{shape}-{index}")}
        if self.kind == "timed":
            environment |= {"CPUSHIM": "timed", "CPUSHIM_PROFILE": PROFILE, "CPUSHIM_SPEED": str(SPEEDS[shape])}
            environment |= {"CPUSHIM_KV_TOKENS": f"{kv_gib * 8192:.0f}", "PYTHONPATH": str(CHECKOUT)}
            environment |= {"OMP_NUM_THREADS": "1"}
        with log.open("wb") as output:
            process = subprocess.Popen(
                [*self._command(shape, kv_gib, profile), *flags, "--host=127.0.0.1", f"--port={port}"],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        born = psutil.Process(process.pid).create_time()
        return EngineLauncher(f"http://127.0.0.1:{port}", process.pid, born, str(log), list(flags))

    def _command(self, shape: str, kv_gib: float, profile: str) -> list[str]:
        if self.kind == "sim":
            return [sys.executable, "-m", "weir", "sim", f"{profile}@{SPEEDS.get(shape, 1)}", "--model", MODEL]
        command = [*self.vllm, "serve", str(write_shape(self.models, shape)), "--served-model-name", MODEL]
        command += ["--load-format=dummy", "--enable-prompt-tokens-details", "--disable-uvicorn-access-log"]
        if self.kind == "timed":  # with the limits that vLLM picks on an H100
            return [*command, "--enforce-eager", "--max-num-seqs=1024", "--max-num-batched-tokens=8192"]
        memory = ["--gpu-memory-utilization=0.1", f"--kv-cache-memory-bytes={round(kv_gib * GIB)}"]
        return [*command, "--attention-backend=FLASH_ATTN", *memory]


@contextmanager
def _killed_after(launches: Iterator[EngineLauncher]) -> Iterator[list[EngineLauncher]]:
    engines: list[EngineLauncher] = []
    try:
        engines.extend(launches)
        yield engines
    finally:
        for engine in engines:
            engine.kill()
