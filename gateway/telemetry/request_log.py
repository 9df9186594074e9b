"""The request log. A thread does all file work, so a slow, full or blocked file never holds up a request."""

import errno
import logging
import os
import threading
import time
from collections import deque
from pathlib import Path

import msgspec

from gateway.core.errors import InputError
from gateway.core.record import Record

BACKLOG_BYTES = 16 << 20
FLUSH_INTERVAL = 0.05
TAIL_BYTES, TAIL_ROWS = 1 << 20, 100  # a gateway that crashes again and again tears a row each time

log = logging.getLogger(__name__)


class RequestLog:
    """Appends rows to `path`, and to a new file there once the old one is renamed or deleted."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.dropped = 0
        self._encoder = msgspec.json.Encoder()
        self._rows: deque[bytes] = deque()
        # Each has one writing thread, so their difference is the backlog without a lock.
        self._accepted = 0
        self._released = 0
        self._unwritten = b""
        self._mid_row = False
        self._descriptor: int | None = None
        self._closing = threading.Event()
        try:
            self._origin = _origin(_tail(path))
            self._follow_path()
        except OSError as error:
            if error.errno != errno.ENXIO:  # a pipe whose reader has yet to come
                raise InputError(f"cannot open the request log {path}: {error.strerror}") from None
        self._thread = threading.Thread(target=self._run, name="request-log", daemon=True)
        self._thread.start()

    def write(self, record: Record) -> None:
        if self._accepted - self._released > BACKLOG_BYTES:
            self.dropped += 1
            return
        if record.time is not None:
            record.arrival_s = round((record.time - self._origin) * 1e6) / 1e6  # far cheaper than rounding to digits
        row = self._encoder.encode(record) + b"\n"
        self._accepted += len(row)
        self._rows.append(row)

    def close(self, timeout: float = 0.0) -> None:
        """The thread writes what is left and ends; wait up to `timeout` for that."""
        self._closing.set()
        self._thread.join(timeout)

    def _run(self) -> None:
        failing = closing = False
        while not closing:
            closing = self._closing.wait(FLUSH_INTERVAL)
            try:
                self._flush()
                failing = False
            except OSError as error:
                if not failing:
                    log.warning("cannot write the request log %s, and will keep trying: %s", self.path, error.strerror)
                failing = True
        if self._descriptor is not None:
            os.close(self._descriptor)

    def _flush(self) -> None:
        """What a failed write left is written first next time, so a full disk tears no row."""
        while self._unwritten or self._rows:
            descriptor = self._follow_path()
            if not self._unwritten:
                self._unwritten = b"".join([self._rows.popleft() for _ in range(len(self._rows))])
            self._release(os.write(descriptor, self._unwritten))
            if not self._unwritten and not self._closing.is_set():
                return

    def _release(self, size: int) -> None:
        self._mid_row = self._unwritten[size - 1 : size] != b"\n"
        self._unwritten = self._unwritten[size:]
        self._released += size

    def _follow_path(self) -> int:
        if self._descriptor is not None:
            if self.path.exists() and os.path.samestat(self.path.stat(), os.fstat(self._descriptor)):
                return self._descriptor
            rotated, self._descriptor = self._descriptor, None
            os.close(rotated)
            if self._mid_row:
                self._release(self._unwritten.index(b"\n") + 1)
        self._descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o644)
        os.set_blocking(self._descriptor, True)  # only opening a pipe must not wait
        if _tail(self.path)[-1:] not in (b"", b"\n"):  # a crash cut the last row short
            self._unwritten = b"\n" + self._unwritten
            self._released -= 1
        return self._descriptor


def _tail(path: Path) -> bytes:
    if not path.is_file() or not os.access(path, os.R_OK):
        return b""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - TAIL_BYTES))
        return file.read()


def _origin(tail: bytes) -> float:
    """The Unix time of `arrival_s` zero. Rows after a restart keep the file's, so the file stays one trace."""
    for row in reversed(tail.splitlines()[-TAIL_ROWS:]):
        try:
            record = msgspec.json.decode(row, type=Record)
        except (msgspec.DecodeError, UnicodeDecodeError):
            continue
        if record.time is not None:
            return record.time - record.arrival_s
    return time.time()
