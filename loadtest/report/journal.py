"""A study's file of records, written as its requests end, so that a kill or a full disk leaves what was measured."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic

import msgspec

from gateway.core.record import Record

FLUSH_S = 0.25


class Journal:
    """The rows of finished runs come first and never change. Those of the run under way follow, as drafts.

    A write that fails is tried again with the next, so the study goes on, and loses nothing if room is made.
    """

    def __init__(self, place: Callable[[], Path], warn: Callable[[str], None]) -> None:
        """`place` is not called until there is something to write."""
        self._place, self._warn = place, warn
        self._settled = self._size = 0  # bytes in the file: of finished runs, and in all
        self._owed = bytearray()  # finished runs that are not among the settled bytes yet
        self._unwritten = bytearray()
        self._flushed = monotonic()
        self._drafted = self._warned = False

    def draft(self, records: Iterable[Record], **labels: object) -> None:
        for row in encoded(records, labels):
            self._unwritten += row
            self._drafted = True
        if self._unwritten and monotonic() - self._flushed >= FLUSH_S:
            with self._patiently():
                self._flush()

    def settle(self, records: Iterable[Record], **labels: object) -> None:
        """A finished run's rows, in place of all drafts."""
        for row in encoded(records, labels):
            self._owed += row
        with self._patiently():
            self.close()

    def close(self) -> None:
        """Drops the drafts. Raises OSError unless the file then holds every finished run."""
        if not (self._owed or self._drafted):
            return
        if self._size == self._settled:
            self._unwritten = self._owed.copy()
            self._flush()
        else:
            with replacing(file := self._place()) as new, shutil.copyfile(file, new).open("ab") as copy:
                copy.truncate(self._settled)
                copy.write(self._owed)
        self._size = self._settled = self._settled + len(self._owed)
        self._owed, self._unwritten, self._drafted = bytearray(), bytearray(), False

    def _flush(self) -> None:
        self._flushed = monotonic()
        if not self._unwritten:
            return
        with self._place().open("ab", buffering=0) as file:
            while self._unwritten:
                size = os.write(file.fileno(), self._unwritten)
                del self._unwritten[:size]
                self._size += size

    @contextmanager
    def _patiently(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._warned:
                self._warn(f"Cannot write the records ({error.strerror}). The study goes on; make room before it ends.")
            self._warned = True


def encoded(records: Iterable[Record], labels: dict[str, object]) -> Iterator[bytes]:
    """`labels` are set on every row, to tell the runs of a study apart."""
    for record in records:
        yield msgspec.json.encode(msgspec.to_builtins(record) | labels if labels else record) + b"\n"


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `file` only when it is whole."""
    new = file.with_name(f".{file.name}.new")
    try:
        yield new
        new.replace(file)
    finally:
        new.unlink(missing_ok=True)
