"""Which turns fall due when one ends. It has no clock, so the twin and the load tester follow the same one."""

from collections import defaultdict

from loadtest.workload.model import Workload

RESTART_S = 1.0  # an agent stops at an error, and is started on another session this much later


class Agenda:
    def __init__(self, workload: Workload) -> None:
        self._requests = workload.requests
        self._waiting: dict[int, list[int]] = defaultdict(list)
        self._awaited: dict[int, int] = {}  # how many, by the turn that joins subagents
        self._opener: dict[int, int] = {}
        self._running: dict[int, int] = {}  # turns that are due or sent, by their session's first
        self._abandoned: set[int] = set()
        for index, request in enumerate(self._requests):
            if request.follows is not None:
                self._opener[index] = self._opener.get(request.follows, request.follows)
                for before in (request.follows, *request.joins):
                    self._waiting[before].append(index)
                if request.joins:
                    self._awaited[index] = 1 + len(request.joins)

    def ended(self, index: int, *, served: bool) -> tuple[list[int], float | None]:
        """The turns whose think time begins now, and if the session is over, the pause before its client's next."""
        opener = self._opener.get(index, index)
        if not served and self._requests[index].session:
            self._abandoned.add(opener)
        due = [] if opener in self._abandoned else list(filter(self._released, self._waiting.get(index, ())))
        if running := self._running.pop(opener, 1) - 1 + len(due):
            self._running[opener] = running
            return due, None
        return due, RESTART_S if opener in self._abandoned else 0.0

    def _released(self, index: int) -> bool:
        if left := self._awaited.pop(index, 1) - 1:
            self._awaited[index] = left
        return not left
