"""The studies as Python functions. Keywords become a command line, so the commands stay the one list of options."""

import json
import os
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from numbers import Real

import click

from gateway.core.slo import Slo
from loadtest.commands.bench import command as bench_command
from loadtest.commands.capacity import command as capacity_command
from loadtest.commands.compare import command as compare_command
from loadtest.commands.options import FROM_PYTHON
from loadtest.commands.output import StudyResult


def bench(**options: object) -> StudyResult:
    """`weir bench`, with its options as keywords: `bench(sim="llama-8b-h100", workload="chat", rate=5)`."""
    return _run("bench", bench_command, options)


def compare(**options: object) -> StudyResult:
    """`weir compare`, with its options as keywords and a list for a repeated one: `policy=["lmetric", "slack"]`."""
    return _run("compare", compare_command, options)


def capacity(**options: object) -> StudyResult:
    """`weir capacity`, with its options as keywords."""
    return _run("capacity", capacity_command, options)


def _run(name: str, command: click.Command, options: Mapping[str, object]) -> StudyResult:
    known = {
        flag.removeprefix("--").replace("-", "_"): option
        for option in command.params
        if isinstance(option, click.Option)
        for flag in (*option.opts, *option.secondary_opts)
    }
    arguments = []
    for keyword, value in options.items():
        if keyword not in known:
            close = get_close_matches(keyword, known, 1)
            fix = f"did you mean {close[0]!r}?" if close else f"see `weir {name} --help`"
            raise TypeError(f"{name}() has no keyword {keyword!r}; {fix}")
        if value is not None:
            arguments += _arguments(keyword, known[keyword], value)
    try:
        with command.make_context(f"weir {name}", arguments, obj=FROM_PYTHON) as context:
            result: StudyResult = command.invoke(context)
    except click.ClickException as error:
        raise ValueError(error.format_message()) from None
    return result


def _arguments(keyword: str, option: click.Option, value: object) -> list[str]:
    flag = "--" + keyword.replace("_", "-")
    if option.is_flag:
        if not isinstance(value, bool):
            raise TypeError(f"{keyword} is True or False, not {value!r}")
        opposite = option.secondary_opts if flag in option.opts else option.opts
        return [flag] if value else opposite[:1]
    if option.multiple and isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        return [f"{flag}={_text(keyword, each)}" for each in value]
    return [f"{flag}={_text(keyword, value)}"]


def _text(keyword: str, value: object) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return json.dumps(dict(value))
    if isinstance(value, str | Real | Slo) and not isinstance(value, bool):
        return str(value)
    raise TypeError(f"{keyword} takes one number, or text as on the command line, not a {type(value).__name__}")
