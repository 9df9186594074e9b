"""A stretch of recorded traffic through the engine model, and how far the result is from what was measured."""

import sys
from collections.abc import Sequence as Listing
from math import inf
from typing import NamedTuple

import numpy as np

from loadtest.twin.engine import Engine
from loadtest.twin.fit.stretch import RequestTiming, Sent, Stretch
from loadtest.twin.profile import Profile
from loadtest.twin.sequence import Sequence


class Miss(NamedTuple):
    """One percentile of one metric, in milliseconds."""

    metric: str
    percentile: int
    measured: float
    modelled: float

    @property
    def label(self) -> str:
        return f"{self.metric.upper()} p{self.percentile}"

    @property
    def error(self) -> float:
        return self.modelled / self.measured - 1


def replay(profile: Profile, stretch: Stretch) -> list[RequestTiming]:
    """The model's timing for each request that has a measured one, and an empty timing for the others."""
    engine, origin = Engine(profile), stretch.sent[0].at
    sequences = [
        Sequence(r.prompt, r.output, r.blocks, stream=r.first is not None, warm=r.cached) for r in stretch.sent
    ]
    events = [(request.at, False, index) for index, request in enumerate(stretch.sent)]
    events += [(request.until, True, index) for index, request in enumerate(stretch.sent) if not request.whole]
    firsts: dict[Sequence, float] = {}
    lasts: dict[Sequence, float] = {}
    for time, aborts, index in sorted(events):
        _run(engine, time - origin, firsts, lasts)
        if aborts:
            engine.abort(sequences[index])
        else:
            engine.add(sequences[index], time - origin)
    _run(engine, sys.float_info.max, firsts, lasts)
    return [
        _timing(request, firsts[sequence] + origin, lasts[sequence] + origin)
        if any(request.measured)
        else RequestTiming()
        for request, sequence in zip(stretch.sent, sequences, strict=True)
    ]


def misses(profile: Profile, stretches: Listing[Stretch]) -> list[Miss]:
    """The median and the 95th percentile over all these stretches together."""
    measured = np.array([request.measured for stretch in stretches for request in stretch.sent], dtype=float)
    modelled = np.array([timing for stretch in stretches for timing in replay(profile, stretch)], dtype=float)
    return [
        Miss(metric, q, float(np.nanpercentile(real, q)), float(np.nanpercentile(model, q)))
        for metric, real, model in zip(RequestTiming._fields, measured.T, modelled.T, strict=True)
        if not np.isnan(real).all()
        for q in (50, 95)
    ]


def _run(engine: Engine, until: float, firsts: dict[Sequence, float], lasts: dict[Sequence, float]) -> None:
    while batch := engine.emit(until):
        for sequence in batch.started:
            firsts.setdefault(sequence, batch.at)
        for sequence in batch.finished:
            lasts[sequence] = batch.at
        if engine.quiet_until() > -inf:
            engine.coast(until)


def _timing(request: Sent, first: float, last: float) -> RequestTiming:
    if request.measured.e2e:
        return RequestTiming(e2e=1000 * (last - request.at))
    tpot = 1000 * (last - first) / (request.output - 1) if request.measured.tpot else None
    return RequestTiming(1000 * (first - request.at), tpot)
