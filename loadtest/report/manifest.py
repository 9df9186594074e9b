"""What it takes to repeat a run: versions, flags, seed, the trace's hash and the engines' settings. No secret."""

import platform
import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import groupby
from operator import itemgetter
from typing import Any

import click
import msgspec
from click.core import ParameterSource

from gateway import __version__
from gateway.core.slo import Slo
from loadtest.report.page import Table
from loadtest.studies.measure import Subject
from loadtest.studies.own_gateway import settings_as_config
from loadtest.studies.results import FORMAT_VERSION
from loadtest.workload.spec import WorkloadSpec

HIDDEN = "(hidden)"
_SECRET = re.compile(r"key|secret|password|auth|credential|salt|token$", re.IGNORECASE)


def manifest(subjects: Sequence[Subject], specs: Sequence[WorkloadSpec], seed: int) -> dict[str, Any]:
    context = click.get_current_context()
    content = {
        "format_version": FORMAT_VERSION,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {"weir": __version__, "python": platform.python_version(), "platform": platform.platform()},
        "command": context.command_path,
        "flags": _flags(context),
        "seed": seed,
        "workloads": [spec.manifest() for spec in specs],
        "targets": {subject.name: _target(subject) for subject in subjects},
    }
    plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(content, enc_hook=str))
    return plain


def manifest_table(content: dict[str, Any]) -> Table:
    """Arms that share a target would repeat it, so a value is listed once for each key."""
    rows: dict[tuple[str, str], tuple[str, str]] = {}
    for path, value in _leaves(content, ()):
        anonymous = path[2:] if path[0] == "targets" else path
        rows.setdefault((".".join(anonymous), value), (" / ".join(path), value))
    return Table("Manifest", (), list(rows.values()), "All of it is in manifest.json.", folded=True)


def _target(subject: Subject) -> dict[str, Any]:
    gateway = settings_as_config(subject.settings) if subject.target.routed else None
    labels = {"simulated": subject.target.simulated, "estimated": subject.target.estimated}
    return subject.target.manifest() | labels | {"gpus": subject.gpus, "gateway": gateway}


def _flags(context: click.Context) -> dict[str, Any]:
    given = {
        parameter.opts[0]: context.params[parameter.name]
        for parameter in context.command.params
        if parameter.name and context.get_parameter_source(parameter.name) != ParameterSource.DEFAULT
    }
    return {flag: HIDDEN if flag == "--api-key" else _shown(value) for flag, value in given.items()}


def _shown(value: Any) -> Any:
    """--extra-body can hold anything, so a field that is named like a secret is hidden."""
    if isinstance(value, dict):
        return {name: HIDDEN if _SECRET.search(name) else _shown(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_shown(each) for each in value]
    return str(value) if isinstance(value, Slo) else value


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    if isinstance(value, list) and any(isinstance(each, dict) for each in value):
        alike = [list(group) for _, group in groupby(enumerate(value, 1), key=itemgetter(1))]  # such as 50 replicas
        value = {str(group[0][0]) + f" to {group[-1][0]}" * (len(group) > 1): group[0][1] for group in alike}
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _leaves(each, (*path, name))
    elif value not in (None, "None", []):
        yield path, ", ".join(map(str, value)) if isinstance(value, list) else str(value)
