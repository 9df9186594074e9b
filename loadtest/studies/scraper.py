"""Reads live replicas' own metrics while a run goes on."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import httpx

from gateway.fleet.backend import Backend
from gateway.fleet.scrape import Scrape, read_page
from loadtest.studies.engines import TimedScrape

PERIOD_S, TIMEOUT_S = 0.5, 2.0


@dataclass
class Scraper:
    backends: Sequence[Backend]
    engines: dict[str, dict[str, Any]] = field(default_factory=dict)  # each one's version and cache settings

    @contextmanager
    def reading(self) -> Iterator[list[TimedScrape]]:
        """The readings have Unix times. Each replica has a thread, so one that hangs delays nothing."""
        readings: list[TimedScrape] = []
        done = threading.Event()
        threads = [
            threading.Thread(target=self._watch, args=(backend, readings, done), daemon=True)
            for backend in self.backends
        ]
        for thread in threads:
            thread.start()
        try:
            yield readings
        finally:
            done.set()
            deadline = time.monotonic() + PERIOD_S
            for thread in threads:
                thread.join(max(deadline - time.monotonic(), 0))

    def _watch(self, backend: Backend, readings: list[TimedScrape], done: threading.Event) -> None:
        """Ends after one more reading once `done`, or at once if the server has no engine's metrics."""
        with httpx.Client(
            base_url=backend.url,
            headers=backend.headers,
            verify=backend.tls or False,
            trust_env=False,
            timeout=TIMEOUT_S,
        ) as http:
            last = False
            while (page := self._read(backend.url, http)) != Scrape():
                if page:
                    readings.append(TimedScrape(time.time(), backend.url, page))
                if last:
                    return
                last = done.wait(PERIOD_S)

    def _read(self, name: str, http: httpx.Client) -> Scrape | None:
        """None if the server did not answer this time."""
        try:
            page = read_page(http.get("/metrics").content)
        except httpx.HTTPError:
            return None
        if name not in self.engines:
            self.engines[name] = {"version": None, "kv_tokens": page.kv_tokens, "cache_config": page.cache_config}
            with suppress(httpx.HTTPError, ValueError, LookupError, TypeError):
                self.engines[name]["version"] = str(http.get("/version").json()["version"])
        return page
