"""The options that every study shares: its target, the dispatcher's settings, and where its results go."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import click

from gateway.core.errors import InputError
from gateway.core.settings import Settings
from gateway.options import DURATION, admission_options, slo_option
from loadtest.commands.values import JSON_OBJECT, SHARE, URL
from loadtest.live.endpoint import PATHS, Endpoint
from loadtest.studies.measure import Subject
from loadtest.studies.target import Target

Command = Callable[..., Any]
FROM_PYTHON = object()  # the context's `obj` when a program, and not a shell, runs a study
DISPATCHER_FLAGS = ("policy", "max_inflight", "max_queue", "queue_timeout", "session_wait", "shedding")
ENDPOINT_FLAGS = (
    "model",
    "api_key",
    "extra_body",
    "api",
    "timeout_s",
    "max_tokens",
    "end_token",
    "max_model_len",
    "name_sessions",
)
api_key_option = click.option(
    "--api-key", metavar="KEY", envvar="WEIR_TARGET_API_KEY", show_envvar=True, help="The target's key."
)
warmup_option = click.option(
    "--warmup", "warmup_s", type=DURATION, help="Load before each run, left out of its results."
)
_OPTIONS = (
    click.option("--url", "urls", type=URL, multiple=True, help="An OpenAI-compatible server or gateway, as it is."),
    click.option("--backend", "backends", type=URL, multiple=True, help="A replica, to put behind a new gateway."),
    click.option("--sim", "sims", metavar="PROFILE[:N][@SPEED]", multiple=True, help="Simulated replicas."),
    click.option("--model", metavar="NAME", help="Which of several to load; in the twin, its name for --config."),
    api_key_option,
    click.option("--extra-body", type=JSON_OBJECT, help="Fields to add to every request."),
    click.option("--api", type=click.Choice(list(PATHS)), help="Route to send to.  [default: found]"),
    click.option("--timeout", "timeout_s", type=DURATION, help="Silence that fails a request.  [default: 60s]"),
    click.option("--max-tokens", type=click.IntRange(min=1), metavar="N", help="Cap outputs; do not force them."),
    click.option("--end-token", type=click.IntRange(min=1), metavar="ID", help="Force lengths under --max-tokens."),
    click.option("--max-model-len", type=click.IntRange(min=2), metavar="N", help="Context, if the server hides it."),
    click.option("--name-sessions", is_flag=True, help="Agents name their sessions in headers, as Claude Code does."),
    click.option("--scrape", type=URL, multiple=True, help="An engine behind --url, to read its own counters."),
    click.option("--processes", type=click.IntRange(1, 256), default=1, metavar="N", help="Cores that send load."),
    click.option("--speed-noise", type=SHARE, help="Spread of a simulated replica's speed between runs, such as 3%."),
    slo_option,
    admission_options,
    click.option(
        "--config",
        type=click.Path(path_type=Path),
        metavar="FILE",
        help="A gateway's configuration, for its policy, SLOs, limits and classes.",
    ),
    click.option("--seed", type=click.IntRange(0, 2**31), default=0, metavar="N", help="For arrivals and the twin."),
    click.option("--min-attainment", type=SHARE, help="Exit with status 1 below this, such as 95%."),
    click.option("--min-token-attainment", type=SHARE, help="The same, for attainment by tokens."),
    click.option(
        "--out", type=click.Path(path_type=Path), metavar="DIR", help="The run folder.  [default: new, in runs/]"
    ),
)


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The shared options as they were given."""

    urls: Sequence[str] = ()
    backends: Sequence[str] = ()
    sims: Sequence[str] = ()
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    extra_body: dict[str, Any] | None = None
    api: str | None = None
    timeout_s: float | None = None
    max_tokens: int | None = None
    end_token: int | None = None
    max_model_len: int | None = None
    name_sessions: bool = False
    scrape: Sequence[str] = ()
    processes: int = 1
    speed_noise: float | None = None
    config: Path | None = None
    seed: int = 0
    min_attainment: float | None = None
    min_token_attainment: float | None = None
    out: Path | None = None
    flags: tuple[tuple[str, Any], ...] = ()  # of Settings, to lay over the configuration's
    from_python: bool = False  # then it prints nothing, never exits, and writes only to an `out` that is given

    @functools.cached_property
    def _configured(self) -> tuple[Settings, dict[str, str]]:
        """The configuration's settings, and its tenants' classes."""
        if self.config is None:
            return Settings(), {}
        from gateway.config.reader import read_config

        config = read_config(self.config)
        classes = {name: tenant.service_class for name, tenant in config.tenants.items() if tenant.service_class}
        return config.settings(), classes

    @functools.cached_property
    def settings(self) -> Settings:
        return replace(self._configured[0], **dict(self.flags))

    @property
    def tenant_classes(self) -> dict[str, str]:
        return self._configured[1]

    @functools.cached_property
    def target(self) -> Target:
        """Only the kind that is used is imported: a load test must start within two seconds."""
        self._check_target()
        if self.sims:
            from loadtest.studies.simulated import SimTarget
            from loadtest.twin.conditions import Conditions
            from loadtest.twin.fleet import parse_fleet

            conditions = Conditions(
                model=self.model,
                named_sessions=self.name_sessions,
                speed_noise=self.speed_noise or 0.0,
                max_tokens=self.max_tokens or Conditions.max_tokens,
            )
            return SimTarget(parse_fleet(self.sims), conditions, self.max_model_len)
        from loadtest.studies.live import LiveTarget

        given = {name: getattr(self, name) for name in ENDPOINT_FLAGS}
        urls = tuple(dict.fromkeys(self.urls or self.backends))
        endpoint = Endpoint(urls=urls, **{name: value for name, value in given.items() if value})
        return LiveTarget(endpoint, routed=bool(self.backends), processes=self.processes, scrape=self.scrape)

    def subject(self, gpus: float | None = None) -> Subject:
        target, classes = self.target, self.tenant_classes
        return Subject(self.settings.policy if target.routed else "target", target, self.settings, gpus, classes)

    def _check_target(self) -> None:
        if sum(map(bool, (self.urls, self.backends, self.sims))) != 1:
            raise InputError("give one kind of target: --url URL, --backend URL, or --sim llama-8b-h100:2 for the twin")
        if self.urls and (unused := [name for name, _ in self.flags if name in DISPATCHER_FLAGS]):
            flag = unused[0].replace("_", "-")
            raise InputError(f"--{flag} is for a gateway that weir starts; give --backend or --sim instead of --url")
        if self.end_token and not self.max_tokens:
            raise InputError("--end-token hides lengths under one cap; give it, such as --max-tokens 4096")
        if self.scrape and not self.urls:
            raise InputError("--scrape names the engines behind a --url")


def study_options(command: Command) -> Command:
    """Passes `setup`. A command adds `policy_option` itself, or takes several policies under another name."""

    @functools.wraps(command)
    def collect(**values: Any) -> Any:
        flags = {name: values.pop(name, None) for name in ("slo", *DISPATCHER_FLAGS)}
        shared = {each.name: values.pop(each.name) for each in fields(Setup) if each.name in values}
        given = tuple((name, value) for name, value in flags.items() if value is not None)
        setup = Setup(**shared, flags=given, from_python=click.get_current_context().obj is FROM_PYTHON)
        return command(setup=setup, **values)

    return with_options(collect, _OPTIONS)


def with_options(command: Command, options: Sequence[Callable[[Command], Command]]) -> Command:
    for option in reversed(options):
        command = option(command)
    return command
