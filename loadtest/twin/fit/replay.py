"""A stretch of recorded traffic through the engine model, and how far the result is from what was measured."""

import sys
from collections.abc import Sequence as Listing
from typing import NamedTuple

import numpy as np

from loadtest.twin.engine import Engine
from loadtest.twin.fit.stretch import RequestTiming, Sent, Stretch
from loadtest.twin.profile import Profile
from loadtest.twin.sequence import Sequence

MOST_STEPS = 300_000
STEPS_EACH = 100  # far more than a request takes beside its prefill, unless the cache thrashes
UNMEASURED = RequestTiming()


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


class Replay:
    """The model's timing for each request that has a measured one, and an empty timing for the others.

    Its steps are bounded. A request that they do not reach gets the time of the last.
    """

    def __init__(self, profile: Profile, stretch: Stretch) -> None:
        self._engine, sent, origin = Engine(profile), stretch.sent, stretch.sent[0].at
        sequences = [
            Sequence(r.prompt, r.output, blocks, r.first is not None, r.measured != UNMEASURED, r.cached)
            for r, blocks in zip(sent, stretch.blocks, strict=True)
        ]
        self._awaited = sum([sequence.owner for sequence in sequences])  # `owner` is whether it is measured
        self._firsts: dict[Sequence, float] = {}
        self._lasts: dict[Sequence, float] = {}
        self._steps, self._now = 0, 0.0
        chunks = sum([request.prompt for request in sent]) // profile.max_num_batched_tokens
        self._most_steps = min(STEPS_EACH * len(sent) + 4 * chunks + 1000, MOST_STEPS)
        for time, aborts, index in stretch.events:
            if not self._run(time - origin):
                break
            if aborts:
                self._engine.abort(sequences[index])
            else:
                self._engine.add(sequences[index], time - origin)
        else:
            self._run(sys.float_info.max)
        self.work = self._steps + stretch.fixed_work
        self.timings = [
            _timing(request, self._firsts.get(each, self._now) + origin, self._lasts.get(each, self._now) + origin)
            if each.owner
            else UNMEASURED
            for request, each in zip(sent, sequences, strict=True)
        ]

    def _run(self, until: float) -> bool:
        """Whether to go on."""
        for batch in self._engine.run(until):
            self._now = at = batch.at
            for sequence in batch.started:
                self._firsts.setdefault(sequence, at)
            for sequence in batch.finished:
                self._lasts[sequence] = at
                self._awaited -= sequence.owner
            self._steps += 1
            if not self._awaited or self._steps >= self._most_steps:
                return False
        return True


def misses(profile: Profile, stretches: Listing[Stretch]) -> list[Miss]:
    return compared(stretches, [Replay(profile, stretch).timings for stretch in stretches])


def compared(stretches: Listing[Stretch], timings: Listing[list[RequestTiming]]) -> list[Miss]:
    """The median and the 95th percentile over all these stretches together."""
    measured = np.array([request.measured for stretch in stretches for request in stretch.sent], dtype=float)
    modelled = np.array([timing for each in timings for timing in each], dtype=float)
    return [
        Miss(metric, q, float(np.nanpercentile(real, q)), float(np.nanpercentile(model, q)))
        for metric, real, model in zip(RequestTiming._fields, measured.T, modelled.T, strict=True)
        if not np.isnan(real).all()
        for q in (50, 95)
    ]


def _timing(request: Sent, first: float, last: float) -> RequestTiming:
    if request.measured.e2e:
        return RequestTiming(e2e=1000 * (last - request.at))
    tpot = 1000 * (last - first) / (request.output - 1) if request.measured.tpot else None
    return RequestTiming(1000 * (first - request.at), tpot)
