"""Finds a model's config: in a file, in a folder or on the Hugging Face hub."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx

from gateway.core.errors import InputError

MAX_BYTES = 16 << 20
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
# NVIDIA's ModelOpt checkpoints may name their quantisation only in this file.
QUANT_FILE = "hf_quant_config.json"


def load_config(source: str, revision: str = "main") -> tuple[dict[str, Any], str]:
    """The config, and the model's name for `vllm serve`."""
    path = Path(source).expanduser()
    if path.exists():
        file = path / "config.json" if path.is_dir() else path
        if not file.exists():
            raise InputError(f"{source} has no config.json; give the folder that holds the model's weights")
        if file.name != "config.json":
            return _read(file), "MODEL"
        sidecar = file.with_name(QUANT_FILE)
        return _merged(_read(file), _read(sidecar) if sidecar.exists() else None), str(file.parent)
    if source.endswith(".json") or not HUB_NAME.fullmatch(source):
        raise InputError(f"{source}: no such file or folder, and not a hub name such as Qwen/Qwen3-8B")
    config = _fetch(source, revision, "config.json")
    if config is None:
        raise InputError(f"{source}: no such file or folder, and the hub has no config.json for it at {revision}")
    sidecar_wanted = "quantization_config" not in config
    return _merged(config, _fetch(source, revision, QUANT_FILE, optional=True) if sidecar_wanted else None), source


def _merged(config: dict[str, Any], sidecar: dict[str, Any] | None) -> dict[str, Any]:
    return {"quantization_config": sidecar.get("quantization"), **config} if sidecar else config


def _read(file: Path) -> dict[str, Any]:
    with file.open("rb") as stream:
        return _parse(stream.read(MAX_BYTES + 1), str(file))


def _fetch(name: str, revision: str, file: str, *, optional: bool = False) -> dict[str, Any] | None:
    hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    token = _token()
    url = f"{hub}/{name}/resolve/{quote(revision, safe='')}/{file}"
    try:
        response = httpx.get(
            url, headers={"authorization": f"Bearer {token}"} if token else {}, follow_redirects=True, timeout=20
        )
    except httpx.HTTPError as error:
        raise InputError(f"{name} is not a file or folder, and {hub} could not be reached: {error}") from error
    if response.is_success:
        return _parse(response.content, url)
    if response.status_code == 404 or (optional and response.is_client_error):
        return None
    raise InputError(
        f"{name} is not a file or folder, and the hub answered {response.status_code}; check the name, "
        "run `hf auth login` or set HF_TOKEN if the model is gated or private, or give the path of its config.json"
    )


def _token() -> str:
    """Found as the hub's own client finds it: in the environment, else where `hf auth login` stored it."""
    env = os.environ
    token = env.get("HF_TOKEN", "").strip() or env.get("HUGGING_FACE_HUB_TOKEN", "").strip()
    if not token and env.get("HF_HUB_DISABLE_IMPLICIT_TOKEN", "").lower() not in ("1", "on", "yes", "true"):
        home = env.get("HF_HOME") or f"{env.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
        with suppress(OSError):  # a public model needs none
            file = Path(os.path.expandvars(env.get("HF_TOKEN_PATH") or f"{home}/token")).expanduser()
            token = file.read_text(encoding="utf-8-sig", errors="replace").strip()
    if not re.fullmatch(r"[!-~]*", token):  # httpx would quote it in its error
        raise InputError("the Hugging Face token has a space or a stray character; set HF_TOKEN or run `hf auth login`")
    return token


def _parse(data: bytes, where: str) -> dict[str, Any]:
    if len(data) > MAX_BYTES:
        raise InputError(f"{where} is over {MAX_BYTES >> 20} MiB; give the model's config.json, not its weights")
    try:
        config = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not valid JSON: {error}") from error
    if not isinstance(config, dict):
        raise InputError(f"{where} is not a model config: it must hold one JSON object")
    return config
