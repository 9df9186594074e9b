"""Real servers as a target: a URL as it is, or replicas behind a gateway that each run starts anew."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import msgspec

from gateway.core.errors import InputError
from gateway.core.record import Record
from gateway.core.settings import Settings
from gateway.core.slo import recorded
from loadtest.known_error import KnownError
from loadtest.live.endpoint import Endpoint, ServedModel
from loadtest.live.probe import probe
from loadtest.live.progress import Watch
from loadtest.live.run import run_load
from loadtest.studies.own_gateway import own_gateway
from loadtest.studies.scraper import Scraper
from loadtest.studies.target import Run, Tester
from loadtest.workload.model import Workload


class LiveTarget:
    live = True

    def __init__(self, endpoint: Endpoint, *, routed: bool, processes: int = 1, scrape: Sequence[str] = ()) -> None:
        """`scrape` names the engines behind a URL that has no engine's metrics of its own."""
        self.endpoint, self.routed = endpoint, routed
        self.replicas = self.gpus = len(scrape or endpoint.urls)
        self._processes = processes
        self._scraper = Scraper(replace(endpoint, urls=tuple(scrape or endpoint.urls)).backends())

    @cached_property
    def server(self) -> ServedModel:
        """Behind a gateway it is enough that one replica answers."""
        errors = []
        for urls in [(url,) for url in self.endpoint.urls] if self.routed else [self.endpoint.urls]:
            try:
                return probe(replace(self.endpoint, urls=urls))
            except InputError as error:
                errors.append(error)
        raise errors[0]

    @property
    def label(self) -> str:
        return f"{self.server.model} at {', '.join(self.endpoint.urls)}"

    @property
    def model(self) -> str:
        return self.server.model

    @property
    def simulated(self) -> bool:
        return self.server.simulated

    @property
    def estimated(self) -> KnownError | None:
        return self.server.estimated

    @property
    def context_limit(self) -> int | None:
        return self.server.max_model_len

    def run(
        self, workload: Workload, settings: Settings, seed: int, label: str | None, watch: Watch | None = None
    ) -> Run:
        def mark(records: Sequence[Record]) -> None:
            for record in records:
                record.slo = recorded(settings.slo_for(self.model, record.service_class))
                record.policy = settings.policy if self.routed else None

        def ended(records: Sequence[Record]) -> None:
            if watch:
                mark(records)
                watch(records)

        if self.routed:
            run = self._through_gateway(workload, settings, label, ended)
        else:
            run = self._send(workload, self.server.endpoint, label, ended)
        mark(run.records)
        return run

    def _through_gateway(self, workload: Workload, settings: Settings, label: str | None, watch: Watch) -> Run:
        with own_gateway(self.endpoint.urls, self.endpoint.api_key, settings) as gateway:
            keys: dict[str, Any] = {"api_key": gateway.api_key, "class_keys": gateway.class_keys}
            run = self._send(workload, replace(self.server.endpoint, urls=(gateway.url,), **keys), label, watch)
            errors = gateway.policy_errors()
        return replace(run, notes=(*gateway.notes, *run.notes), policy_errors=errors)

    def _send(self, workload: Workload, endpoint: Endpoint, label: str | None, watch: Watch) -> Run:
        server = replace(self.server, endpoint=endpoint)
        with self._scraper.reading() as readings:
            result = run_load(workload, server, processes=self._processes, label=label, watch=watch)
        origin = next((record.time - record.arrival_s for record in result.records if record.time), 0.0)
        return Run(
            records=result.records,
            window_s=result.window_s,
            interrupted=result.interrupted,
            readings=[reading._replace(time_s=reading.time_s - origin) for reading in readings],
            tester=msgspec.convert(result.health, Tester, from_attributes=True),
            notes=(*self.server.notes, *result.health.warnings()),
        )

    def with_host_cache(self, tokens: float) -> None:
        return None

    def manifest(self) -> dict[str, Any]:
        return {
            "urls": list(self.endpoint.urls),
            "own_gateway": self.routed,
            "model": self.server.model,
            "max_model_len": self.server.max_model_len,
            "api": self.server.api,
            "engines": dict(self._scraper.engines),
        }
