"""`weir usage`: tokens and cost from request logs."""

import csv
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from gateway.config.reader import read_config
from gateway.core.errors import InputError, suggestion
from gateway.options import Parsed
from loadtest.commands.log_options import log_options
from loadtest.report.page import Table
from loadtest.report.terminal import say, show_table
from loadtest.report.usage import DIMENSIONS, Bill, Cell
from loadtest.workload.logs import LogFilter, Logs

FORMULA_STARTS = ("=", "+", "-", "@")


def parse_dimensions(text: str) -> list[str]:
    names = list(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))
    for name in names:
        if name not in DIMENSIONS:
            raise InputError(f"cannot sum by {name!r}; {suggestion(name, list(DIMENSIONS))}")
    return names


@click.command()
@click.argument("paths", metavar="LOG...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--by",
    type=Parsed("names", parse_dimensions),
    default="tenant,model",
    show_default=True,
    help=f"Any of {','.join(DIMENSIONS)}; '' for one total.",
)
@log_options
@click.option("--config", type=click.Path(path_type=Path), metavar="FILE", help="Add the cost, at this file's prices.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list of rows.")
def command(
    paths: Sequence[Path],
    by: Sequence[str],
    wanted: LogFilter,
    config: Path | None,
    as_csv: bool,
    as_json: bool,
) -> None:
    """Sum the tokens in request logs, plain or gzipped, by tenant, key, model, pool or day."""
    if as_csv and as_json:
        raise InputError("give only one of --csv and --json")
    logs = Logs(paths, wanted)
    bill = Bill(logs, by, read_config(config).price if config else None)
    rows = bill.rows()
    if as_json:
        click.echo(json.dumps([dict(zip(bill.columns, row, strict=True)) for row in rows], indent=2))
    elif as_csv:
        csv.writer(sys.stdout).writerows([bill.columns, *(map(_csv_cell, row) for row in rows)])
    elif rows:
        _show(bill.columns, rows)
    for note in (*logs.notes, *(f"{note}." for note in bill.notes())):
        say(f"Note: {note}", err=True)


def _csv_cell(cell: Cell) -> Cell:
    """A spreadsheet would run a name that begins like a formula."""
    risky = isinstance(cell, str) and (cell.startswith(FORMULA_STARTS) or cell[:1].isspace())
    return f"'{cell}" if risky else cell


def _show(columns: Sequence[str], rows: list[list[Cell]]) -> None:
    shown = [i for i, name in enumerate(columns) if not name.startswith("estimated") or any(row[i] for row in rows)]
    header = [columns[i].removesuffix("_tokens").replace("estimated_", "est. ") for i in shown]
    show_table(Table("Usage", header, [[_text(row[i]) for i in shown] for row in rows]))


def _text(cell: Cell) -> str:
    if isinstance(cell, float):
        return f"{cell:,.4f}"
    return f"{cell:,}" if isinstance(cell, int) else cell or "-"
