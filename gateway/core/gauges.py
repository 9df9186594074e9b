"""What a replica's own gauges add to the gateway's view: its queue, and requests that bypass every gateway."""

from math import inf
from typing import NamedTuple

SCRAPE_LIFE = 10.0  # seconds after which a scrape says nothing


class Load(NamedTuple):
    running: float
    waiting: float
    kv_usage: float | None = None  # 0 to 1


class Gauges:
    """A gauge lags a step behind, so a surplus of requests counts only when two scrapes in a row agree on it."""

    def __init__(self) -> None:
        self._most_known = 0  # sequences known to be there at once since the last scrape
        self.drop(0)

    def drop(self, requests: int) -> None:
        self.load: Load | None = None
        self.waiting, self.running = 0.0, float(requests)  # corrected by what was sent and ended since
        self.surplus = self.bypassing = 0
        self.expires = inf

    def read(self, load: Load, sequences: int, now: float) -> None:
        self.load, self.expires = load, now + SCRAPE_LIFE
        self.waiting, self.running = load.waiting, load.running
        surplus = max(round(load.running + load.waiting) - self._most_known, 0)
        self.bypassing = min(surplus, self.surplus)
        self.surplus, self._most_known = surplus, sequences

    def sent(self, sequences: int) -> None:
        if sequences > self._most_known:
            self._most_known = sequences
        if self.waiting:
            self.waiting += 1
        else:
            self.running += 1

    def ended(self) -> None:
        if self.waiting >= 1:
            self.waiting -= 1
        else:
            self.running = self.running - 1 if self.running > 1 else 0.0
