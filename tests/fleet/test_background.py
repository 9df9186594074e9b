import asyncio
import subprocess
import sys

from gateway import background
from tests.processes import PATIENCE


async def test_a_loop_that_fails_is_logged_and_started_again(monkeypatch, caplog):
    monkeypatch.setattr(background, "RESTART_PAUSE", 0)
    restarted = asyncio.Event()

    async def loop():
        if not caplog.records:
            raise KeyError("a bug")
        restarted.set()

    tasks = background.Background()
    await asyncio.wait_for(tasks.start("loop", loop), PATIENCE)
    assert restarted.is_set() and tasks.failures["loop"].count == 1
    assert "a bug" in caplog.text


def test_a_log_that_nobody_reads_blocks_neither_the_work_nor_the_exit():
    program = (
        "import logging, gateway.logs; gateway.logs.start_logging(); [logging.error('x' * 999) for _ in range(999)]"
    )
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE) as process:
        try:
            assert process.wait(PATIENCE) == 0
            assert b"ERROR weir: xxx" in process.stderr.read(100)
        finally:
            process.kill()
