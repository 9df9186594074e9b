"""Work spread over this machine's cores, in processes that are never left behind."""

import os
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from importlib import import_module
from itertools import count, islice
from math import ceil
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, Self, TypeVar

Item = TypeVar("Item")
Value = TypeVar("Value")

_listener: ContextVar[Callable[[float], object] | None] = ContextVar("listener", default=None)


def cores() -> int:
    """Those that this process may use, within its container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(allowed, ceil(quota / period))
    return allowed


def worked(amount: float) -> None:
    """From within a long item: tell the `on_work` of the workers that run it, if any do."""
    if listener := _listener.get():
        listener(amount)


def start_worker(module: str, stack: ExitStack) -> Connection:
    """Run a module with its end of a pipe. Not through multiprocessing, whose children run the caller's script too."""
    ours, theirs = Pipe()
    stack.enter_context(ours)
    with theirs:
        worker = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(theirs.fileno())],
            env={"OPENBLAS_NUM_THREADS": "1", **os.environ},
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C is the parent's to act on
        )
    stack.enter_context(worker)
    stack.callback(worker.kill)
    return ours


class Workers:
    """A context of processes, one for each core, started as they are needed. With a `size` of 1 there is none."""

    def __init__(self, size: int | None = None, on_work: Callable[[float], object] | None = None) -> None:
        self._on_work = on_work
        self.size = size or cores()
        self._stack = ExitStack()
        self._idle: list[Connection] = []
        self._busy: dict[Connection, int] = {}  # to the index of its item
        self._functions: dict[Connection, object] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
        self._idle, self._busy, self._functions = [], {}, {}

    def map(self, function: Callable[[Item], Value], items: Iterable[Item]) -> Iterator[Value]:
        """As the built-in, with exceptions raised here. One map at a time: the next ends what this has left running.

        An item is taken only when a worker is free. Everything must pickle, and come from a module other than
        `__main__`. A worker is sent the same function object only once, so bind large arguments to that.
        """
        if self.size == 1:
            yield from (self._here(function, item) for item in items)
            return
        if self._busy:
            self.__exit__()
        numbered, answers = enumerate(items), dict[int, tuple[Any, Exception | None]]()
        for index in count():
            while index not in answers:
                for number, item in islice(numbered, self.size - len(self._busy)):
                    self._send(function, number, item)
                if not self._busy:
                    return
                answers |= self._receive()
            value, error = answers.pop(index)
            if error:
                raise error
            yield value

    def _here(self, function: Callable[[Item], Value], item: Item) -> Value:
        token = _listener.set(self._on_work)
        try:
            return function(item)
        finally:
            _listener.reset(token)

    def _send(self, function: object, index: int, item: object) -> None:
        if not self._idle:
            self._idle.append(start_worker(__name__, self._stack))
            self._idle[0].send(sys.path)
        self._busy[pipe := self._idle.pop()] = index
        pipe.send((None if self._functions.get(pipe) is function else function, item))
        self._functions[pipe] = function

    def _receive(self) -> dict[int, tuple[Any, Exception | None]]:
        answers = {}
        for pipe in list(filter(wait(list(self._busy)).__contains__, self._busy)):
            try:
                message = pipe.recv()
            except (EOFError, ConnectionError):
                raise OSError("a worker process ended unexpectedly") from None
            if isinstance(message, tuple):
                answers[self._busy.pop(pipe)] = message
                self._idle.append(pipe)
            elif self._on_work:
                self._on_work(message)
        return answers


def _work(pipe: Connection) -> None:
    with suppress(EOFError, ConnectionError):  # the parent is gone
        sys.path[:] = pipe.recv()
        _listener.set(pipe.send)
        function: Any = None
        while True:
            new, item = pipe.recv()
            function = new or function
            try:
                answer = function(item), None
            except Exception as error:
                error.add_note(traceback.format_exc())
                pipe.send((None, error))
            else:
                pipe.send(answer)


if __name__ == "__main__":
    import_module("loadtest.parallel")._work(Connection(int(sys.argv[1])))  # the copy whose `worked` its work calls
