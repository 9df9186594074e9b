"""The options that describe a workload, shared by every study."""

import functools
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from gateway.core.errors import InputError
from gateway.options import DURATION, Parsed
from loadtest.commands.options import Command, with_options
from loadtest.commands.values import number, parse_number
from loadtest.workload import synthetic
from loadtest.workload.arrivals import PROCESSES
from loadtest.workload.clock import TIME_UNITS
from loadtest.workload.formats import ROLES, ReadOptions
from loadtest.workload.generated import AGENT
from loadtest.workload.published import holds_sessions
from loadtest.workload.spec import WorkloadSpec


def _columns(text: str) -> list[tuple[str, str]]:
    pairs = [(role.strip().lower(), name.strip()) for role, _, name in (p.partition("=") for p in text.split(","))]
    if not all(role in ROLES and name for role, name in pairs):
        raise InputError(f"{text!r} is not ROLE=NAME, where ROLE is one of {', '.join(ROLES)}")
    return pairs


_SLICE = (
    click.option(
        "--speed",
        type=Parsed("x", lambda text: parse_number(text.removesuffix("x"))),
        help="Replay this many times as fast.",
    ),
    click.option("--start", "start_s", type=DURATION, help="Skip this much of the trace, in its own time."),
    click.option(
        "--duration", "duration_s", type=DURATION, help="How long to send load.  [default: the trace, else 60s]"
    ),
    click.option("--limit", type=click.IntRange(min=1), metavar="N", help="At most this many requests."),
    click.option(
        "--column",
        "columns",
        type=Parsed("role=name", _columns),
        multiple=True,
        help=f"Map {', '.join(ROLES)} to a column.",
    ),
    click.option("--time-unit", type=click.Choice(list(TIME_UNITS)), help="Unit of a numeric time column."),
    click.option("--date-order", type=click.Choice(["day-first", "month-first"]), help="How to read 01/02/2024."),
    click.option("--block-tokens", type=click.IntRange(min=1), metavar="N", help="Tokens that a hash id stands for."),
    click.option("--scenario", type=str, metavar="NAME", help="Only the records with this `scenario`."),
    click.option("--trace-model", type=str, metavar="NAME", help="Only the rows with this `model`."),
    click.option("--skip-bad-rows", is_flag=True, default=None, help="Count rows that cannot be read, and go on."),
)
_SOURCE = (
    click.option(
        "--trace",
        type=click.Path(path_type=Path),
        metavar="FILE",
        help="A trace, request log, run folder or agents' sessions.",
    ),
    click.option(
        "--workload",
        "names",
        type=str,
        metavar="NAME|INxOUT",
        multiple=True,
        help=f"Such as 1024x256, or {', '.join(synthetic.NAMES)}.",
    ),
)
_LOAD = (
    click.option("--rate", type=number("rps"), help="Open loop: requests a second."),
    click.option("--concurrency", type=click.IntRange(1, 100_000), metavar="N", help="Closed loop: clients."),
    click.option("--agents", type=click.IntRange(1, 10_000), metavar="N", help="Closed loop: coding agents."),
    click.option("--think-cap", "think_cap_s", type=DURATION, help="An agent's longest pause.  [default: none]"),
    click.option("--scale", type=number("x", 0.001, 10), help="Multiply the agents' token counts, such as by 0.25."),
    click.option("--arrivals", type=click.Choice(PROCESSES), help="With --rate.  [default: the trace's, else poisson]"),
    click.option(
        "--gap-cv",
        type=number("cv", 0.01, 20),
        help="Burstiness of gamma arrivals; 1 is Poisson.  [default: 2]",
    ),
    click.option(
        "--ramp-from",
        type=number("rps", 0),
        help="A ramp goes from this to --rate.  [default: 0]",
    ),
    click.option("--turns", type=click.IntRange(1, 1000), metavar="N", help="Turns a session; each extends the last."),
    click.option("--think-time", "think_s", type=DURATION, help="Pause between an answer and the next turn."),
    click.option(
        "--shared-prefix", type=click.IntRange(min=0), metavar="TOKENS", help="Every prompt begins with the same."
    ),
    click.option("--prefix-reuse/--no-prefix-reuse", default=True, help="Without it, no two prompts share a prefix."),
    click.option("--no-stream", is_flag=True, default=None, help="Ask for whole responses."),
    click.option(
        "--retries", type=click.IntRange(0, 100), metavar="N", help="Send again as the SDKs do; they allow 2."
    ),
)
_SETS_LOAD = ("rate", "speed", "concurrency", "agents", "arrivals", "gap_cv", "ramp_from", "limit")
_ONLY_AGENTS = ("agents", "think_cap_s", "scale")
_ALSO_AGENTS = (
    *("trace", "trace_model", "speed", "duration_s", "limit"),
    *("shared_prefix", "prefix_reuse", "no_stream", "retries"),
)


def slice_options(command: Command) -> Command:
    """Passes `spec`, for a command that has its own parameter `trace`."""
    return _collecting(command, _SLICE, lambda given: {"spec": _spec(given)})


