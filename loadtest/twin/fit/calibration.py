"""A short set of loads against one live replica, which between them show every cost of the engine model."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf
from random import Random
from statistics import median
from typing import Any

import httpx
from msgspec.structs import asdict

from gateway.core.errors import InputError
from gateway.diagnosis.reasons import explained
from gateway.diagnosis.symptoms import code_of
from gateway.fleet.scrape import Scrape, read_page
from loadtest.live.endpoint import ServedModel
from loadtest.live.run import run_load
from loadtest.twin.fit.stretch import Row
from loadtest.workload.model import Arrival, Workload

LONGEST_S = 8.0  # a load that would take longer than this is left out, once enough others have run
CHECK_S = 12.0
# Clients, prompt tokens, output tokens and requests for each client; the quickest first.
CLOSED_LOOPS = (
    (1, 128, 16, 3),
    (1, 1024, 16, 3),
    (4, 128, 32, 1),
    (1, 512, 16, 3),
    (1, 2048, 16, 2),
    (4, 1024, 64, 2),
    (16, 128, 64, 1),
    (1, 4096, 16, 2),
    (64, 128, 96, 1),
    (1, 16384, 16, 1),
    (16, 1024, 64, 2),
    (12, 4096, 64, 1),
    (48, 1024, 128, 1),
    (256, 128, 96, 1),
    (1, 65536, 16, 1),
)
ALWAYS = 3


@dataclass
class Calibration:
    server: ServedModel
    rows: list[Row] = field(default_factory=list)
    _token_s: float = inf
    _step_s: float = inf

    def run(self) -> list[Row]:
        """Closed loops to fit, then Poisson arrivals to check the fit on."""
        # A first meeting with a batch's shape can compile kernels, so these two are thrown away.
        for clients, prompt in ((1, 128), (4, 512)):
            self._send("warm-up", Workload([self._request(prompt, 4)] * clients, inf, clients))
        for name, workload in self._closed_loops():
            self._note(self._send(name, workload))
        self.rows += self._send("poisson", self._poisson())
        return self.rows

    def limits(self) -> dict[str, Any]:
        """The fields of a profile that the server states."""
        page, backend = Scrape(), self.server.endpoint.backends()[0]
        with suppress(httpx.HTTPError):
            url, verify = f"{backend.url}/metrics", backend.tls or False
            page = read_page(httpx.get(url, headers=backend.headers, verify=verify, trust_env=False).content)
        block = page.cache_config.get("block_size", "")
        stated = {
            "max_model_len": self.server.max_model_len,
            "kv_tokens": int(page.kv_tokens or 0),
            "block_tokens": int(block) if block.isdecimal() else None,
        }
        caching = page.cache_config.get("enable_prefix_caching") != "False"
        return {name: value for name, value in stated.items() if value} | {"prefix_caching": caching}

    def _closed_loops(self) -> Iterator[tuple[str, Workload]]:
        done = set()
        for index, (clients, prompt, output, waves) in enumerate(CLOSED_LOOPS):
            request = self._request(prompt, output)
            name = f"closed-c{clients}-{request.input_tokens}x{request.output_tokens}"
            seconds = waves * (clients * request.input_tokens * self._token_s + output * self._step_s)
            if name not in done and (index < ALWAYS or seconds < LONGEST_S):
                done.add(name)
                yield name, Workload([request] * (clients * waves), inf, clients)

    def _poisson(self) -> Workload:
        """Prompts of mixed sizes, at a rate where prefill takes about a quarter of the replica's time."""
        random, clock, requests = Random(0), 0.0, list[Arrival]()
        lone = min(row.ttft_ms for row in self.rows if row.ttft_ms) / 1000
        prefill_s = lone + self._request(1024, 64).input_tokens * self._token_s
        while len(requests) < 8 or (clock < CHECK_S and len(requests) < 100):
            requests.append(self._request(random.randint(256, 1792), random.randint(32, 96), clock))
            clock += random.expovariate(min(0.3 / prefill_s, 20))
        return Workload(requests, clock)

    def _request(self, prompt: int, output: int, arrival_s: float = 0.0) -> Arrival:
        context = self.server.max_model_len or 4096
        output = min(output, context // 4)
        return Arrival(arrival_s, min(prompt, context - output - 8), output)

    def _send(self, name: str, workload: Workload) -> list[Row]:
        result = run_load(workload, self.server, label=name)
        if result.interrupted:
            raise KeyboardInterrupt
        if not any(record.outcome == "ok" for record in result.records):
            raise InputError(
                f"the replica served no request of the load {name}: {explained(code_of(result.records[0]))}"
            )
        return [Row(**asdict(record), scenario=name) for record in result.records]

    def _note(self, rows: list[Row]) -> None:
        self.rows += rows
        served = [row for row in rows if row.ttft_ms and row.input_tokens]
        if not served:
            raise InputError("the replica does not stream its answers, so its costs cannot be told apart")
        self._token_s = min(self._token_s, *((row.ttft_ms or 0) / 1000 / (row.input_tokens or 1) for row in served))
        self._step_s = min(self._step_s, median(row.tpot_ms or 0.0 for row in served) / 1000)
