"""Other `weir` commands, run for the length of a study and never left behind."""

import ctypes
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from gateway.core.errors import InputError

PATIENCE_S = 120.0
PR_SET_PDEATHSIG = 1
_ADDRESS = re.compile(r"(?:^|listening on )(http://127\.0\.0\.1:\d+)(?=\s)", re.MULTILINE)

T = TypeVar("T")


@dataclass(frozen=True)
class Child:
    name: str
    process: subprocess.Popen[bytes]
    log: Path

    def addresses(self, count: int) -> list[str]:
        """The URLs that it prints once it listens."""
        return self.wait_for(lambda: found if len(found := _ADDRESS.findall(self._output())) >= count else [])

    def wait_for(self, condition: Callable[[], T]) -> T:
        deadline = time.monotonic() + PATIENCE_S
        while not (value := condition()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise InputError(f"`weir {self.name}` did not come up:\n{self._output()[-2000:]}")
            time.sleep(0.02)
        return value

    def _output(self) -> str:
        return self.log.read_text(encoding="utf-8", errors="replace")


def child_environment(added: Mapping[str, str] | None) -> dict[str, str]:
    """A production gateway's Redis, keys and collector may be in the environment, so a child gets none of those."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("WEIR_", "OTEL_"))}
    return inherited | dict(added or {})


@contextmanager
def started(arguments: Sequence[str], env: Mapping[str, str] | None = None) -> Iterator[Child]:
    with tempfile.NamedTemporaryFile(prefix="weir-", suffix=".log") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "weir", *arguments],
            env=child_environment(env),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # Ctrl-C is for the study, which still needs the child while it winds up
            preexec_fn=_end_with_parent if sys.platform == "linux" else None,
        )
        try:
            yield Child(arguments[0], process, Path(log.name))
        finally:
            process.kill()
            process.wait()


def _end_with_parent() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
