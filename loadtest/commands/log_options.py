"""The options that choose rows from request logs."""

import functools
from typing import Any

import click

from gateway.options import Parsed
from loadtest.commands.options import Command, with_options
from loadtest.workload.logs import LogFilter, parse_time

TIME = Parsed("time", parse_time)
_OPTIONS = (
    click.option(
        "--from", "start", type=TIME, help="Requests that arrived at or after this ISO date or time; UTC by default."
    ),
    click.option("--to", "end", type=TIME, help="Requests that arrived before this one."),
    click.option("--tenant", "tenants", multiple=True, metavar="NAME", help="Only this tenant; may be repeated."),
    click.option("--model", "models", multiple=True, metavar="NAME", help="Only this model or alias; may be repeated."),
)


def log_options(command: Command) -> Command:
    """Passes `wanted`."""

    @functools.wraps(command)
    def collect(**values: Any) -> Any:
        wanted = LogFilter(*(values.pop(name) for name in ("start", "end", "tenants", "models")))
        return command(wanted=wanted, **values)

    return with_options(collect, _OPTIONS)
