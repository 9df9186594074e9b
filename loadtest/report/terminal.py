"""The short form of a report. Plain text, so that it reads the same in a terminal, a pipe and a log."""

import sys

import click

from gateway.diagnosis.causes import Diagnosis
from loadtest.report.page import Page, Table


def show(page: Page) -> None:
    """The answer comes first, after any gate that failed."""
    for failure in page.failures:
        say(f"Failed: {failure}", bold=True)
    say(page.headline + " (Simulated.)" * page.simulated, bold=True)
    if page.certainty:
        say(f"How sure: {page.certainty}")
    if page.context:
        say(page.context)
    for warning in page.warnings:
        say(f"Warning: {warning}")
    if page.diagnosis and page.diagnosis.fault:
        _show_diagnosis(page.diagnosis)
    for section in page.sections:
        for block in section.filled:
            if isinstance(block, Table) and block.terminal:
                say("")
                show_table(block)
    if page.notes:
        say("")
    for note in page.notes:
        say(f"Note: {note}")


def _show_diagnosis(found: Diagnosis) -> None:
    say("")
    say(f"Diagnosis: {found.finding}", bold=True)
    for fact in found.evidence:
        say(f"  {fact}")
    say(f"Next: {found.advice}")
    say(f"  {found.command}")


def say(text: str, *, bold: bool = False, err: bool = False) -> None:
    """Names come from users and servers, so control characters are spelled out and not sent to the terminal."""
    encoding = sys.stdout.encoding or "utf-8"
    click.secho(_printable(text).encode(encoding, "replace").decode(encoding), bold=bold or None, err=err)


def show_table(table: Table) -> None:
    rows = [[_printable(cell) for cell in row] for row in ([table.header, *table.rows] if table.header else table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = [str.rjust if at and table.header and at not in table.prose else str.ljust for at in range(len(widths))]
    for row in rows:
        cells = (align(cell, width) for align, cell, width in zip(aligns, row, widths, strict=True))
        say("  ".join(cells).rstrip(), bold=bool(table.header) and row is rows[0])


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
