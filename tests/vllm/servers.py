"""Real vLLM servers on loopback, with `cpushim` in place of a GPU. One takes 22 s of CPU to start and 1.5 GB."""

import os
import signal
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

from tests.processes import Process, free_port, listening

HERE = Path(__file__).parent
VENV = Path(os.environ.get("WEIR_VLLM_VENV", HERE.parents[1] / ".venv-vllm")).absolute()
VLLM = VENV / "bin" / "vllm"
_INSTALLED = [found.name.removeprefix("vllm-") for found in VENV.glob("lib/*/site-packages/vllm-*.dist-info")]
RELEASE = tuple(int(number) for name in _INSTALLED for number in name.split(".")[:2])
WEIGHTS = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL = "smol"
CONTEXT = 4096
KV_TOKENS = 131_072
KEY = "replica-key"
FLAGS = ["--served-model-name", MODEL, "--enforce-eager", "--max-model-len", CONTEXT, "--enable-prompt-tokens-details"]
START_TIMEOUT = 900
REAL_VLLM = [pytest.mark.vllm, pytest.mark.timeout(2 * START_TIMEOUT)]


def vllm_environment(worker="script"):
    assert VLLM.exists(), f"no vLLM in {VENV}; run tests/vllm/install.sh {VENV}"
    return {
        "CPUSHIM": worker,
        "CPUSHIM_STEP_MS": "25",
        "CPUSHIM_TOKEN_MS": "0.3",
        "CPUSHIM_KV_TOKENS": str(KV_TOKENS if worker == "script" else 2 * CONTEXT),
        "PYTHONPATH": str(HERE / "cpushim"),
        "OMP_NUM_THREADS": "1",
        "VLLM_API_KEY": KEY,
        "VLLM_ENABLE_RESPONSES_API_STORE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


def two_ranks():
    patience = "--data-parallel-coordinator-startup-timeout-seconds", START_TIMEOUT  # a busy machine needs over 120 s
    return "--data-parallel-size", 2, "--data-parallel-rpc-port", free_port(), *patience


class Server(Process):
    def __init__(self, flags, worker):
        port = free_port()
        command = [VLLM, "serve", WEIGHTS, "--host", "127.0.0.1", "--port", port, *FLAGS, *flags]
        super().__init__(command, port, vllm_environment(worker))
        self.http.headers["authorization"] = f"Bearer {KEY}"

    def healthy(self):
        return listening(self.port) and self.http.get("/health").is_success

    def engine(self):
        """The process that schedules and runs the model, behind the one that speaks HTTP."""
        children = psutil.Process(self.pid).children(recursive=True)
        return next(child for child in children if "EngineCore" in " ".join(child.cmdline()))

    @contextmanager
    def frozen(self):
        engine = self.engine()
        engine.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            engine.send_signal(signal.SIGCONT)


@contextmanager
def servers(count, *flags, worker="script"):
    with ExitStack() as stack:
        started = [stack.enter_context(Server(flags, worker)) for _ in range(count)]
        for server in started:
            server.wait_for(server.healthy, START_TIMEOUT, "vLLM to start")
        yield started
