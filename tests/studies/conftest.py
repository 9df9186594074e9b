import json
import shlex
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
from click.testing import CliRunner

from weir.__main__ import main


@dataclass
class Finished:
    status: int
    stdout: str
    output: str
    folder: Path

    def json(self, name):
        return json.loads((self.folder / name).read_text())

    @property
    def summary(self):
        return self.json("summary.json")

    @property
    def page(self):
        return (self.folder / "report.html").read_text()

    def rows(self, name="requests.jsonl"):
        return [json.loads(line) for line in (self.folder / name).read_text().splitlines()]


@pytest.fixture
def weir(tmp_path, monkeypatch):
    """Runs a command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    handlers = {stop: signal.getsignal(stop) for stop in (signal.SIGINT, signal.SIGTERM)}

    def run(line, *more, out="out", status=0):
        arguments = [*shlex.split(line), *more, *(["--out", out] if out else [])]
        result = CliRunner().invoke(main, arguments, prog_name="weir", catch_exceptions=False)
        assert result.exit_code == status, result.output
        return Finished(result.exit_code, result.stdout, result.output, tmp_path / (out or ""))

    yield run
    for stop, handler in handlers.items():
        signal.signal(stop, handler)
