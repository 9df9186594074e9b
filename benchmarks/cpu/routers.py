"""Starts each router before the same replicas, with every port on loopback and nothing sent anywhere else."""

import json
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import click
import httpx
import psutil

from benchmarks.cpu.replica import MODEL
from loadtest.studies.children import child_environment

API_KEY = "benchmark"
SLO = "ttft=1s,tpot=50ms"
RUST = {"vllm-router": (), "smg": ("launch", "--disable-tokenizer-autoload")}  # with the arguments each always needs
BARE = ("--policy", "round_robin", "--log-level", "error")
NGINX_CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{ worker_connections 16000; }}
http {{
    access_log off; keepalive_requests 1000000; client_body_buffer_size 512k;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    upstream replicas {{ {servers} keepalive 256; keepalive_requests 1000000; }}
    server {{
        listen 127.0.0.1:{port};
        location / {{
            proxy_pass http://replicas; proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
        }}
    }}
}}
"""


@dataclass
class Router:
    name: str
    url: str
    process: psutil.Popen
    model: str = MODEL  # to ask it for

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self._family())

    def resident_bytes(self) -> int:
        return sum(process.memory_info().rss for process in self._family())

    def _family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def answers(self) -> bool:
        body = {"model": MODEL, "messages": [{"role": "user", "content": "ready?"}], "max_tokens": 1}
        with suppress(httpx.TransportError), httpx.Client(trust_env=False, verify=False) as http:
            key = {"authorization": f"Bearer {API_KEY}"}
            return http.post(f"{self.url}/v1/chat/completions", json=body, headers=key).status_code == 200
        return False


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def running(command: Sequence[object], log: Path, env: Mapping[str, str] | None = None) -> Iterator[psutil.Popen]:
    if not shutil.which(str(command[0])):
        raise click.ClickException(f"{command[0]} is not installed; docs/benchmarks.md says what is needed")
    with log.open("ab") as output:
        process = psutil.Popen(
            list(map(str, command)), env=child_environment(env), stdout=output, stderr=subprocess.STDOUT
        )
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            process.kill()
        process.wait()


@dataclass
class Launcher:
    folder: Path
    backends: Sequence[str] = ()
    checkout: Path | None = None  # to run weir from, if not this one

    @contextmanager
    def start(self, name: str, command: Sequence[object], port: int, **env: str) -> Iterator[Router]:
        log, deadline = self.folder / f"{port}.log", time.monotonic() + 120
        with running(command, log, env) as process:
            router = Router(name, f"http://127.0.0.1:{port}", process)
            while not router.answers():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{name} did not start:\n{log.read_text()[-2000:]}")
                time.sleep(0.1)
            yield router

    @contextmanager
    def replica(self, *flags: object) -> Iterator[Router]:
        port = free_port()
        with self.start("direct", replica_command(port, *flags), port) as replica:
            yield replica

    @contextmanager
    def weir(self, name: str, settings: Mapping[str, object], **env: str) -> Iterator[Router]:
        """Always with its metrics and request log."""
        port = free_port()
        config, log = self.folder / f"{port}.yaml", self.folder / f"{port}.jsonl"
        config.write_text(json.dumps({"port": port, "backends": self.backends, "request_log": str(log), **settings}))
        if self.checkout:
            env |= {"PYTHONPATH": str(self.checkout), "PYTHONSAFEPATH": "1"}  # or the working directory would win
        with self.start(name, [sys.executable, "-m", "weir", "serve", "--config", config], port, **env) as router:
            yield router

    @contextmanager
    def weir_with_pools(self, name: str) -> Iterator[Router]:
        """Every request comes by an alias, so every token is renamed."""
        weights = {"stable": 90, "canary": 10}
        pools = {pool: {"backends": url} for pool, url in zip(weights, self.backends, strict=True)}
        models = {MODEL: {"aliases": "gpt-*", "pools": weights}}
        with self.weir(name, {"backends": [], "pools": pools, "models": models}) as router:
            yield replace(router, model="gpt-4o")

    @contextmanager
    def redis(self) -> Iterator[str]:
        port = free_port()
        with running(["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""], self.folder / "redis.log"):
            yield f"redis://127.0.0.1:{port}"

    @contextmanager
    def weir_with_everything(self, name: str, *, traced: float, resume: bool) -> Iterator[Router]:
        tenant = {"api_keys": [API_KEY], "requests_per_minute": 1e9, "tokens_per_minute": 1e12, "cache_salt": "salt"}
        settings = {
            "slo": SLO,
            "models": {MODEL: {"aliases": "gpt-*"}},
            "tenants": {"benchmark": tenant},
            "experiment": {"arms": ["slack", "lmetric"], "slice": "2s"},
            "resume_streams": resume,
        }
        otel = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.backends[0],
            "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
            "OTEL_TRACES_SAMPLER_ARG": str(traced),
        }
        with (
            self.redis() as redis,
            self.weir(name, settings | {"redis": redis}, **otel) as router,
        ):
            yield replace(router, model="gpt-4o")

    @contextmanager
    def rust(self, name: str, peers: Path, *flags: str) -> Iterator[Router]:
        """At its defaults, unless the name ends in `-bare`."""
        port, program = free_port(), name.removesuffix("-bare")
        command = [peers / program, *RUST[program], *(() if program == name else BARE), *flags]
        listen = [
            "--host=127.0.0.1",
            f"--port={port}",
            "--prometheus-host=127.0.0.1",
            f"--prometheus-port={free_port()}",
        ]
        workers = ["--worker-startup-check-interval", 1, "--worker-urls", *self.backends]
        with self.start(name, [*command, *listen, *workers], port, HF_HUB_OFFLINE="1") as router:
            yield router

    @contextmanager
    def nginx(self) -> Iterator[Router]:
        port, config = free_port(), self.folder / "nginx.conf"
        servers = " ".join(f"server {url.removeprefix('http://')};" for url in self.backends)
        config.write_text(NGINX_CONFIG.format(servers=servers, port=port))
        with self.start("nginx", ["nginx", "-e", "stderr", "-p", self.folder, "-c", config], port) as router:
            yield router


def replica_command(port: int, *flags: object) -> list[object]:
    return [sys.executable, "-m", "benchmarks.cpu.replica", "--port", port, *flags]
