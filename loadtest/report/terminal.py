"""The short form of a report. Plain text, so that it reads the same in a terminal, a pipe and a log."""

import sys

import click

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
    for section in page.sections:
        for block in section.filled:
            if isinstance(block, Table) and block.terminal:
                say("")
                show_table(block)
    if page.notes:
        say("")
    for note in page.notes:
        say(f"Note: {note}")


def say(text: str, *, bold: bool = False, err: bool = False) -> None:
    """Names come from users and servers, so control characters are spelled out and not sent to the terminal."""
    printable = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    encoding = sys.stdout.encoding or "utf-8"
    click.secho(printable.encode(encoding, "replace").decode(encoding), bold=bold or None, err=err)


def show_table(table: Table) -> None:
    rows = [table.header, *table.rows] if table.header else table.rows
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    align = str.rjust if table.header else str.ljust
    for row in rows:
        cells = [align(cell, width) for cell, width in zip(row[1:], widths[1:], strict=True)]
        say("  ".join([row[0].ljust(widths[0]), *cells]).rstrip(), bold=row is table.header)
