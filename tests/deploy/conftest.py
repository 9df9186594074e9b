import subprocess
from pathlib import Path

import pytest


@pytest.fixture
def deploy():
    return Path(__file__).parents[2] / "deploy"


@pytest.fixture
def tool(deploy):
    """Runs a program in deploy/, and gives what it printed."""

    def run(*command, succeeds=True):
        result = subprocess.run(list(map(str, command)), cwd=deploy, capture_output=True, text=True)
        assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
        return result.stdout if succeeds else result.stderr

    return run
