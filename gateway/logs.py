"""The gateway's own log. A thread writes it, so a full pipe or disk never holds up a stream."""

import logging
import os
import queue
import threading
from contextlib import suppress

MAX_UNWRITTEN = 10_000  # lines; more are dropped
LAST_WRITES = 1.0


class BackgroundHandler(logging.Handler):
    """Unlike QueueListener it holds no lock while it writes, so a blocked write cannot block the exit either."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() < MAX_UNWRITTEN:
            self._lines.put(self.format(record) + "\n")

    def close(self) -> None:
        self._lines.put(None)
        self._writer.join(LAST_WRITES)
        super().close()

    def _write(self) -> None:
        for line in iter(self._lines.get, None):
            with suppress(OSError):
                os.write(2, line.encode(errors="replace"))


def start_logging() -> None:
    if not logging.root.handlers:
        logging.basicConfig(format="%(asctime)s %(levelname)s weir: %(message)s", handlers=[BackgroundHandler()])
