"""Agents' sessions from weir's own records, by their `session`."""

from array import array
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from gateway.core.errors import InputError
from gateway.core.record import Record
from loadtest.workload.cells import MAX_TOKENS
from loadtest.workload.files import TornRows
from loadtest.workload.model import MAX_REQUESTS
from loadtest.workload.model_filter import ModelFilter
from loadtest.workload.records import RunRecord, read_log
from loadtest.workload.scripts import MOST_BLOCKS, Script, ScriptedTurn, ScriptWriter

Logged = tuple[RunRecord, "array[int]"]  # with the ids of its prompt's whole blocks


def read_logged(path: Path, model: str | None = None) -> tuple[list[Script], tuple[str, ...]]:
    """The sessions of two or more served turns, and a note on the rest."""
    sessions: dict[object, list[Logged]] = defaultdict(list)
    rows = blocks = 0
    models, torn = ModelFilter(model), TornRows()
    for row in _rows(path, torn):
        if not models.keeps(row.model):
            continue
        rows, blocks = rows + 1, blocks + len(row.hash_ids or ())
        if rows > MAX_REQUESTS or blocks > MOST_BLOCKS:
            raise InputError(f"{path} has over {MAX_REQUESTS:,} rows or {MOST_BLOCKS:,} hashes; give a part of it")
        sized = all(0 < (tokens or 0) <= MAX_TOKENS for tokens in (row.input_tokens, row.output_tokens))
        if row.session and row.outcome == "ok" and sized:
            whole, row.hash_ids = array("q", map(hash, (row.hash_ids or [])[:-1])), None
            sessions[row.tenant, row.session, row.repeat and (row.repeat, row.arm)].append((row, whole))
    models.check(path)
    scripts = [_script(turns) for turns in sessions.values() if len(turns) > 1]
    if not scripts:
        raise InputError(f"{path} has no `session` with two served turns, so --agents has nothing to replay")
    left_out = rows - sum(len(script.turns) for script in scripts)
    note = f"Left out {left_out:,} of {rows:,} rows, which were not served or were no part of a conversation."
    return scripts, torn.notes + (note,) * bool(left_out) + models.notes


def _rows(path: Path, torn: TornRows) -> Iterator[RunRecord]:
    try:
        yield from read_log(path, torn, RunRecord)
    except InputError as error:
        raise InputError(f"{error}; --agents replays published sessions, or weir's records as JSON Lines") from None


def _script(turns: list[Logged]) -> Script:
    writer, answered = ScriptWriter(), 0.0
    for at, (row, blocks) in enumerate(sorted(turns, key=lambda turn: _began(turn[0]))):
        turn = ScriptedTurn(
            input_tokens=row.input_tokens or 1,
            output_tokens=max(1, (row.output_tokens or 1) // max(row.choices, 1)),
            stream=row.stream,
            follows=at - 1 if at else None,
            think_s=max(0.0, _began(row) - answered) if at else 0.0,
        )
        writer.add(turn, blocks, max(row.block_tokens, 1))
        answered = _began(row) + row.lasted_s
    return Script(tuple(writer.turns), turns[0][0].tenant, turns[0][0].service_class)


def _began(row: Record) -> float:
    return row.arrival_s if row.time is None else row.time
