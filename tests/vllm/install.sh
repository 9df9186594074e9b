#!/bin/bash
# The official vLLM wheel without its GPU dependencies, plus the cpushim plugin: install.sh VENV [VERSION]
# Takes 2.1 GB. cpushim uses vLLM's internal worker interface, so only the oldest and the newest version are tried.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
venv=${1:?usage: install.sh VENV [VERSION]} version=${2:-0.36.0}
pip() { "$venv/bin/pip" -q --no-input "$@"; }

export UV_NO_CACHE=1 PIP_NO_CACHE_DIR=1  # the caches would keep gigabytes for each version
python3 -m venv "$venv"
pip install --no-compile uv==0.14.0 torch==2.13.0 pandas  # `vllm bench serve` reads a file of prompts with pandas
pip install --no-compile --no-deps "vllm==$version"
"$venv/bin/python" - > "$venv/requirements.txt" <<'PYTHON'
import re
from importlib.metadata import requires

gpu = re.compile(r"torch|PyNv|flashinfer|tilelang|nvidia|nvtx|fastsafe|instant|quack|tokenspeed|humming")
print("\n".join(r for r in requires("vllm") if "extra ==" not in r and not gpu.match(r)))
PYTHON
"$venv/bin/uv" pip install -q --system-certs -p "$venv/bin/python" torch==2.13.0 -r "$venv/requirements.txt" -e "$here/cpushim"
"$venv/bin/uv" pip uninstall -q -p "$venv/bin/python" triton  # 1 GB, unused
