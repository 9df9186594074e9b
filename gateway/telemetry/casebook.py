"""The last few minutes' symptoms. A request only leaves its record here; the work is done when someone asks."""

import asyncio
from collections import deque

from gateway.core.record import Record
from gateway.diagnosis.symptoms import Symptoms
from gateway.telemetry.trend import STEP, STEPS

MOST_RECORDS, MOST_BLOCKS = 4096, 1 << 18  # that wait to be read
SAMPLE = 500
PERIOD = 30.0
AT_A_TIME = 128  # records between two turns of the event loop


class Casebook:
    def __init__(self) -> None:
        self._unread: deque[Record] = deque()
        self._blocks = 0
        self._overflowed = False
        self._periods: dict[float, Symptoms] = {}  # by their start

    def add(self, record: Record) -> None:
        self._unread.append(record)
        self._blocks += len(record.hash_ids or ())
        while len(self._unread) > MOST_RECORDS or self._blocks > MOST_BLOCKS:
            self._oldest()
            self._overflowed = True

    async def symptoms(self, now: float) -> Symptoms:
        if self._overflowed:  # the gap would look like a lull
            self._periods, self._overflowed = {}, False
        horizon = now - STEP * STEPS
        for number in range(1, len(self._unread) + 1):
            if not self._unread:
                break
            record = self._oldest()
            if (ended := (record.time or now) + record.lasted_s) > horizon:
                if (start := ended - ended % PERIOD) not in self._periods:
                    self._periods[start] = Symptoms(SAMPLE)
                self._periods[start].add(record)
            if not number % AT_A_TIME:
                await asyncio.sleep(0)
        self._periods = {start: each for start, each in self._periods.items() if start + PERIOD > horizon}
        return Symptoms.merged(self._periods.values(), SAMPLE)

    def _oldest(self) -> Record:
        record = self._unread.popleft()
        self._blocks -= len(record.hash_ids or ())
        return record
