"""The search: one knob at a time, with every challenger raced at one load just above the leader's capacity.

One that fails there cannot be better, and its run stops as soon as that is certain. Only a survivor gets a search for
its own capacity.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from loadtest.studies.tune.candidate import BATCHING, LOSSY, Candidate
from loadtest.studies.tune.moves import Lead, Moves
from loadtest.studies.tune.race import Race

MOST_PASSES = 4
LUCK = 0.95  # a rung that is a larger step than this is not one that luck gains
UNKNOWN, WIDE, CLOSE = 0.4, 0.06, 0.01  # how far from its start a capacity may be expected
# For the time left: runs that a knob takes at first and later, those after the search, and what a run costs under the
# policy that usually wins, in runs under the first.
WIDE_RUNS, NEAR_RUNS, FINAL_RUNS, POLICY_COST = 10, 6, 25, 10
SLOW_POLICY = "slack"


class Climb:
    """`baseline` and `best` are valid at any moment, so that it may be interrupted."""

    def __init__(self, race: Race, moves: Moves, defaults: Candidate, demand: float | None) -> None:
        self._race, self._moves, self._ladder = race, moves, race.circuit.ladder
        self._need = None if demand is None else self._ladder.reaching(demand)
        self.baseline = self.best = self._leader = defaults

    def run(self) -> None:
        self._expect(len(self._moves.knobs) * WIDE_RUNS, wide=True)
        gpus, start = self._moves.hardware.gpus, self._ladder.rung(self._ladder.guess)
        if self._need is not None:
            fleets = [replace(self.baseline, replicas=count) for count in range(1, self.baseline.replicas + 1)]
            if (fewest := self._first_to_carry([[each] for each in fleets])) < len(fleets):
                self.baseline = self.best = fleets[fewest]
                gpus, start = self.baseline.gpus, self._need
        self._lead(self.baseline, start, UNKNOWN)
        self._climb(gpus, near=False)
        while self._need is not None and self._leader == self.best and self._carries(self.best) and self._shrink():
            pass
        self._simplify()

    def runners_up(self, most: int) -> list[Candidate]:
        """Of those that lost to the winner at its last load, the closest for each kind of difference."""
        best, rung = self.best, self._rung(self.best) + 1
        rivals = {each: heats[rung] for each, heats in self._race.heats.items() if rung in heats}
        kinds: dict[str, Candidate] = {}
        for each in sorted(rivals, key=lambda each: rivals[each].merit, reverse=True):
            if each not in (best, self.baseline) and rivals[each].merit != rivals[best].merit:
                kinds.setdefault(next(name for name in _KINDS if getattr(each, name) != getattr(best, name)), each)
        return [kinds[name] for name in _KINDS if name in kinds][:most]

    def _climb(self, gpus: int, *, near: bool) -> None:
        knobs = self._moves.knobs
        for _ in range(MOST_PASSES):
            before = self._leader
            for done, knob in enumerate(knobs):
                self._expect((len(knobs) - done) * (NEAR_RUNS if near else WIDE_RUNS), wide=not near)
                while self._challenge(self._moves.offered(knob, self._position(gpus, near)), near) and near:
                    pass
            if near and self._leader == before:
                return
            near = True

    def _challenge(self, challengers: Sequence[Candidate], near: bool) -> bool:
        """Whether the lead changed. Each new leader raises the load for those that are left."""
        before = self._leader
        while (rung := self._race.bracket(self._leader).failed) is not None:
            if not (survivors := self._race.survivors(challengers, rung)):
                break
            self._lead(survivors[0], rung, CLOSE if near else WIDE)
            challengers = survivors[1:]
        return self._leader != before

    def _lead(self, candidate: Candidate, start: int, spread: float) -> None:
        if candidate.policy == SLOW_POLICY != self._leader.policy:
            self._expect(len(self._moves.knobs) * NEAR_RUNS, wide=False)
        self._leader = candidate
        self._race.circuit.countdown.note = f"{candidate} leads"
        try:
            self._race.find_capacities({candidate: start}, spread)
        finally:
            if self._race.bracket(candidate).tried and (self._carries(candidate) or not self._carries(self.best)):
                self.best = candidate

    def _shrink(self) -> bool:
        """Go to the fewest GPUs on which the winner's flags carry the demand, or else to one size less, and tune."""
        assert self._need is not None
        best, lead = self.best, self._position(0, near=True)
        sizes = {
            size: shapes
            for size in range(1, best.gpus)
            if (offered := self._moves.offered(self._moves.shapes, replace(lead, gpus=size)))
            and (shapes := [each for each in offered if each.gpus == size])
        }
        if not sizes:
            return False
        size = list(sizes)[min(self._first_to_carry(list(sizes.values())), len(sizes) - 1)]
        self._lead([*self._race.survivors(sizes[size], self._need), *sizes[size]][0], self._need, WIDE)
        self._climb(size, near=True)
        return self.best != best

    def _first_to_carry(self, groups: Sequence[Sequence[Candidate]]) -> int:
        need = self._need
        assert need is not None
        return bisect_left(groups, True, key=lambda group: bool(self._race.survivors(group, need)))

    def _simplify(self) -> None:
        """Put back each default that does as well. A flag that gains one rung has mostly been lucky."""
        self._race.circuit.ahead = FINAL_RUNS
        if self._race.bracket(self.best).passed is None:
            return
        rung = self._rung(self.best)
        rung -= self._ladder.load(rung - 1) >= LUCK * self._ladder.load(rung)
        if self._need is not None and self._carries(self.best):
            rung = max(rung, self._need)
        for name in (*reversed(BATCHING), *LOSSY, "policy"):
            plainer = self._moves.tidied(replace(self.best, **{name: getattr(self.baseline, name)}))
            if plainer and plainer != self.best and self._race.survivors([plainer], rung):
                self._lead(plainer, rung, CLOSE)

    def _position(self, gpus: int, near: bool) -> Lead:
        leader, heats = self._leader, self._race.heats[self._leader]
        spec = self._moves.hardware.replica(leader)
        assert spec
        heat = heats.get(self._rung(leader)) or heats[min(heats)]
        return Lead(leader, spec.profile, heat.streams, gpus, near)

    def _rung(self, candidate: Candidate) -> int:
        passed = self._race.bracket(candidate).passed
        return self._ladder.lowest - 1 if passed is None else passed

    def _carries(self, candidate: Candidate) -> bool:
        return self._need is None or self._rung(candidate) >= self._need

    def _expect(self, runs: int, *, wide: bool) -> None:
        later = FINAL_RUNS + wide * len(self._moves.knobs) * NEAR_RUNS
        self._race.circuit.ahead = runs + later * (POLICY_COST if wide and not self._moves.fixed_policy else 1)


_KINDS = ("tensor_parallel_size", "replicas", "policy", *LOSSY, "kv_offloading_size", *BATCHING[:3])
