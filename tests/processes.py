"""Start `weir` commands and other servers on free loopback ports, and always stop them."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

WEIR = [sys.executable, "-m", "weir"]
PATIENCE = 120.0  # a busy machine is slow, not broken


def free_port(count=1):
    """The first of `count` consecutive free ports."""
    while True:
        with ExitStack() as held, suppress(OSError, OverflowError):
            first = held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for port in range(first + 1, first + count):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            return first


def wait_for(condition, timeout=PATIENCE, what=None):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what or condition}"
        time.sleep(0.05)
    return value


def listening(port, host="127.0.0.1"):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def environment(extra=None):
    """The developer's own gateway settings stay out of the tests."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("WEIR_", "OTEL_"))}
    return inherited | (extra or {})


def run_weir(*args, env=None, timeout=PATIENCE, **options):
    """Run a command to its end. The result has `returncode`, `stdout` and `stderr`."""
    command = [*WEIR, *map(str, args)]
    return subprocess.run(command, env=environment(env), capture_output=True, text=True, timeout=timeout, **options)


class Process:
    """A child in its own process group, with its output kept. Use it in a `with` block."""

    def __init__(self, command, port=None, env=None, cwd=None):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self._scratch = tempfile.TemporaryDirectory(prefix="weir-test-")
        self._log = Path(self._scratch.name, "output")
        with self._log.open("wb") as log:
            self.popen = subprocess.Popen(
                list(map(str, command)),
                env=environment(env),
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.pid = self.popen.pid
        self.http = httpx.Client(base_url=self.url if port else "", timeout=PATIENCE, trust_env=False, verify=False)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()
        self.http.close()
        print(self.output()[-20_000:])  # pytest shows it if the test fails
        self._scratch.cleanup()

    def output(self):
        return self._log.read_text(errors="replace")

    def signal(self, number):
        self.popen.send_signal(number)

    def stop(self):
        """SIGTERM, then the exit status."""
        self.signal(signal.SIGTERM)
        return self.popen.wait(PATIENCE)

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.popen.wait()

    def wait_for(self, condition, timeout=PATIENCE, what=None):
        """Like `wait_for`, but fails at once if the process ends."""

        def alive_and_true():
            assert self.popen.poll() is None, f"exited with {self.popen.returncode}:\n{self.output()}"
            return condition()

        return wait_for(alive_and_true, timeout, what or condition)

    def metric(self, name, **labels):
        """The sum of the /metrics samples with this name and these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@contextmanager
def gateway(*args, backends=(), ready=True, port=None, env=None):
    """`weir serve ARGS`, once it is ready, or with `ready=False` once it listens."""
    port = port or free_port()
    flags = [flag for url in backends for flag in ("--backend", url)]
    with Process([*WEIR, "serve", "--port", port, *flags, *args], port, env) as process:
        process.wait_for(lambda: listening(port), what="the gateway's port")
        if ready:
            process.wait_for(lambda: process.http.get("/ready").status_code == 200, what="/ready")
        yield process


@contextmanager
def sim(profile="llama-8b-h100", *args, replicas=1, port=None):
    """`weir sim`. The process has `urls`, one for each replica."""
    port = port or free_port(replicas)
    with Process([*WEIR, "sim", profile, "--port", port, "--replicas", replicas, *args], port) as process:
        ports = range(port, port + replicas)
        process.urls = [f"http://127.0.0.1:{each}" for each in ports]
        process.wait_for(lambda: all(map(listening, ports)), what="the simulated replicas")
        yield process


@contextmanager
def redis_server(*args, port=None):
    """A real Redis that stores nothing on disk. Pass an earlier one's `port` to bring it back."""
    port = port or free_port()
    with Process(["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "", *args], port) as process:
        process.url = f"redis://127.0.0.1:{port}"
        process.wait_for(lambda: listening(port), what="Redis")
        yield process
