"""Coding agents' sessions as kv-cache-tester publishes them: lengths, times and block ids, with no text."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from gateway.core.errors import InputError
from loadtest.workload.cells import MAX_TOKENS, Tokens
from loadtest.workload.files import open_text, trace_files
from loadtest.workload.model import MAX_REQUESTS
from loadtest.workload.scripts import MOST_BLOCKS, Script, ScriptedTurn, ScriptWriter
from loadtest.workload.sheets import ASIDES, MAX_DOCUMENT_CHARS

SESSIONS = "agent sessions"
MOST_DEPTH = 8  # of subagents within subagents
_HEAD_CHARS = 1 << 16
_MARKS = (re.compile(r'(?<!\\)"requests"\s*:\s*\['), re.compile(r'(?<!\\)"(block_size|hash_id_scope|in)"\s*:'))

Seconds = Annotated[float, msgspec.Meta(ge=-1e12, le=1e12)]


class _Row(msgspec.Struct, gc=False, rename={"input_tokens": "in", "output_tokens": "out"}):
    """A request, or a subagent with requests of its own. A subagent's `t` is when it reported back."""

    type: Literal["s", "n", "subagent"]
    t: Seconds | None = None
    input_tokens: Tokens | None = None
    output_tokens: Tokens | None = None
    hash_ids: list[int] | None = None
    hash_runs: list[tuple[int, Tokens]] = []  # the ids packed: a first one and a count
    api_time: Seconds | None = None
    think_time: Seconds | None = None
    duration_ms: Seconds | None = None
    tool_tokens: Tokens | None = None
    requests: list["_Row"] = []


class _Session(msgspec.Struct):
    requests: list[_Row]
    block_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)] = 64
    tool_tokens: Tokens | None = None


_DECODER: msgspec.json.Decoder[_Session | list[_Session]] = msgspec.json.Decoder(
    _Session | list[_Session], strict=False
)


def holds_sessions(path: Path) -> bool:
    return any(map(_looks_like_sessions, trace_files(path)))


def read_published(path: Path) -> tuple[Script, ...]:
    """Studies ask many times, so the last is kept for as long as its files are unchanged."""
    return _read(tuple((file, file.stat().st_mtime_ns, file.stat().st_size) for file in trace_files(path)))


def _looks_like_sessions(file: Path) -> bool:
    head = ""
    with open_text(file) as text, suppress(EOFError):  # whoever reads an unfinished gzip file says so
        while len(head) < _HEAD_CHARS and (line := text.readline(_HEAD_CHARS)):
            head += line if _has_data(line) else " "
    head = head.lstrip()
    return head.startswith(("{", "[")) and all(mark.search(head) for mark in _MARKS)


def _has_data(line: str) -> bool:
    return bool(start := line.lstrip()) and not start.startswith(ASIDES)


@lru_cache(maxsize=1)
def _read(versions: tuple[tuple[Path, int, int], ...]) -> tuple[Script, ...]:
    scripts, turns = [], 0
    for file, _, _ in versions:
        for where, document in _documents(file):
            try:
                decoded = _DECODER.decode(document)
                found = [_Replay(each).script for each in (decoded if isinstance(decoded, list) else [decoded])]
            except (ValueError, msgspec.DecodeError, RecursionError) as error:
                raise InputError(f"{where} is not an agent's session: {error}") from None
            scripts += [script for script in found if script.turns]
            if (turns := turns + sum(len(script.turns) for script in found)) > MAX_REQUESTS:
                raise InputError(f"{where}: the sessions have over {MAX_REQUESTS:,} turns; give fewer")
    if not scripts:
        raise InputError(f"{versions[0][0]} holds no requests")
    return tuple(scripts)


def _documents(file: Path) -> Iterator[tuple[str, str]]:
    """Each line if the first is a whole object, and else the file."""
    with open_text(file) as text:
        lines = enumerate(iter(lambda: text.readline(MAX_DOCUMENT_CHARS), ""), 1)
        filled = ((f"{file}, line {number}", line) for number, line in lines if _has_data(line))
        where, first = next(filled, ("", ""))
        if first.rstrip().endswith("}") and first.count("{") == first.count("}"):
            yield from chain([(where, first)], filled)
        else:
            yield str(file), first + "".join(filter(_has_data, text.read(MAX_DOCUMENT_CHARS).split("\n")))


class _Replay:
    """Subagents start from the turn before them, side by side. The next turn waits for those that reported."""

    def __init__(self, session: _Session) -> None:
        self._writer, self._block_tokens = ScriptWriter(), session.block_size
        self._blocks = self._subagents = 0
        self._thread(session.requests, "", session.tool_tokens, None, 0.0)
        self.script = Script(tuple(self._writer.turns))

    def _thread(self, rows: list[_Row], name: str, tools: int | None, last: int | None, delay_s: float) -> int | None:
        """Returns its last turn."""
        if name.count("/") > MOST_DEPTH:
            raise ValueError(f"subagents are nested more than {MOST_DEPTH} deep")
        answered: float | None = None
        reported: dict[int, float] = {}
        first = True
        for row in rows:
            if row.type == "subagent":
                self._subagents += 1
                began = _between(answered, row.t) - (row.duration_ms or 0.0) / 1000
                end = self._thread(row.requests, f"{name}/{self._subagents}", row.tool_tokens, last, max(began, 0.0))
                if end is not None and end != last and row.duration_ms is not None:
                    reported[end] = row.t or 0.0
                last = end if last is None else last
                continue
            if row.input_tokens is None or row.output_tokens is None:
                raise ValueError("a request needs `in` and `out`")
            joins = {turn: time for turn, time in reported.items() if turn != last and (row.t or time) >= time}
            think_s = _between(answered, row.t) if row.think_time is None else max(row.think_time, 0.0)
            turn = ScriptedTurn(
                input_tokens=max(1, row.input_tokens),
                output_tokens=max(1, row.output_tokens),
                stream=row.type == "s",
                thread=name,
                follows=last,
                joins=tuple(joins),
                think_s=delay_s if first else min(think_s, _between(max(joins.values()), row.t)) if joins else think_s,
                repeated=tools if first and tools and tools < row.input_tokens else 0,
            )
            last, first, reported = self._writer.add(turn, self._ids(row), self._block_tokens), False, {}
            answered = None if row.t is None else row.t + (row.api_time or 0.0)
        return last

    def _ids(self, row: _Row) -> list[int]:
        self._blocks += len(row.hash_ids or ()) + sum(count for _, count in row.hash_runs)
        if self._blocks > MOST_BLOCKS:
            raise ValueError(f"it has over {MOST_BLOCKS:,} block ids")
        ids = row.hash_ids or []
        for start, count in () if ids else row.hash_runs:
            ids += range(start, start + count)
        del ids[(row.input_tokens or 0) // self._block_tokens :]
        return ids


def _between(earlier: float | None, later: float | None) -> float:
    return 0.0 if earlier is None or later is None else max(later - earlier, 0.0)
