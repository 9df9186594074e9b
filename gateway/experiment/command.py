"""`weir experiment`: a client of a running gateway's admin API."""

import json
from typing import Any
from urllib.parse import quote

import click
import httpx
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gateway.core.durations import format_duration
from gateway.core.errors import InputError
from gateway.fleet.backend import parse_backend
from gateway.options import DURATION, together

Json = dict[str, Any]

connection_options = together(
    click.option("--url", envvar="WEIR_URL", default="http://127.0.0.1:8080", show_default=True, help="Any gateway."),
    click.option("--admin-key", envvar="WEIR_ADMIN_KEY", show_envvar=True, help="The gateway's admin key."),
    click.option("--json", "as_json", is_flag=True, help="Print the admin API's answer."),
)


@click.group()
def command() -> None:
    """A/B-test two policies on live traffic, in alternating time slices, or two pools, by session."""


@command.command()
@click.argument("arms", nargs=-1, metavar="[ARM,ARM]")
@click.option("--pools", metavar="STABLE,CANARY", help="Test two pools of a model instead of two policies.")
@click.option("--split", metavar="A,B", help="The pools' weights, such as 90,10.  [default: as configured]")
@click.option("--model", help="The model, if several list both pools.")
@click.option("--slice", type=DURATION, help="How long an arm is in force at a time.  [default: 60s; for pools 10s]")
@click.option("--washout", type=DURATION, help="The start of each slice that is left out.  [default: a fifth]")
@click.option("--cooldown", type=DURATION, help="The end of each slice that is left out.  [default: a fifth]")
@click.option("--guardrail", type=float, help="Stop an arm whose attainment falls below this, such as 0.8.")
@click.option("--duration", type=DURATION, help="End by itself after this long.")
@click.option("--metric", type=click.Choice(["attainment", "goodput"]), help="What decides.  [default: attainment]")
@click.option("--name", help="A name for metrics and listings.")
@connection_options
def start(arms: tuple[str, ...], url: str, admin_key: str | None, as_json: bool, **options: object) -> None:
    """Start an experiment. An arm is a policy, or one with settings: lmetric:max_inflight=64."""
    listed = [arm for given in arms for arm in given.split(",") if arm.strip()]
    spec = {name: value for name, value in options.items() if value is not None}
    if bool(listed) == ("pools" in spec):
        raise click.UsageError("give either two policies, as in round-robin,slack, or --pools STABLE,CANARY")
    _show(_ask(url, admin_key, "POST", "", {"arms": listed, **spec} if listed else spec), as_json)


@command.command()
@click.argument("experiment", required=False)
@connection_options
def status(experiment: str | None, url: str, admin_key: str | None, as_json: bool) -> None:
    """Show the latest experiment, or one by its id or name."""
    if experiment:
        _show(_ask(url, admin_key, "GET", _path(experiment)), as_json)
        return
    experiments = _ask(url, admin_key, "GET", "")
    if as_json or experiments:
        _show(experiments if as_json else experiments[0], as_json)
    else:
        click.echo("No experiment has run. Start one with: weir experiment start round-robin,slack")
    if not as_json:
        for earlier in experiments[1:]:
            click.echo(f"Earlier: {earlier['id']}  {earlier['name']}  {earlier['state']}")


@command.command()
@click.argument("experiment", default="latest")
@connection_options
def stop(experiment: str, url: str, admin_key: str | None, as_json: bool) -> None:
    """End the experiment, or withdraw the arm that it left in force."""
    _show(_ask(url, admin_key, "POST", _path(experiment) + "/stop"), as_json)


@command.command()
@click.argument("arm", required=False)
@click.option("--experiment", default="latest", show_default=True, help="An experiment's id or name.")
@connection_options
def promote(arm: str | None, experiment: str, url: str, admin_key: str | None, as_json: bool) -> None:
    """End the experiment and keep the winner, or ARM, in force."""
    _show(_ask(url, admin_key, "POST", _path(experiment) + "/promote", {"arm": arm}), as_json)


def _path(experiment: str) -> str:
    return "/" + quote(experiment, safe="")


def _ask(url: str, admin_key: str | None, method: str, path: str, body: Json | None = None) -> Any:
    """One experiment, or a list of them."""
    gateway = parse_backend(url).url
    headers = {b"authorization": f"Bearer {admin_key.strip()}".encode()} if admin_key else None
    try:
        response = httpx.request(method, f"{gateway}/admin/experiments{path}", json=body, headers=headers, timeout=15)
    except httpx.TransportError as error:
        cause = type(error).__name__  # its message may quote a header
        raise InputError(f"no gateway answers at {gateway} ({cause}); give its address with --url") from None
    if response.status_code == 401:
        raise InputError("the admin key is missing or wrong; give it with --admin-key or WEIR_ADMIN_KEY")
    try:
        answer = response.json()
    except ValueError:
        answer = None
    match answer:
        case [] | [{"finding": _}, *_] | {"finding": _}:
            pass
        case {"detail": str(message)} if message != "Not Found":
            raise InputError(message)
        case _:
            raise InputError(
                f"{gateway} does not answer as a weir gateway (status {response.status_code}); check --url"
            )
    if warning := response.headers.get("x-weir-warning"):
        click.echo(f"Warning: {warning}", err=True)
    return answer


def _show(experiment: Json, as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(experiment, indent=2))
        return
    click.echo(experiment["finding"])
    split = experiment.get("split")  # an older gateway sends no split, warnings or errors
    if split:
        design = f"the sessions of {experiment['model']} split {100 * split[0]:.3g} to {100 * split[1]:.3g}"
    else:
        design = f"{format_duration(experiment['slice_s'])} slices, {format_duration(experiment['washout_s'])} wash-out"
    arm = experiment["current_arm"] or ("both" if split and not experiment["ended"] else "none of its arms")
    click.echo(
        f"Experiment {experiment['id']} ({experiment['name']}): {experiment['state']}, {design}. In force: {arm}."
    )
    for warning in experiment.get("warnings", ()):
        click.echo(f"Warning: {warning}")
    for failure in experiment.get("errors", ()):
        click.echo("The task {task} failed and was restarted (count {count}): {error}".format(**failure))
    if any(arm["requests"] for arm in experiment["arms"]):
        Console().print(_table(experiment["arms"]))
    if experiment["state"] == "promoted":
        what = "new weights" if split else "arm's settings"
        click.echo(f"To make this permanent, put the {what} in the gateways' configuration.")


def _table(arms: list[Json]) -> Table:
    table = Table("", box=None)
    for arm in arms:
        table.add_column(Text(arm["name"]), justify="right")
    for label, key, form in (
        ("Requests", "requests", ","),
        ("Attainment", "attainment", ".1%"),
        ("Token attainment", "token_attainment", ".1%"),
        ("Refused", "refused_share", ".1%"),
        ("Goodput, requests/s", "goodput_rps", ".2f"),
    ):
        table.add_row(label, *(_number(arm[key], form) for arm in arms))
    for label, key in ("TTFT", "ttft_ms"), ("TPOT", "tpot_ms"), ("Longest gap", "max_gap_ms"):
        cells = (" / ".join(_number(value, ",.0f") for value in arm[key].values()) for arm in arms)
        table.add_row(f"{label} p50 / p95 / p99, ms", *cells)
    return table


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
