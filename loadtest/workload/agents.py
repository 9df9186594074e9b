"""Agents in a closed loop: each plays a session's script to its end, then takes the next."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, cycle
from math import inf
from typing import Any

from gateway.core.errors import InputError
from loadtest.workload.model import MAX_REQUESTS, Arrival, Workload
from loadtest.workload.scripts import Script

BLOCK_TOKENS = 128  # what a gateway hashes at a time
SMALL_BLOCK_TOKENS, SMALL_PROMPT_TOKENS = 32, 16_384
MOST_TURNS = 200_000  # unless --limit asks for more
REFUSED = 200  # sessions to spare for agents that are turned away
FASTEST_TURN_S, FASTEST_TOKEN_S = 0.005, 0.0005


class BlockIds(Sequence[int]):
    """Held as ranges: a prompt has up to thousands of ids, in a few runs."""

    __slots__ = ("_runs",)

    def __init__(self, runs: Sequence[range] = ()) -> None:
        self._runs = runs

    def __len__(self) -> int:
        return sum(map(len, self._runs))

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self._runs)

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    def head(self, count: int) -> "BlockIds":
        runs = []
        for run in self._runs:
            if count > 0:
                runs.append(run[:count])
            count -= len(run)
        return BlockIds(runs)

    def then(self, more: range) -> "BlockIds":
        runs = self._runs
        if runs and runs[-1].stop == more.start:
            return BlockIds([*runs[:-1], range(runs[-1].start, more.stop)])
        return BlockIds([*runs, more]) if more else self


@dataclass(frozen=True, kw_only=True)
class AgentWorkload(Workload):
    """Its `requests` are written from `scripts` by `within`, since the context decides where each session ends."""

    scripts: Sequence[Script]  # in the order of play; a run with a duration goes round again, with fresh ids
    limit: int | None = None
    shared_prefix: int | None = None  # tokens that every session begins with, in place of its tools
    prefix_reuse: bool = True
    no_stream: bool = False
    context: float = inf
    cut: frozenset[str] = frozenset()  # the sessions that end at the context

    def within(self, context: int | None) -> "AgentWorkload":
        limit = min(context or inf, self.context)
        fitting = [(script, script.fitting(limit)) for script in self.scripts]
        playable = [pair for pair in fitting if pair[1]]
        if not playable:
            raise InputError(f"no session's first turn fits the model's context of {limit:,} tokens; try --scale 0.25")
        writer, cut = _Writer(self), set()
        for number, (script, turns) in enumerate(self._supply(playable)):
            writer.write(f"s{number}", script, turns)
            if turns < len(script.turns):
                cut.add(f"s{number}")
        notes = self.notes
        if (short := sum(turns < len(script.turns) for script, turns in fitting)) and limit < self.context:
            unplayed = f", {len(fitting) - len(playable):,} at their very first" * (len(playable) < len(fitting))
            share = f"{short:,} of {len(fitting):,} sessions"
            notes += (f"{share} end at a turn beyond the context of {limit:,} tokens{unplayed}.",)
        dropped = sum(len(script.turns) - turns for script, turns in fitting)
        requests = writer.requests[: self.limit]
        return replace(self, requests=requests, context=limit, cut=frozenset(cut), notes=notes, dropped=dropped)

    def _supply(self, playable: list[tuple[Script, int]]) -> Iterator[tuple[Script, int]]:
        """More than the agents get through, even if each is left in the middle of the longest session."""
        agents, left = self.concurrency or 1, min(self.limit or MOST_TURNS, MAX_REQUESTS)
        if self.duration_s == inf and not self.limit:
            yield from playable
            return
        busy_s, spare = agents * self.duration_s, 2 * agents + min(round(agents * min(self.duration_s, 1e6)), REFUSED)
        for script, turns in cycle(playable):
            yield script, turns
            main = (turn for turn in script.turns[:turns] if not turn.thread)
            least_s = sum(turn.think_s + FASTEST_TURN_S + FASTEST_TOKEN_S * turn.output_tokens for turn in main)
            busy_s -= min(least_s, self.duration_s)
            spare -= busy_s < 0
            if (left := left - turns) <= 0 or not spare:
                return


class _Writer:
    """No two sessions share an id, but for those of tools that have the same length."""

    def __init__(self, workload: AgentWorkload) -> None:
        self.requests: list[Arrival] = []
        self._workload = workload
        longest = max(turn.input_tokens for script in workload.scripts for turn in script.turns)
        self._block = BLOCK_TOKENS if longest > SMALL_PROMPT_TOKENS else SMALL_BLOCK_TOKENS
        self._next_id = 0
        self._tools: dict[int, BlockIds] = {}

    def write(self, name: str, script: Script, turns: int) -> None:
        workload, block, first = self._workload, self._block, len(self.requests)
        whole: list[BlockIds] = []  # of each turn's prompt and answer
        for turn in script.turns[:turns]:
            prompt_blocks, repeated = turn.input_tokens // block, turn.repeated
            if turn.base is not None:
                head = whole[turn.base]
            else:
                repeated = repeated if workload.shared_prefix is None else workload.shared_prefix
                head = self._tools.get(repeated) or self._tools.setdefault(repeated, self._fresh(repeated // block))
            repeated = min(repeated, turn.input_tokens) * workload.prefix_reuse
            head = head.head(repeated // block)
            cached_blocks = (turn.input_tokens + turn.output_tokens - 1) // block  # the last token is never run
            whole.append(head.then(own := self._take(cached_blocks - len(head))))
            self.requests.append(
                Arrival(
                    0.0,
                    turn.input_tokens,
                    turn.output_tokens,
                    whole[-1].head(prompt_blocks),
                    block,
                    stream=turn.stream and not workload.no_stream,
                    service_class=script.service_class,
                    tenant=script.tenant,
                    follows=None if turn.follows is None else first + turn.follows,
                    joins=tuple(first + joined for joined in turn.joins),
                    think_s=turn.think_s,
                    session=name + turn.thread,
                    base=None if turn.base is None else first + turn.base,
                    repeated=repeated,
                    answer_ids=own[prompt_blocks - len(head) :],
                )
            )

    def _fresh(self, count: int) -> BlockIds:
        return BlockIds().then(self._take(count))

    def _take(self, count: int) -> range:
        self._next_id += count
        return range(self._next_id - count, self._next_id)
