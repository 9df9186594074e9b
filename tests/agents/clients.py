"""The real Claude Code and Codex, set up as docs/agents.md says, with an empty home and their telemetry off."""

import json
import os
from contextlib import contextmanager
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT, Popen

from tests.scripted import ScriptedReplica

INSTALLED = Path(__file__).parents[2] / ".venv-agents"
KEY = "dummy-key"
CODEX_CONFIG = """
model = "m"
model_provider = "weir"
model_context_window = 131072
web_search = "disabled"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false
features.apps = false

[model_providers.weir]
name = "weir"
base_url = {url}
env_key = "WEIR_KEY"
wire_api = "responses"
"""


def claude(url, home, task):
    settings = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": KEY,
        "ANTHROPIC_MODEL": "m",
        **{f"ANTHROPIC_DEFAULT_{size}_MODEL": "m" for size in ("OPUS", "SONNET", "HAIKU")},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "131072",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_TELEMETRY": "1",
        "DISABLE_AUTOUPDATER": "1",
    }
    return [INSTALLED / "claude_agent_sdk/_bundled/claude", "-p", task], settings


def codex(url, home, task):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(CODEX_CONFIG.format(url=json.dumps(f"{url}/v1")))
    return [INSTALLED / "codex_cli_bin/bin/codex", "exec", "--skip-git-repo-check", task], {"WEIR_KEY": KEY}


@contextmanager
def running(client, url, folder, task):
    """It works in `folder`. Whatever it sends to another host goes to a proxy that forwards nothing."""
    home = folder / "home"
    home.mkdir()
    command, settings = client(url, home, task)
    with ScriptedReplica() as dead_end:
        proxies = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"), dead_end.url)
        env = {"PATH": os.defpath, "HOME": str(home), "NO_PROXY": "127.0.0.1", **proxies, **settings}
        with Popen(command, cwd=folder, env=env, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, text=True) as process:
            try:
                yield process
            finally:
                process.kill()
