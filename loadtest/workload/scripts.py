"""An agent's session as a script: what each turn repeats, adds and waits for. Every source of sessions gives these."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

from msgspec import Struct
from msgspec.structs import replace

NEARLY_ALL_BLOCKS = 2  # a turn that drops no more of the one before is not compared with any other
MOST_COMPARED = 64
MOST_BLOCKS = 50_000_000  # ids held at a time while reading


class ScriptedTurn(Struct, frozen=True, gc=False, kw_only=True):
    """Other turns are named by their place in the script, and come before this one."""

    input_tokens: int
    output_tokens: int
    stream: bool = True
    thread: str = ""  # a subagent's name
    follows: int | None = None
    joins: tuple[int, ...] = ()  # the last turns of subagents that it also waits for
    think_s: float = 0.0
    base: int | None = None
    repeated: int = 0  # its first tokens, which are those of `base`'s prompt and answer, or without one the tools'


@dataclass(frozen=True)
class Script:
    turns: tuple[ScriptedTurn, ...]
    tenant: str | None = None
    service_class: str | None = None

    def scaled(self, scale: float = 1.0, speed: float = 1.0, think_cap_s: float = inf) -> "Script":
        turns = (
            replace(
                turn,
                input_tokens=max(1, round(turn.input_tokens * scale)),
                output_tokens=max(1, round(turn.output_tokens * scale)),
                repeated=round(turn.repeated * scale),
                think_s=min(turn.think_s / speed, think_cap_s),
            )
            for turn in self.turns
        )
        return Script(tuple(turns), self.tenant, self.service_class)

    def fitting(self, context: float) -> int:
        """How many turns come before the first that is beyond the context."""
        beyond = (at for at, turn in enumerate(self.turns) if turn.input_tokens + turn.output_tokens > context)
        return next(beyond, len(self.turns))


class ScriptWriter:
    """Finds from block ids which earlier turn each one repeats."""

    def __init__(self) -> None:
        self.turns: list[ScriptedTurn] = []
        self._blocks: list[Sequence[int]] = []
        self._latest: dict[str, int] = {}

    def add(self, turn: ScriptedTurn, blocks: Sequence[int], block_tokens: int) -> int:
        """`blocks` are the prompt's whole ones. Without any, a turn that is no shorter continues its thread."""
        before = self._latest.get(turn.thread)
        if blocks:
            base, common = self._closest(blocks, before)
        else:
            base, common = before, 0
            if before is None or self._blocks[before] or self.turns[before].input_tokens > turn.input_tokens:
                base = None
        if base is not None:
            earlier = self.turns[base]
            goes_on = base == before and common == len(self._blocks[base])
            repeated = earlier.input_tokens + earlier.output_tokens if goes_on else common * block_tokens
            turn = replace(turn, base=base, repeated=min(repeated, turn.input_tokens))
        self._latest[turn.thread] = len(self.turns)
        self.turns.append(turn)
        self._blocks.append(blocks)
        return len(self.turns) - 1

    def _closest(self, blocks: Sequence[int], before: int | None) -> tuple[int | None, int]:
        best, most = before, 0 if before is None else _common(self._blocks[before], blocks)
        if before is None or most < len(self._blocks[before]) - NEARLY_ALL_BLOCKS:
            for at in range(len(self._blocks))[: -MOST_COMPARED - 1 : -1]:
                other = self._blocks[at]
                if other[most : most + 1] == blocks[most : most + 1] and (common := _common(other, blocks)) > most:
                    best, most = at, common
        return (best if most else None), most


def _common(earlier: Sequence[int], later: Sequence[int]) -> int:
    """Whole slices are compared, since a set of sessions has tens of millions of ids."""
    if earlier == later[: len(earlier)]:
        return len(earlier)
    sizes = range(1, min(len(earlier), len(later)) + 1)
    return bisect_left(sizes, True, key=lambda size: earlier[:size] != later[:size])
