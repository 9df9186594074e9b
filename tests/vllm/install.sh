#!/bin/bash
# The official vLLM wheel without its GPU dependencies, plus the cpushim plugin: install.sh VENV
# Takes 2.3 GB. cpushim uses vLLM's internal worker interface, so the version is pinned.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
venv=${1:?usage: install.sh VENV}
pip() { "$venv/bin/pip" -q --no-input "$@"; }

python3 -m venv "$venv"
pip install --no-compile uv torch==2.13.0 pandas  # `vllm bench serve` reads a file of prompts with pandas
pip install --no-compile --no-deps vllm==0.35.0
"$venv/bin/python" - > "$venv/requirements.txt" <<'PYTHON'
import re
from importlib.metadata import requires

gpu = re.compile(r"torch|PyNv|flashinfer|tilelang|nvidia|nvtx|fastsafe|instant|quack|tokenspeed|humming")
print("\n".join(r for r in requires("vllm") if "extra ==" not in r and not gpu.match(r)))
PYTHON
"$venv/bin/uv" pip install -q --system-certs -p "$venv/bin/python" torch==2.13.0 -r "$venv/requirements.txt" -e "$here/cpushim"
"$venv/bin/uv" pip uninstall -q -p "$venv/bin/python" triton  # 1 GB, unused