def workload_options(command: Command) -> Command:
    """Passes `spec`."""

    def one(given: dict[str, Any]) -> dict[str, Any]:
        specs = _specs(given)
        if len(specs) > 1:
            raise InputError("give one --workload; only `weir capacity` takes several")
        return {"spec": specs[0]}

    return _collecting(command, _SOURCE + _SLICE + _LOAD, one)


def workloads_options(command: Command) -> Command:
    """Passes `specs`, one for each --workload."""
    return _collecting(command, _SOURCE + _SLICE + _LOAD, lambda given: {"specs": _specs(given)})


def _collecting(
    command: Command,
    options: tuple[Callable[[Command], Command], ...],
    convert: Callable[[dict[str, Any]], dict[str, Any]],
) -> Command:
    ours = {"names", *(field.name for field in (*fields(WorkloadSpec), *fields(ReadOptions)))} - {"name"}

    @functools.wraps(command)
    def collect(*args: Any, **values: Any) -> Any:
        given = {name: values.pop(name) for name in ours & values.keys()}
        return command(*args, **values, **convert({k: v for k, v in given.items() if v is not None and v != ()}))

    return with_options(collect, options)


def _specs(given: dict[str, Any]) -> list[WorkloadSpec]:
    names = [name.strip() for listed in given.pop("names", ()) for name in listed.split(",")]
    if bool(names) == ("trace" in given):
        raise InputError("give either --trace FILE or --workload NAME, such as --workload chat --rate 5")
    if "agents" in given or AGENT in names or ("trace" in given and holds_sessions(given["trace"])):
        _check_agents(given, names)
    else:
        _check_together(given)
        for name in names:
            synthetic.lengths(name)
    return [_spec({**given, "name": name}) for name in names] or [_spec(given)]


def _check_agents(given: dict[str, Any], names: list[str]) -> None:
    if set(names) - {AGENT}:
        raise InputError(f"agents play --workload {AGENT} or the sessions of a --trace, and no other workload")
    if unused := [name for name in given if name not in (*_ONLY_AGENTS, *_ALSO_AGENTS)]:
        raise InputError(f"{_flag(unused[0])} does not apply to agents' sessions; --agents N sets the load")
    if "trace_model" in given and (names or holds_sessions(given["trace"])):
        raise InputError("--trace-model applies to a log, not to generated or published sessions")


def _check_together(given: dict[str, Any]) -> None:
    """An option that would have no effect is refused: the run would not be the one that was meant."""
    if unused := [name for name in _ONLY_AGENTS if name in given]:
        raise InputError(f"{_flag(unused[0])} applies only with --agents")
    for name, process in (("gap_cv", "gamma"), ("ramp_from", "ramp")):
        if name in given and given.setdefault("arrivals", process) != process:
            raise InputError(f"{_flag(name)} needs --arrivals {process}")
    for_traces = ("speed", "start_s", *(field.name for field in fields(ReadOptions)))
    for name in ("turns", "shared_prefix") if "trace" in given else for_traces:
        if name in given:
            raise InputError(f"{_flag(name)} applies only to {'--workload' if 'trace' in given else '--trace'}")
    loads = ("rate", "speed", "concurrency")
    for group in (loads, ("arrivals", "speed", "concurrency")):
        if len(clash := [_flag(name) for name in group if name in given]) > 1:
            raise InputError(f"{clash[0]} and {clash[1]} both set when requests are sent; give one")
    if "think_s" in given and "trace" not in given and given.get("turns", 1) == 1:
        raise InputError("--think-time is the pause within a session; give --turns too")


def _spec(given: dict[str, Any]) -> WorkloadSpec:
    if given.get("duration_s") == 0:
        raise InputError("--duration must be above zero")
    given["columns"] = tuple(pair for pairs in given.get("columns", ()) for pair in pairs)
    reading = {field.name: given.pop(field.name) for field in fields(ReadOptions) if field.name in given}
    return WorkloadSpec(**given, reading=ReadOptions(**reading))


def spelled(spec: WorkloadSpec) -> tuple[list[str], list[str]]:
    """The options that give its traffic, and those that give its load."""
    traffic: list[str] = []
    load: list[str] = []
    for part, plain in ((spec, WorkloadSpec()), (spec.reading, ReadOptions())):
        for name in (field.name for field in fields(part) if field.name != "reading"):
            if (value := getattr(part, name)) != getattr(plain, name):
                text = ",".join(map("=".join, value)) if name == "columns" else str(value).removesuffix(".0")
                words = load if name in _SETS_LOAD else traffic
                words += [_flag(name)] if isinstance(value, bool) else [_flag(name), text + "s" * name.endswith("_s")]
    return traffic, load


def _flag(name: str) -> str:
    return "--" + {
        "columns": "column",
        "name": "workload",
        "prefix_reuse": "no-prefix-reuse",
        "think_s": "think-time",
    }.get(name, name).removesuffix("_s").replace("_", "-")
