"""`weir fit`: an engine profile from records, or from a calibration of a live replica."""

import sys
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from time import monotonic

import click

from gateway.core.errors import InputError
from loadtest.commands.options import api_key_option
from loadtest.commands.output import INTERRUPTED, interrupt_on_signals
from loadtest.commands.values import URL
from loadtest.live.endpoint import Endpoint
from loadtest.live.probe import probe
from loadtest.report.folder import REQUESTS, check_writable, cleared
from loadtest.report.page import Page, Section, Table
from loadtest.report.terminal import say, show
from loadtest.report.units import count as counted
from loadtest.twin.fit.calibration import Calibration
from loadtest.twin.fit.procedure import Fit, fit, starting_from
from loadtest.twin.fit.replay import Miss, compared
from loadtest.twin.fit.stretch import Row
from loadtest.twin.profile import MOST_GPUS, load_profile
from loadtest.workload.files import TornRows
from loadtest.workload.records import read_log, write_records

MOST_READ = 200_000  # rows of a file
COUNT = click.IntRange(1, 10**12)
FILE = click.Path(path_type=Path, dir_okay=False)


@click.command()
@click.argument("records", required=False, type=click.Path(path_type=Path))
@click.option("--url", type=URL, help="Calibrate this idle replica instead; it takes about a minute.")
@api_key_option
@click.option("--out", type=FILE, default="profile.json", show_default=True)
@click.option("--save-records", type=FILE, help="Keep the calibration's records too.")
@click.option("--start", metavar="PROFILE", help="Begin with this one's costs and keep its limits, as from weir size.")
@click.option("--gpus", type=click.IntRange(1, MOST_GPUS), metavar="N", help="Of one replica, for costs per GPU.")
@click.option("--name", help="The profile's name.  [default: the model's]")
@click.option("--model", metavar="NAME", help="Needed only if there are several.")
@click.option("--replica", metavar="NAME", help="Only this replica's records, where replicas differ.")
@click.option("--hold-out", metavar="PATTERN", multiple=True, help="Scenarios to check the fit on, such as 'poisson*'.")
@click.option("--kv-tokens", type=COUNT, metavar="N", help="The size of the KV cache.")
@click.option("--block-size", "block_tokens", type=COUNT, metavar="N", help="As given to vLLM, like the next three.")
@click.option("--max-model-len", type=COUNT, metavar="N")
@click.option("--max-num-seqs", type=COUNT, metavar="N")
@click.option("--max-num-batched-tokens", type=COUNT, metavar="N")
@click.option("--state-tokens", type=COUNT, metavar="N", help="Cache that a sequence's linear-attention state takes.")
def command(
    records: Path | None,
    url: str | None,
    api_key: str | None,
    out: Path,
    save_records: Path | None,
    start: str | None,
    name: str | None,
    model: str | None,
    replica: str | None,
    hold_out: Sequence[str],
    **limits: int | None,
) -> None:
    """Fit an engine profile to RECORDS: a run folder, a request log, or any file of records with timings.

    Limits that are not given are read from the replica, inferred from the records, or assumed.
    """
    if (records is None) == (url is None):
        raise InputError("give either a file of records or --url")
    for path in filter(None, (out, save_records)):
        check_writable(path.parent)
    interrupt_on_signals()
    began = None if url else monotonic()
    known = starting_from(load_profile(start)) if start else {}
    if url:
        calibration = Calibration(probe(Endpoint((url,), model, api_key)))
        rows, known = calibration.run(), known | calibration.limits()
    else:
        rows = _read(Path(records or ""), model, replica)
    if save_records:
        write_records(cleared(save_records), rows)
    known |= {limit: value for limit, value in limits.items() if value}
    say(f"Fitting {counted(len(rows), 'record')}; this takes a minute at most.", err=True)
    name = name or next((row.model for row in rows if row.model), (records or out).stem)
    result = fit(name, rows, known, hold_out, began=began, label="Fitting")
    cleared(out).write_bytes(result.profile.to_json())
    show(_page(result, out, simulated=any(row.simulated for row in rows)))
    if result.interrupted:
        sys.exit(INTERRUPTED)


def _read(path: Path, model: str | None, replica: str | None) -> list[Row]:
    if path.is_dir() and (files := sorted(path.glob("*.jsonl"))) and not (path / REQUESTS).exists():
        raise InputError(f"{path} is not a run folder; fit one of its files: {', '.join(map(str, files[:8]))}")
    torn = TornRows()
    wanted = (row for row in read_log(path, torn, Row) if model in (None, row.model) and replica in (None, row.replica))
    rows = list(islice(wanted, MOST_READ))
    for note in torn.notes:
        say(f"Note: {note}", err=True)
    if not rows and (model or replica):
        raise InputError(f"{path} has no record of that {'model' if model else 'replica'}")
    if len(models := sorted({row.model for row in rows if row.model and row.outcome == "ok"})) > 1:
        raise InputError(f"{path} holds several models; choose one with --model: {', '.join(map(repr, models[:20]))}")
    if len(rows) == MOST_READ:
        say(f"Reading only the first {MOST_READ:,} records.", err=True)
    return rows


def _page(result: Fit, out: Path, *, simulated: bool) -> Page:
    profile, overall = result.profile, result.misses
    header = ["Held out", "Requests", *(miss.label for miss in overall)]
    replayed = zip(result.held_out, result.timings, strict=True)
    parts = [(stretch.name, stretch.scored, compared([stretch], [timings])) for stretch, timings in replayed]
    held = sum(scored for _, scored, _ in parts)
    rows = [[name, str(scored), *_cells(found, overall)] for name, scored, found in [*parts, ("all", held, overall)]]
    worst = max(overall, key=lambda miss: abs(miss.error))
    notes = [f"{limit} is {getattr(profile, limit):,}, inferred from the records." for limit in result.inferred]
    if result.assumed:
        values = ", ".join(f"--{limit.replace('_', '-')} {getattr(profile, limit)}" for limit in result.assumed)
        notes.append(f"The records do not show these limits, so they are assumed: {values}")
    if result.interrupted:
        notes.insert(0, "Stopped early: this is the best profile found by then.")
    elif result.hurried:
        notes.append("The search was cut short to end in time. An idle machine, or more cores, may find a better fit.")
    return Page(
        "Fit",
        f"Wrote {out}. Its largest error on {counted(held, 'held-out request')} is {worst.error:+.1%} ({worst.label}).",
        f"{profile.name}, fitted to {counted(sum(stretch.scored for stretch in result.fitted), 'other request')}. "
        "Each cell is the measured time in ms, and the model's error.",
        simulated,
        notes=notes,
        sections=[Section("Error", [Table("Error", header, rows, terminal=True)])],
    )


def _cells(found: list[Miss], columns: list[Miss]) -> list[str]:
    cells = {miss.label: f"{miss.measured:,.1f} {miss.error:+6.1%}" for miss in found}
    return [cells.get(column.label, "-") for column in columns]
