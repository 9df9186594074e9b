"""`weir serve`: flags in, a running gateway out."""

from functools import partial
from pathlib import Path
from typing import Any

import click
import uvloop

from gateway.config.reader import ConfigSource
from gateway.config.tls import server_context
from gateway.options import DURATION, admission_options, policy_option, slo_option, together

_secret = partial(click.option, metavar="KEY", show_envvar=True)

# No option has a click default: only flags that were given override the file.
serve_options = together(
    click.option(
        "--backend",
        "backends",
        multiple=True,
        metavar="URL",
        help="A replica; repeat for each. dns+http://NAME:PORT stands for every address of a name.",
    ),
    click.option(
        "--config", type=click.Path(path_type=Path), metavar="FILE", help="YAML settings; flags override them."
    ),
    click.option("--host", metavar="ADDRESS", help="Address to listen on.  [default: 127.0.0.1]"),
    click.option("--port", type=int, metavar="PORT", help="Port to listen on; 0 picks a free one.  [default: 8080]"),
    click.option("--tls-cert", metavar="FILE", help="Serve https with this certificate and its chain, as PEM."),
    click.option("--tls-key", metavar="FILE", help="The certificate's key, as PEM without a password."),
    policy_option,
    slo_option,
    admission_options,
    click.option("--stall-timeout", type=DURATION, help="Silence that fails a stream or a replica.  [default: 30s]"),
    click.option("--resume-streams", is_flag=True, default=None, help="Continue a cut text stream on another replica."),
    click.option("--grace-period", type=DURATION, help="Time for requests to finish after SIGTERM.  [default: 30s]"),
    _secret("--api-key", "api_keys", multiple=True, envvar="WEIR_API_KEY", help="A key for clients; may be repeated."),
    _secret("--backend-api-key", envvar="WEIR_BACKEND_API_KEY", help="The key that the replicas require."),
    click.option("--backend-ca-file", metavar="FILE", help="Certificates to trust for https replicas, as PEM."),
    click.option("--ranks", metavar="N|auto", help="Treat each data-parallel rank of a server as its own replica."),
    _secret("--admin-key", envvar="WEIR_ADMIN_KEY", help="The key for /admin and /dashboard."),
    _secret("--redis", metavar="URL", envvar="WEIR_REDIS_URL", help="Share load and limits with other gateways."),
    click.option("--request-log", metavar="FILE", help="Append one JSON record a request."),
    click.option("--experiment", "arms", metavar="POLICY,POLICY", help="A/B-test these policies on live traffic."),
    click.option("--slice", metavar="DURATION", help="How long the fleet stays on one arm.  [default: 60s]"),
    click.option("--washout", metavar="DURATION", help="The start of each slice that is left out."),
    click.option("--guardrail", metavar="SHARE", help="Stop an arm whose attainment falls below this, such as 0.8."),
    click.option("--log-level", metavar="LEVEL", help="debug, info, warning or error.  [default: info]"),
)
_EXPERIMENT_OPTIONS = ("arms", "slice", "washout", "guardrail")


def config_source(config: Path | None = None, **options: Any) -> ConfigSource:
    flags = {name: value for name, value in options.items() if value is not None and value != ()}
    if experiment := {name: flags.pop(name) for name in _EXPERIMENT_OPTIONS if name in flags}:
        flags["experiment"] = experiment
    return ConfigSource(config, flags)


def run(**options: Any) -> None:
    """Serve until SIGTERM or SIGINT."""
    from gateway.service import serve  # --help and --check need no web framework

    uvloop.run(serve(config_source(**options)))


@click.command()
@serve_options
@click.option("--check", is_flag=True, help="Validate the settings and exit.")
def command(check: bool, **options: Any) -> None:
    """Run the gateway in front of replicas.

    \b
    weir serve --backend http://gpu1:8000 --backend http://gpu2:8000 --slo ttft=1s,tpot=50ms
    """
    if check:
        source = config_source(**options)
        server_context(source.parse_for_serving(source.read()))
        click.echo("The settings are valid.")
    else:
        run(**options)
