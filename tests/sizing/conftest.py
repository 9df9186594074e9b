import json

import pytest
from click.testing import CliRunner

from weir.__main__ import main


@pytest.fixture
def run_size(tmp_path):
    """Runs `weir size` on a config given as a dict, or on a path or name."""

    def run(config, flags="--gpu h100"):
        if isinstance(config, dict):
            (tmp_path / "model.json").write_text(json.dumps(config))
            config = tmp_path / "model.json"
        return CliRunner().invoke(main, ["size", str(config), *flags.split()])

    return run


@pytest.fixture
def size(run_size):
    def answer(config, flags="--gpu h100"):
        result = run_size(config, f"{flags} --json")
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    return answer
