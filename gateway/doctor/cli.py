"""The command: which servers to check, and the report."""

import asyncio
import json
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import click

from gateway.config.dead_ends import dead_ends
from gateway.config.schema import Config
from gateway.core.errors import InputError
from gateway.core.names import names_in
from gateway.doctor.agreement import compare
from gateway.doctor.examine import Wanted, examine, examine_external
from gateway.doctor.findings import Examined, Finding
from gateway.fleet.backend import Backend, parse_provider
from gateway.fleet.roster import addresses_of
from gateway.fleet.salts import salt_warning
from gateway.options import DURATION
from gateway.serve import config_source

AT_ONCE = 8  # more streams on one loop would bunch each other's events
COLOURS = {"ok": "green", "warn": "yellow", "fail": "red"}

Report = dict[str, list[Finding]]  # by heading


@click.command()
@click.argument("urls", nargs=-1, metavar="[URL]...")
@click.option("--backend", "--url", "backends", multiple=True, metavar="URL", help="A replica; repeat for each.")
@click.option(
    "--config", type=click.Path(path_type=Path), metavar="FILE", help="Check the replicas of a gateway's file."
)
@click.option(
    "--backend-api-key",
    "--api-key",
    metavar="KEY",
    envvar="WEIR_BACKEND_API_KEY",
    show_envvar=True,
    help="The key that the replicas require.",
)
@click.option("--backend-ca-file", metavar="FILE", help="Certificates to trust for https replicas, as PEM.")
@click.option("--model", help="A model that every replica must serve.")
@click.option("--full-context", is_flag=True, help="Also send each replica one prompt as long as its context.")
@click.option("--paid", is_flag=True, help="Also send external pools one short request, which may cost money.")
@click.option("--timeout", type=DURATION, default="30s", show_default=True, help="For the short test request.")
@click.option("--strict", is_flag=True, help="Exit with 1 on warnings too.")
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
def command(
    urls: tuple[str, ...],
    backends: tuple[str, ...],
    config: Path | None,
    model: str | None,
    full_context: bool,
    paid: bool,
    timeout: float,
    strict: bool,
    as_json: bool,
    **access: str | None,
) -> None:
    """Check live replicas before they take traffic. Exits with 1 if a check fails."""
    source = config_source(config, backends=urls + backends, **access)
    settings = source.parse(source.read())
    if not any(pool.backends for pool in settings.all_pools().values()):
        raise InputError("name the replicas to check, with --backend URL or --config FILE")
    report = asyncio.run(_check(settings, Wanted(model, timeout, full_context, paid), whole_fleet=not urls + backends))
    levels = [finding.level for findings in report.values() for finding in findings]
    passed = "fail" not in levels and not (strict and "warn" in levels)
    if as_json:
        rows = [{"replica": name, **finding._asdict()} for name, findings in report.items() for finding in findings]
        click.echo(json.dumps({"format_version": 1, "ok": passed, "findings": rows}, indent=2))
    else:
        _print(report)
        click.echo(
            f"{'Ready' if passed else 'Not ready'}: {levels.count('fail')} failed, {levels.count('warn')} to review."
        )
    sys.exit(0 if passed else 1)


async def _check(config: Config, wanted: Wanted, *, whole_fleet: bool) -> Report:
    report: Report = {}
    served: dict[str, set[str]] = {}
    for name, pool in config.all_pools().items():
        if pool.external:
            report |= await _check_external(config, name, wanted)
            continue
        backends, unresolved = _resolve(config.source(entry).backend for entry in pool.backends)
        servers = await _examine_all(backends, replace(wanted, model=wanted.model and (pool.model or wanted.model)))
        if any(tenant.cache_salt for tenant in config.tenants.values()):
            for backend, server in zip(backends, servers, strict=True):
                if server.listed and (warning := await salt_warning(backend)):
                    change = "Upgrade vLLM, or keep tenants with a salt off those routes."
                    server.findings.append(Finding("warn", "cache salt", warning, change))
        report |= unresolved | {server.url: server.findings for server in servers}
        if agreement := compare(servers):
            report[f"pool {name}" if config.pools else "fleet"] = agreement
        if servers and not unresolved and all(server.listed for server in servers):
            served[name] = {model for server in servers for model in server.listed}
    if whole_fleet and (ends := list(dead_ends(config, served))):
        report["configuration"] = [Finding("fail", "names", *end) for end in ends]
    return report


async def _check_external(config: Config, name: str, wanted: Wanted) -> Report:
    pool, settings, report = config.pools[name], config.settings(), {}
    models = sorted(set(names_in(name, settings.pools, settings.models).values()))
    for entry in pool.backends:
        backend = parse_provider(entry.url, entry.api_key, entry.ca_file)  # never the fleet's key
        server = await examine_external(backend, models, wanted, chats="chat" in pool.apis)
        report[f"{server.url} ({name})"] = server.findings
    return report


def _resolve(listed: Iterable[Backend]) -> tuple[list[Backend], Report]:
    unresolved: Report = {}
    backends: dict[str, Backend] = {}
    for named in listed:
        try:
            resolved = [named.at(address) for address in addresses_of(named.host)] if named.from_dns else [named]
        except OSError as error:
            change = "Check the name. A headless Service has no address until a pod is ready."
            unresolved[named.name] = [Finding("fail", "reachable", f"the name does not resolve: {error}", change)]
        else:
            backends |= {backend.url: backend for backend in resolved}
    return list(backends.values()), unresolved


async def _examine_all(backends: list[Backend], wanted: Wanted) -> list[Examined]:
    turns = asyncio.Semaphore(AT_ONCE)

    async def in_turn(backend: Backend) -> Examined:
        async with turns:
            return await examine(backend, wanted)

    return await asyncio.gather(*map(in_turn, backends))


def _print(report: Report) -> None:
    for name, findings in report.items():
        click.secho(name, bold=True)
        for finding in findings:
            level = click.style(f"{finding.level:<5}", fg=COLOURS[finding.level])
            click.echo(f"  {level} {finding.check:<17}{_inert(finding.found)}")
            if finding.change:
                click.echo(f"{'':<25}{_inert(finding.change)}")
        click.echo()


def _inert(text: str) -> str:
    """A server's words must not steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)
