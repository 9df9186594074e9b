"""A deployment as its users start it: `vllm serve` lines, the gateway's configuration, and values for the chart."""

import shlex
from math import ceil
from typing import Any

import yaml

from gateway.core.settings import Settings
from gateway.up.plan import HOST, flag_value
from loadtest.studies.own_gateway import settings_as_config
from loadtest.studies.tune.candidate import Candidate

SCRIPT, CONFIG, VALUES = FILES = "serve.sh", "weir.yaml", "values.yaml"
FIRST_PORT, BELOW_GATEWAY, BEYOND_GATEWAY = 8000, 80, 9000
LARGE_START_S = 3600  # a first start downloads the weights
POD_CPUS, POD_GIB, SHARED_GIB = 4, 32, 16  # the chart's own, for one GPU


def serve_command(model: str, vllm_args: list[str]) -> str:
    return shlex.join(["vllm", "serve", model, *vllm_args])


def beyond_tp(vllm_args: list[str]) -> list[str]:
    """For the chart and `weir up`, which set that flag themselves."""
    if "--tensor-parallel-size" not in vllm_args:
        return vllm_args
    at = vllm_args.index("--tensor-parallel-size")
    return vllm_args[:at] + vllm_args[at + 2 :]


def deployment_files(model: str, best: Candidate, vllm_args: list[str], settings: Settings) -> dict[str, str]:
    """The text of each."""
    first = FIRST_PORT if best.replicas <= BELOW_GATEWAY else BEYOND_GATEWAY
    ports, tp = range(first, first + best.replicas), best.tensor_parallel_size
    usual = settings_as_config(Settings())
    config = {key: value for key, value in settings_as_config(settings).items() if value != usual.get(key)}
    config = {"policy": best.policy} | {key: value for key, value in config.items() if key != "policy"}
    lines = [
        f"CUDA_VISIBLE_DEVICES={','.join(map(str, range(index * tp, (index + 1) * tp)))} "
        f'{serve_command(model, vllm_args)} --host {HOST} --port {port} "$@" &'
        for index, port in enumerate(ports)
    ]
    stop = "trap 'kill $(jobs -p) 2>/dev/null; wait' INT TERM"
    backends = [f"http://{HOST}:{port}" for port in ports]
    return {
        SCRIPT: "\n".join(["#!/usr/bin/env bash", f"# From weir tune: {best}", stop, *lines, "wait", ""]),
        CONFIG: _yaml(best, {"backends": backends} | config),
        VALUES: _yaml(best, {"gateway": {"config": config}, "vllm": _pods(model, best, vllm_args)}),
    }


def _pods(model: str, best: Candidate, vllm_args: list[str]) -> dict[str, Any]:
    tp, offloaded = best.tensor_parallel_size, 0
    pods = {"model": model, "replicas": best.replicas, "tensorParallelSize": tp, "args": beyond_tp(vllm_args)}
    if size := flag_value(vllm_args, "--kv-offloading-size"):  # vLLM keeps that tier in /dev/shm
        offloaded = ceil(float(size))
        pods["sharedMemory"] = f"{SHARED_GIB + offloaded}Gi"
    if tp > 1:
        pods["startupSeconds"] = LARGE_START_S
    if tp > 1 or offloaded:
        pods["resources"] = {"requests": {"cpu": str(POD_CPUS * tp), "memory": f"{POD_GIB * tp + offloaded}Gi"}}
    return pods


def _yaml(best: Candidate, content: dict[str, Any]) -> str:
    return f"# From weir tune: {best}\n{yaml.safe_dump(content, sort_keys=False, width=1000)}"
